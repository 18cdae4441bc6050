"""A pretrained model's loss, memory and speed: under transformers, and in each of our formats."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoTokenizer

import tokenyard
from benchmarks.report import best_device, report
from tokenyard._experts.arguments import Layer
from tokenyard._formats.formats import FormatName

WINDOW, WINDOWS, NEW_TOKENS = 256, 8, 32


def mean_loss(model: Any, windows: Tensor) -> float:
    return sum(float(model(window, labels=window).loss) for window in windows) / len(windows)


def prefill_rate(model: Any, window: Tensor) -> float:
    """It leaves out the head, which PyTorch's CPU product copies if it is frozen."""
    start = time.perf_counter()
    model.base_model(window).last_hidden_state.sum().item()
    return WINDOW / (time.perf_counter() - start)


def decode_rate(model: Any, window: Tensor) -> float:
    """Of single steps, since `generate` would swap transformers' back end."""
    out = model(window[:, :16])
    start = time.perf_counter()
    for _ in range(NEW_TOKENS):
        out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
    out.logits.sum().item()
    return NEW_TOKENS / (time.perf_counter() - start)


def twin_of_fp8_products(layer: Layer) -> Tensor:
    """It rounds as Hopper's kernels do, on any device."""
    assert layer.ids is not None
    up, down = layer.up.upright(), layer.down.upright()
    arguments = layer.x, layer.ids, layer.weights, up.weight, down.weight, layer.activation
    return tokenyard.reference.expert_mlp(
        *arguments, b_up=up.bias, b_down=down.bias, allow_fp8=True
    )


@torch.inference_mode()
def measurements(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(), return_tensors="pt").input_ids[0]
    if len(tokens) < WINDOW * WINDOWS:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and needs {WINDOW * WINDOWS}")
    windows = tokens[: WINDOW * WINDOWS].view(WINDOWS, 1, WINDOW).to(best_device())

    models = {}
    for name in args.ways:
        format: Any = name if name in get_args(FormatName) else None
        model = tokenyard.hf.load(args.model, quantize=format, dtype=getattr(torch, args.dtype))
        models[name] = model.to(windows.device)
        if name in ("grouped_mm", "eager"):
            models[name].set_experts_implementation(name)
    rates = {(name, rate): 0.0 for name in models for rate in (prefill_rate, decode_rate)}
    for window in windows[: args.turns]:  # The models take turns, and the best turn counts.
        for name, rate in rates:
            rates[name, rate] = max(rates[name, rate], rate(models[name], window))
    for name, model in models.items():
        yield {
            "experts": name,
            "loss": round(mean_loss(model, windows), 3),
            "weights MB": round(model.get_memory_footprint(return_buffers=False) / 1e6),
            "prefill tokens/s": round(rates[name, prefill_rate]),
            "decode tokens/s": round(rates[name, decode_rate], 1),
        }
    if "fp8" in models:
        with patch("tokenyard.hf._forward.run", twin_of_fp8_products):
            loss = mean_loss(models["fp8"], windows)
        yield {"experts": "the twin of FP8 products", "loss": round(loss, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("model", help="the name or folder of a dense MoE model")
    parser.add_argument("text", type=Path, help=f"a file of at least {WINDOW * WINDOWS} tokens")
    parser.add_argument("--turns", type=int, default=3, help="of timing; 0 gives only the losses")
    ways = ["grouped_mm", "eager", "unpacked", *get_args(FormatName)]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    report(parser, measurements)


if __name__ == "__main__":
    main()
