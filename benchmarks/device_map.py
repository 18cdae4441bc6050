"""This times offloaded experts beside accelerate's `device_map`, in bf16. It needs a GPU."""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import dispatch_model

import tokenyard
from benchmarks import timing, whole_models
from benchmarks.report import report_on_random_weights
from tokenyard.hf._offload import offload_block

CACHED_LAYERS = 2.05


def with_accelerate(model: Any) -> Any:
    """Only the experts go to the host, as they do with a cache."""
    model.set_experts_implementation("grouped_mm")
    places = {
        name: "cpu" if name.endswith(".experts") else 0
        for name, module in model.named_modules()
        if module._parameters or module._buffers
    }
    for layer in model.model.layers:
        layer.mlp.experts.cpu()
    return dispatch_model(model, places)


def with_a_cache(model: Any) -> Any:
    blocks = [layer.mlp.experts for layer in model.model.layers]
    size = CACHED_LAYERS * sum(weight.nbytes for weight in blocks[0].parameters())
    cache = tokenyard.ExpertCache(int(size), "cuda")
    for block in blocks:
        offload_block(block, cache)
    return model


@torch.no_grad()
def measurements(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    model = whole_models.build(whole_models.config_of("qwen3-30b", args.layers))
    models = {"accelerate": with_accelerate(copy.deepcopy(model)), "tokenyard": with_a_cache(model)}
    for tokens in args.tokens:
        prompts = [whole_models.random_tokens(model, tokens) for _ in range(timing.WARM_UPS + 4)]

        def timed(own: Any, prompts: list[torch.Tensor] = prompts) -> timing.Timed:
            turns = iter(prompts)  # A repeated token would find its experts in the cache.
            return lambda _: own(next(turns), logits_to_keep=1).logits.float()

        runs: list[Any] = [timed(own) for own in models.values()]
        theirs, ours = (run(0) for run in runs)
        times = timing.wall_times(runs, "cuda", calls=1, samples=3)
        yield {
            "tokens": tokens,
            "difference": round(float((ours - theirs).norm() / theirs.norm()), 3),
            **{f"{name} ms": round(us / 1e3, 1) for name, us in zip(models, times, strict=True)},
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_map", description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4096])
    report_on_random_weights(parser, measurements)


if __name__ == "__main__":
    main()
