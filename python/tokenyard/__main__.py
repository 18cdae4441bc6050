"""`python -m tokenyard` describes this install and checks each operation, for bug reports."""

import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

import tokenyard
from tokenyard._formats.formats import FormatName

__all__: list[str] = []

_EXPERTS, _K, _HIDDEN, _WIDTH = 16, 4, 264, 64
_MOST_ERROR = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# These batches take each of the layer's kernels, from streaming to the GEMMs' widest tiles.
_BATCHES = {"cpu": (3, 40, 700), "cuda": (3, 40, 200, 700, 3100)}
_Case = tuple[Callable[..., Any], list[Tensor]]


def _cases(tokens: int, device: str) -> dict[str, _Case]:
    """Gives each operation's call, which takes tokenyard or its reference, and its float inputs."""
    randn = partial(torch.randn, device=device)
    x, rows, weights = randn(tokens, _HIDDEN), randn(tokens * _K, _HIDDEN), randn(tokens, _K)
    experts = [randn(_EXPERTS, 2 * _WIDTH, _HIDDEN) / 16, randn(_EXPERTS, _HIDDEN, _WIDTH) / 8]
    logits = randn(tokens, _EXPERTS)
    ids = logits.topk(_K).indices
    plan = tokenyard.reference.plan(ids, _EXPERTS)
    factors = [randn(_EXPERTS, 4, _HIDDEN) / 16, randn(_EXPERTS, 2 * _WIDTH, 4) / 16]

    def packed(format: FormatName) -> _Case:
        up, down = (
            tokenyard.quantize(w, format) for w in (experts[0][..., :256], experts[1][:, :256])
        )
        return lambda ops, x, w: [ops.expert_mlp(x, ids, w, up, down)], [x[:, :256], weights]

    def adapted(ops: Any, x: Tensor, w_up: Tensor, w_down: Tensor, a: Tensor, b: Tensor) -> Any:
        return [ops.expert_mlp(x, ids, weights, w_up, w_down, lora_up=tokenyard.LoRA(a, b))]

    return {
        "route": (lambda ops, logits: ops.route(logits, _K), [logits]),
        "plan": (lambda ops: ops.plan(ids, _EXPERTS, align=8), []),
        "plan_from_mask": (lambda ops: ops.plan_from_mask(logits > 0, tokens), []),
        "dispatch": (lambda ops, x: [ops.dispatch(x, plan)], [x]),
        "dispatch_fp8": (lambda ops: ops.dispatch_fp8(x, plan), []),
        "combine": (lambda ops, rows, w: [ops.combine(rows, plan, w)], [rows, weights]),
        "scatter_combine": (
            lambda ops, rows: [ops.scatter_combine(rows, plan.sources // _K, None, tokens)],
            [rows],
        ),
        "expert_mlp": (
            lambda ops, x, *rest: [ops.expert_mlp(x, ids, *rest)],
            [x, weights, *experts],
        ),
        "grouped_linear": (
            lambda ops, rows, w: [ops.grouped_linear(rows, w, plan)],
            [rows, experts[0]],
        ),
        **{f"expert_mlp in {format}": packed(format) for format in get_args(FormatName)},
        "expert_mlp with LoRA": (adapted, [x, *experts, *factors]),
    }


def _results(ops: Any, call: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Gives the result without gradients, which may take other kernels, and then the gradients."""
    results = list(call(ops, *inputs))
    if inputs:
        leaves = [t.detach().requires_grad_() for t in inputs]
        results += torch.autograd.grad(call(ops, *leaves)[0].square().sum(), leaves)
    return results


def _fault(case: _Case) -> str | None:
    call, inputs = case
    for dtype, most in _MOST_ERROR.items():
        rounded = [t.to(dtype) for t in inputs]
        try:
            results = _results(tokenyard, call, rounded)
        except Exception as error:  # The report is the point, whatever went wrong.
            return f"{dtype}: {type(error).__name__}: {error}"
        exact = _results(tokenyard.reference, call, [t.double() for t in rounded])
        for a, b in zip(results, exact, strict=True):
            miss = float((a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30))
            if not miss <= (most if inputs and a.is_floating_point() else 0):
                return f"{dtype}: off by {miss:.1e} of the result"
    return None


def _describe() -> list[str]:
    """Prints the setting, and returns the devices to check."""
    info = tokenyard.build_info()
    built = info["cuda_architectures"]
    print(f"tokenyard {info['version']}, CPU kernels for {info['cpu_isa']},", end=" ")
    print(f"CUDA kernels for sm_{', sm_'.join(built)}" if built else "built without CUDA")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")
    if built:
        runtime, driver = (
            f"{version // 1000}.{version % 1000 // 10}" if version else "none"
            for version in torch.ops.tokenyard.cuda_versions.bare()
        )
        print(f"built with CUDA {runtime}; the newest CUDA that the driver supports: {driver}")
    if not torch.cuda.is_available():
        print("torch sees no GPU")
        return ["cpu"]
    print("{}, sm_{}{}".format(torch.cuda.get_device_name(), *torch.cuda.get_device_capability()))
    if not built:
        print("This build cannot use the GPU. Put nvcc on the PATH, and install it again.")
    return ["cpu", "cuda"] if built else ["cpu"]


def _main() -> int:
    torch.manual_seed(0)
    faults = 0
    for device in _describe():
        batches = [_cases(tokens, device) for tokens in _BATCHES[device]]
        for name in batches[0]:
            fault = next(filter(None, (_fault(cases[name]) for cases in batches)), None)
            print(
                f"FAILED  {name} on {device}: {fault}" if fault else f"ok      {name} on {device}"
            )
            faults += fault is not None
    print("Please report this, with all of the above." if faults else "All checks passed.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(_main())
