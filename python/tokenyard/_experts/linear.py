"""grouped_linear, and the checks and index work that it shares with expert_mlp."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._experts import grouped_mm as _gemm
from tokenyard._ops.plan import Plan, check_plan
from tokenyard._ops.scatter import scatter_combine
from tokenyard._runtime import checks
from tokenyard._runtime.operator import Gradients, bind, bind_final, define

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)

_finish_rows = bind("finish_rows", lambda rows, *rest: rows.new_empty(rows.shape))


def experts_of(rows: Tensor, is_live: Tensor, offsets: Tensor) -> Tensor:
    """The expert of each of these rows, or -1."""
    return torch.bucketize(rows.contiguous(), offsets[1:], right=True, out_int32=True).where(
        is_live, -1
    )


def row_experts(sources: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.arange(len(sources), dtype=torch.int32, device=sources.device)
    return experts_of(rows, sources >= 0, offsets)


def operands(op: str, lead_name: str, lead: Tensor, **others: Tensor | None) -> list[Any]:
    """Checks tensors that meet in a GEMM, and returns them in the dtype that it runs in."""
    checks.tensor(op, lead_name, lead)
    device, dtype = lead.device, lead.dtype
    if dtype not in FLOATS:
        raise ValueError(
            f"{op}: {lead_name} has dtype {dtype}, but must be a float of 16 to 64 bits"
        )
    casts = (
        device.type in ("cuda", "cpu")
        and torch.is_autocast_enabled(device.type)
        and dtype != torch.float64
    )
    for name, tensor in others.items():
        checks.optional_tensor(op, name, tensor)
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{op}: {name} is on {tensor.device}, but {lead_name} is on {device}")
        if tensor.dtype != dtype and not (casts and tensor.dtype in FLOATS):
            raise ValueError(f"{op}: {name} has dtype {tensor.dtype}, but {lead_name} has {dtype}")
    tensors = [lead, *others.values()]
    return (
        [t if t is None else t.to(torch.get_autocast_dtype(device.type)) for t in tensors]
        if casts
        else tensors
    )


def check_offsets(op: str, plan: Plan, name: str, weight: Tensor) -> None:
    check_plan(op, plan)
    checks.like(op, "plan.offsets", plan.offsets, (weight.shape[0] + 1,), name, weight)
    if plan.offsets.dtype != torch.int32:
        raise ValueError(f"{op}: plan.offsets has dtype {plan.offsets.dtype}, but must be int32")


def _forward(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan_rows: Tensor,
    sources: Tensor,
    offsets: Tensor,
) -> Tensor:
    offsets = _gemm.safe_offsets(offsets, rows, len(sources))
    experts = None if bias is None else row_experts(sources, offsets)
    out: Tensor = _finish_rows(
        _gemm.multiply(rows, weight, offsets), plan_rows, sources, bias, experts
    )
    return out


def _gradients(
    grad: Tensor,
    rows: Tensor,
    weight: Tensor,
    plan_rows: Tensor,
    sources: Tensor,
    offsets: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    offsets = _gemm.safe_offsets(offsets, rows, len(sources))
    grad = _finish_rows(grad, plan_rows, sources, None, None)
    ways = (
        lambda: _finish_rows(
            _gemm.multiply(grad, weight.mT, offsets), plan_rows, sources, None, None
        ),
        lambda: _gemm.weight_gradient(grad, rows, offsets, weight),
        lambda: scatter_combine(grad, row_experts(sources, offsets), None, len(weight)),
    )
    return [way() for way, wants in zip(ways, wanted, strict=True) if wants]


def _fake_gradients(grad: Tensor, rows: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    grads = (
        rows.new_empty(rows.shape),
        _gemm.empty_gradient(weight),
        rows.new_empty(weight.shape[:2]),
    )
    return [grad for grad, wants in zip(grads, rest[-1], strict=True) if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.wanted = [t is not None and t.requires_grad for t in inputs[:3]]
    ctx.save_for_backward(*inputs[:2], *inputs[3:])


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    grads = iter(_linear_backward(grad, *ctx.saved_tensors, ctx.wanted))
    return *(next(grads) if wants else None for wants in ctx.wanted), None, None, None


PLAN_SCHEMA = "Tensor plan_rows, Tensor sources, Tensor offsets"
_linear = bind(
    define(
        "grouped_linear",
        f"(Tensor rows, Tensor weight, Tensor? bias, {PLAN_SCHEMA}) -> Tensor",
        _forward,
    ),
    lambda rows, weight, *rest: rows.new_empty(rows.shape[0], weight.shape[1]),
    _save,
    _backward,
)
_linear_backward = bind_final(
    define(
        "grouped_linear_backward",
        f"(Tensor grad, Tensor rows, Tensor weight, {PLAN_SCHEMA}, bool[] wanted) -> Tensor[]",
        _gradients,
    ),
    _fake_gradients,
)


def grouped_linear(rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None = None) -> Tensor:
    """Applies each expert's linear layer to its rows. Padding rows are zero, bias or not.

    On a GPU it waits for the device, except in bfloat16 on Hopper and data-centre Blackwell.

    Args:
        rows: `[R, in]`, with zeros in padding rows, as `dispatch` writes them.
        weight: `[E, out, in]`, with any strides.
        plan: the plan that sorted the rows.
        bias: optional `[E, out]`.

    Returns:
        `[R, out]`, in the dtype of `rows`, or the autocast dtype.

    >>> p = tokenyard.plan(torch.tensor([[1], [0]]), 2)
    >>> grouped_linear(torch.ones(2, 1), torch.tensor([[[2.0]], [[3.0]]]), p).tolist()
    [[2.0], [3.0]]
    """
    op = "grouped_linear"
    checks.dimensions(op, "weight", weight, "E", "out", "in")
    rows, weight, bias = operands(op, "rows", rows, weight=weight, bias=bias)
    check_offsets(op, plan, "weight", weight)
    checks.like(
        op, "rows", rows, (plan.sources.shape[0], weight.shape[2]), "the plan and weight", weight
    )
    if bias is not None:
        checks.like(op, "bias", bias, weight.shape[:2], "weight", weight)
    out: Tensor = _linear(rows, weight, bias, plan.rows, plan.sources, plan.offsets)
    return out
