"""A fine-tuning step of all of Qwen3-30B-A3B, with random int4 experts and LoRA. Needs a GPU."""

import argparse
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import Parameter
from transformers import AutoModelForCausalLM

import tokenyard
from benchmarks import timing
from benchmarks.model import qwen3_30b

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def build(layers: int) -> Any:
    """One weight at a time, so that the dense experts never exist together."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(qwen3_30b(layers), dtype=torch.bfloat16)
    for name, outline in list(model.named_parameters()):
        weight = torch.empty_like(outline, device="cuda").normal_(float(outline.dim() == 1), 0.02)
        owner, _, own = name.rpartition(".")
        values = tokenyard.quantize(weight, "int4") if name.endswith(tuple(TARGETS)) else weight
        setattr(model.get_submodule(owner), own, Parameter(values, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    torch.manual_seed(0)
    base = build(args.layers)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.device("cuda"):
        config = LoraConfig(r=args.rank, target_modules=[], target_parameters=TARGETS)
        model = get_peft_model(base, config).train()
    tokenyard.hf.patch(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    batch = torch.randint(base.config.vocab_size, (1, args.tokens), device="cuda")

    def step(_: int) -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    [elapsed] = timing.wall_times([step], "cuda", calls=1)
    used, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(f"{torch.cuda.get_device_name()}, {args.layers} layers, {args.tokens} tokens:", end=" ")
    print(
        f"{elapsed / 1e3:.0f} ms a step, {used / 1e9:.1f} GB at peak, {held / 1e9:.1f} GB reserved"
    )


if __name__ == "__main__":
    main()
