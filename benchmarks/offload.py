"""This times Qwen3-30B-A3B with random int4 experts against its cache's size. It needs a GPU."""

import argparse
import gc
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tokenyard
from benchmarks import whole_models
from benchmarks.report import report_on_random_weights

PROMPT = 4096
WARM_UP, TIMED = 150, 50
SKEWS = {"skewed": 0.5, "even": 0.0}
"""Each expert's logits have a bias of this deviation, as in the other benchmarks."""


def _rerouted(ids: Tensor, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[0], ids, *arguments[2:]


def generation(model: Any, cache: tokenyard.ExpertCache | None) -> dict[str, float]:
    """A random model soon repeats itself, and would always hit. So the routes are drawn instead."""
    blocks = [layer.mlp.experts for layer in model.model.layers]
    experts, k = len(blocks[0].down_proj), model.config.num_experts_per_tok
    ids = torch.arange(k, device="cuda").repeat(len(blocks), 1, 1)
    for block, own in zip(blocks, ids, strict=True):
        block.register_forward_pre_hook(partial(_rerouted, own))
    step, results = whole_models.decoding_step(model), {}
    layer_bytes = sum(getattr(blocks[0], name).nbytes for name in whole_models.STACKS)

    def run(routes: Tensor) -> tuple[float, int]:
        for route in routes:
            ids.copy_(route)
            step()
        torch.cuda.synchronize()
        return time.perf_counter(), cache.fetched_bytes() if cache else 0

    for name, skew in SKEWS.items():
        logits = torch.randn(WARM_UP + TIMED, len(blocks), 1, experts, device="cuda")
        routes = (logits + skew * torch.randn_like(logits[0])).topk(k).indices
        (start, before), (end, after) = run(routes[:WARM_UP]), run(routes[WARM_UP:])
        results[f"{name} tokens/s"] = round(TIMED / (end - start), 1)
        misses = (after - before) * experts / layer_bytes
        results[f"{name} hits"] = round(1 - misses / (TIMED * ids.numel()), 2)
    return results


def measure(layers: int | None, size: float) -> dict[str, Any]:
    cache = tokenyard.ExpertCache(int(size * 1e9), "cuda") if size else None
    config = whole_models.config_of("qwen3-30b", layers)
    model = whole_models.build(config, "int4", cache)
    rate = round(1e6 * PROMPT / whole_models.prefill_us(model, PROMPT))
    return {"cache GB": size, "prefill tokens/s": rate} | generation(model, cache)


def measurements(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for size in args.cache:
        yield measure(args.layers, size)
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    add = parser.add_argument
    add("--cache", type=float, nargs="+", default=[1, 4, 8, 12, 0], help="in GB; 0 is resident")
    report_on_random_weights(parser, measurements)


if __name__ == "__main__":
    main()
