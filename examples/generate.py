"""Generates text from an MoE model on tokenyard and, where they can, on transformers' experts."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoTokenizer

import tokenyard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="a name such as ibm-granite/granite-3.1-1b-a400m-instruct, or a folder"
    )
    parser.add_argument("--prompt", default="A mixture of experts is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--quantize", choices=["fp8", "int8", "mxfp4", "nvfp4", "int4"], help="pack the experts"
    )
    parser.add_argument(
        "--expert-memory", help="keep the experts in host memory, behind a cache such as 4GiB"
    )
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available() and tokenyard.build_info()["cuda_architectures"]
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        model = tokenyard.hf.load(
            args.model,
            quantize=args.quantize,
            expert_memory=args.expert_memory,
            dtype=getattr(torch, args.dtype),
        )
    except (MemoryError, OSError, ValueError) as error:
        raise SystemExit(f"cannot load {args.model}: {error}") from None
    if not any(hasattr(module, "is_concatenated") for module in model.modules()):
        raise SystemExit(f"{args.model} has no experts that take a back end")
    model.to("cuda" if on_gpu else "cpu")
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(model.device)

    texts = []
    is_packed = any(isinstance(p, tokenyard.QuantizedWeight) for p in model.parameters())
    compares = not is_packed and args.expert_memory is None
    for backend in ["grouped_mm", "tokenyard"] if compares else ["tokenyard"]:
        model.set_experts_implementation(backend)
        model.generate(prompt, max_new_tokens=2, do_sample=False)  # warms up
        start = time.perf_counter()
        tokens = model.generate(prompt, max_new_tokens=args.tokens, do_sample=False)[0].tolist()
        elapsed = time.perf_counter() - start
        texts.append(tokenizer.decode(tokens))
        print(f"{backend}: {len(tokens) - prompt.numel()} tokens in {elapsed:.2f} s\n{texts[-1]}\n")
    if compares:
        print("The texts are the same." if len({*texts}) == 1 else "Rounding has made them differ.")


if __name__ == "__main__":
    main()
