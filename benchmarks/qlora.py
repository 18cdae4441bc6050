"""This times a QLoRA step of a whole model with random weights. It needs a GPU."""

import argparse
import gc
from collections.abc import Iterator
from typing import Any

import torch

import tokenyard
from benchmarks import whole_models
from benchmarks.report import report_on_random_weights


def measurements(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    cache = tokenyard.ExpertCache(int(args.cache * 1e9), "cuda") if args.cache else None
    config = whole_models.config_of(args.model, args.layers)
    model = whole_models.build(config, whole_models.FORMATS[args.model], cache)
    total = torch.cuda.get_device_properties().total_memory
    for tokens, limit in zip(args.tokens, args.limit or [None] * len(args.tokens), strict=True):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(limit * 1e9 / total if limit else 1.0)
        elapsed = whole_models.lora_step_us(model, tokens, args.rank, args.loss_chunk)
        yield {
            "model": args.model,
            "cache GB": args.cache,
            "limit GB": limit,
            "tokens": tokens,
            "ms": round(elapsed / 1e3),
            "peak GB": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qlora", description=__doc__)
    add = parser.add_argument
    add("--model", choices=whole_models.FORMATS, default="qwen3-30b")
    add("--rank", type=int, default=4)
    add("--tokens", type=int, nargs="+", default=[2048, 4096])
    add("--cache", type=float, help="offload the experts behind a cache of so many GB")
    add("--loss-chunk", type=int, help="form the logits of so many tokens at a time")
    add("--limit", type=float, nargs="+", help="the GB that torch may take, for each of --tokens")
    report_on_random_weights(parser, measurements)


if __name__ == "__main__":
    main()
