"""A few layers of Qwen3-30B-A3B, with random weights, under each experts back end. Needs a GPU."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tokenyard
from benchmarks import timing

BACKENDS = "grouped_mm", "tokenyard"
NEW_TOKENS = 64


def qwen3_30b(layers: int) -> Qwen3MoeConfig:
    config = Qwen3MoeConfig(
        num_hidden_layers=layers,
        vocab_size=151936,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )
    config.head_dim = 128
    return config


def build(layers: int) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(qwen3_30b(layers), dtype=torch.bfloat16)


def train(model: Any, batch: torch.Tensor) -> str:
    """Forward, backward and an SGD step. The output head would dwarf a few layers, so it is out."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(_: int) -> None:
        model.model(batch, use_cache=False)[0].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    [elapsed] = timing.wall_times([step], "cuda")
    peak = torch.cuda.max_memory_allocated() / 2**30
    return f"{elapsed / 1e3:7.1f} ms a step, {peak:5.1f} GiB at peak"


def generate(model: Any, prompt: torch.Tensor) -> str:
    """Given grouped_mm, `generate` itself switches to batched_mm for decoding."""
    rates = []
    for count in 4, NEW_TOKENS, NEW_TOKENS:
        start = time.perf_counter()
        model.generate(prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count).tolist()
        rates.append(count / (time.perf_counter() - start))
    return f"generates {max(rates):.0f} tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4, help="sequences of 4,096 tokens")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    tokenyard.hf.register()
    model = build(args.layers)
    batch = torch.randint(model.config.vocab_size, (args.batch, 4096), device="cuda")
    print(f"{torch.cuda.get_device_name()}, {args.layers} layers, {batch.numel()} tokens")
    for backend in BACKENDS:
        model.set_experts_implementation(backend)
        print(f"{backend:11}{train(model, batch)}, {generate(model, batch[:1, :16])}", flush=True)


if __name__ == "__main__":
    main()
