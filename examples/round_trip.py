"""Runs a round trip and the whole expert layer, with gradients, beside plain PyTorch."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import tokenyard

HIDDEN, WIDTH, K = 2048, 768, 8  # as in Qwen3-30B-A3B
Way = Callable[..., Tensor]
"""Takes expert ids, x, routing weights, and any experts' weights."""


def with_tokenyard(ids: Tensor, x: Tensor, weights: Tensor, *experts: Tensor) -> Tensor:
    if experts:
        return tokenyard.expert_mlp(x, ids, weights, experts[0], experts[1])
    plan = tokenyard.plan(ids, 128)
    rows = tokenyard.dispatch(x, plan)  # a model would run experts of its own on these
    return tokenyard.combine(rows, plan, weights)


def products(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """On many CPUs, PyTorch's bf16 products take minutes, so there they run in float32."""
    dtype = rows.dtype if rows.is_cuda else torch.float32
    return functional.grouped_mm(rows.to(dtype), weight.to(dtype).mT, offs=ends).to(rows.dtype)


def with_pytorch(ids: Tensor, x: Tensor, weights: Tensor, *experts: Tensor) -> Tensor:
    slots = ids.flatten().argsort(stable=True)
    rows = x.index_select(0, slots // K)
    if experts:
        ends = ids.flatten().bincount(minlength=len(experts[0])).cumsum(0).int()
        gate, up = products(rows, experts[0], ends).chunk(2, 1)
        rows = products(functional.silu(gate) * up, experts[1], ends)
    scaled = rows * weights.flatten()[slots, None].to(rows.dtype)
    return torch.zeros_like(x).index_add(0, slots // K, scaled)


def both_passes(way: Way, ids: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = way(ids, *leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[0])][:3]


def milliseconds(way: Way, *inputs: Tensor) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        both_passes(way, *inputs)[-1][0, 0].item()  # reading a value waits for the GPU
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def compare(title: str, most_error: float, ids: Tensor, *inputs: Tensor) -> None:
    exact = both_passes(with_pytorch, ids, *(t.float() for t in inputs))
    print(f"\n{title:14}{'both passes':>12}   error against float32: output, x.grad, weights.grad")
    for label, way in ("tokenyard", with_tokenyard), ("PyTorch", with_pytorch):
        results = both_passes(way, ids, *inputs)
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, exact, strict=True)]
        elapsed = milliseconds(way, ids, *inputs)
        print(f"{label:14}{elapsed:9.2f} ms   " + "  ".join(f"{e:.1e}" for e in errors))
        if way is with_tokenyard and not all(error < most_error for error in errors):
            raise SystemExit("tokenyard's results are wrong; please report this")


def main() -> None:
    on_gpu = torch.cuda.is_available() and tokenyard.build_info()["cuda_architectures"]
    device, tokens, count = ("cuda", 8192, 128) if on_gpu else ("cpu", 256, 32)
    torch.manual_seed(0)
    with torch.device(device):
        x = torch.randn(tokens, HIDDEN).bfloat16()
        weights, ids = torch.randn(tokens, count).softmax(-1).topk(K)
        shapes = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
        experts = [(0.02 * torch.randn(count, *shape)).bfloat16() for shape in shapes]
    name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{tokens} bf16 tokens of width {HIDDEN} visit {K} of {count} experts on {name}.")
    if not on_gpu:
        print("PyTorch multiplies in float32 here.")
    compare("round trip", 4e-3, ids, x, weights)
    compare("expert layer", 1e-2, ids, x, weights, *experts)


if __name__ == "__main__":
    main()
