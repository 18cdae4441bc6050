"""This times a whole model with random weights, beside stock transformers. It needs a GPU."""

import argparse
import gc
from collections.abc import Iterator
from typing import Any

import torch

import tokenyard
from benchmarks import timing, whole_models
from benchmarks.report import report_on_random_weights

PROMPT, BATCH, RANK = 4096, 2048, 4


def measure(layers: int | None, experts: str) -> dict[str, Any]:
    is_stock = experts == "transformers"
    format = None if is_stock or experts == "bf16" else experts.removesuffix(" products")
    model = whole_models.build(whole_models.config_of("qwen3-30b", layers), format)
    tokenyard.hf.patch(model, allow_fp8=experts == "fp8 products")
    if is_stock:
        model.set_experts_implementation("grouped_mm")
    prefill = whole_models.prefill_us(model, PROMPT)
    if is_stock:  # `generate` itself switches to this for decoding.
        model.set_experts_implementation("batched_mm")
    step = whole_models.decoding_step(model)
    token = timing.wall_times([lambda _: step()], "cuda")[0]
    if is_stock:
        model.set_experts_implementation("grouped_mm")
    torch.cuda.reset_peak_memory_stats()
    training = whole_models.lora_step_us(model, BATCH, RANK)
    return {
        "experts": experts,
        "prefill ms": round(prefill / 1e3),
        "token ms": round(token / 1e3, 2),
        "LoRA ms": round(training / 1e3),
        "LoRA peak GB": round(torch.cuda.max_memory_allocated() / 1e9, 1),
    }


def measurements(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for experts in args.experts:
        yield measure(args.layers, experts)
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    kinds = ["int4", "fp8 products", "bf16", "transformers"]
    parser.add_argument("--experts", nargs="+", choices=kinds, default=kinds)
    report_on_random_weights(parser, measurements)


if __name__ == "__main__":
    main()
