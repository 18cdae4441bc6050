"""Sends tokens to their experts and back, with gradients, and compares with plain PyTorch."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import tokenyard

HIDDEN, EXPERTS, K = 2048, 128, 8  # as in Qwen3-30B-A3B
Trip = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_tokenyard(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    plan = tokenyard.plan(expert_ids, EXPERTS)
    rows = tokenyard.dispatch(x, plan)  # a model would run its experts on these
    return tokenyard.combine(rows, plan, weights)


def with_pytorch(x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    slots = expert_ids.flatten().argsort(stable=True)
    rows = x.index_select(0, slots // K)
    scaled = rows * weights.flatten()[slots, None].to(rows.dtype)
    return torch.zeros_like(x).index_add(0, slots // K, scaled)


def both_passes(trip: Trip, x: Tensor, expert_ids: Tensor, weights: Tensor) -> list[Tensor]:
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = trip(x, expert_ids, weights)
    return [out.detach(), *torch.autograd.grad(out, (x, weights), x.detach())]


def milliseconds(trip: Trip, *inputs: Tensor) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        both_passes(trip, *inputs)[-1][0, 0].item()  # reading a value waits for the GPU
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def main() -> None:
    on_gpu = torch.cuda.is_available() and tokenyard.build_info()["cuda_architectures"]
    device, tokens = ("cuda", 8192) if on_gpu else ("cpu", 1024)
    torch.manual_seed(0)
    x = torch.randn(tokens, HIDDEN, device=device).bfloat16()
    weights, expert_ids = torch.randn(tokens, EXPERTS, device=device).softmax(-1).topk(K)
    name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{tokens} bf16 tokens of width {HIDDEN} visit {K} of {EXPERTS} experts on {name}.")

    exact = both_passes(with_pytorch, x.double(), expert_ids, weights.double())
    print(f"{'':10}{'both passes':>12}   error against float64: output, x.grad, weights.grad")
    for label, trip in ("tokenyard", with_tokenyard), ("PyTorch", with_pytorch):
        results = both_passes(trip, x, expert_ids, weights)
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, exact, strict=True)]
        elapsed = milliseconds(trip, x, expert_ids, weights)
        print(f"{label:10}{elapsed:9.2f} ms   " + "  ".join(f"{e:.1e}" for e in errors))
        if trip is with_tokenyard and not all(error < 4e-3 for error in errors):
            raise SystemExit("tokenyard's results are wrong; please report this")


if __name__ == "__main__":
    main()
