"""`dispatch` moves tokens to their rows, and `combine` sums them back.

All derivatives come from one form, the sum over slots of `weight * dot(token, row)`. dispatch is
its gradient by the rows, combine by the tokens, and combine_backward by rows and weights at once.
"""

from typing import Any

import torch
from torch import Tensor

from tokenyard._ops.plan import Plan, check_plan
from tokenyard._runtime import checks
from tokenyard._runtime.operator import Gradients, bind

_USUAL = (Tensor, type(None))


def _fake_dispatch(x: Tensor, plan_rows: Tensor, sources: Tensor, weights: Tensor | None) -> Tensor:
    return x.new_empty(sources.shape[0], x.shape[-1])


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, plan_rows, sources, weights = inputs
    ctx.x_shape = x.shape
    ctx.save_for_backward(x if _wants_grad(weights) else None, plan_rows, sources, weights)


def _dispatch_backward(ctx: Any, grad: Tensor) -> Gradients:
    x, plan_rows, sources, weights = ctx.saved_tensors
    grad_x = grad_weights = None
    if ctx.needs_input_grad[0]:
        if grad.is_complex():
            parts = (combine_op(g, plan_rows, sources, None, None) for g in (grad.real, grad.imag))
            grad_x = torch.complex(*parts).view(ctx.x_shape)
        else:
            grad_x = combine_op(grad, plan_rows, sources, weights, None).view(ctx.x_shape)
    if x is not None:
        grad_weights = combine_backward_op(x, grad, plan_rows, sources, weights, False)[1]
    return grad_x, None, None, grad_weights


def _fake_combine(
    rows: Tensor, plan_rows: Tensor, sources: Tensor, weights: Tensor | None, add: Tensor | None
) -> Tensor:
    return rows.new_empty((*plan_rows.shape[:-1], rows.shape[-1]))


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, plan_rows, sources, weights, add = inputs
    ctx.add = None if add is None else (add.shape, add.dtype)
    ctx.save_for_backward(rows if _wants_grad(weights) else None, plan_rows, sources, weights)


def _combine_backward(ctx: Any, grad: Tensor) -> Gradients:
    rows, plan_rows, sources, weights = ctx.saved_tensors
    want_rows = ctx.needs_input_grad[0]
    grad_rows = grad_weights = grad_add = None
    if rows is not None:
        grad_rows, grad_weights = combine_backward_op(
            grad, rows, plan_rows, sources, weights, want_rows
        )
    elif want_rows:
        grad_rows = dispatch_op(grad, plan_rows, sources, weights)
    if ctx.add is not None and ctx.needs_input_grad[4]:
        grad_add = grad.reshape(ctx.add[0]).to(ctx.add[1])
    return grad_rows if want_rows else None, None, None, grad_weights, grad_add


def _fake_both(
    grad: Tensor, rows: Tensor, plan_rows: Tensor, sources: Tensor, weights: Tensor, want_rows: bool
) -> tuple[Tensor, Tensor]:
    grad_rows = rows.new_empty(rows.shape[0] if want_rows else 0, rows.shape[1])
    return grad_rows, weights.new_empty(weights.shape)


def _save_both(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.want_rows = inputs[5]
    ctx.save_for_backward(*inputs[:5])


def _both_backward(ctx: Any, of_rows: Tensor, of_weights: Tensor) -> Gradients:
    tokens, rows, plan_rows, sources, weights = ctx.saved_tensors
    grad_tokens = combine_op(rows, plan_rows, sources, of_weights, None)
    grad_rows = dispatch_op(tokens, plan_rows, sources, of_weights)
    grad_weights = None
    if ctx.want_rows:
        grad_tokens = combine_op(of_rows, plan_rows, sources, weights, grad_tokens)
        grad_weights = combine_backward_op(tokens, of_rows, plan_rows, sources, weights, False)[1]
    return grad_tokens.view(tokens.shape), grad_rows, None, None, grad_weights, None


def _wants_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


dispatch_op = bind("dispatch", _fake_dispatch, _save_dispatch, _dispatch_backward)
combine_op = bind("combine", _fake_combine, _save_combine, _combine_backward)
combine_backward_op = bind("combine_backward", _fake_both, _save_both, _both_backward)


def dispatch_slots(values: Tensor, plan_rows: Tensor, sources: Tensor) -> Tensor:
    """Moves `[T * k, n]`, with n values for each slot, to rows `[R, n]`."""
    rows: Tensor = dispatch_op(values, plan_rows.reshape(-1, 1), sources, None)
    return rows


def _check_types(op: str, name: str, values: object, plan: object, **optional: object) -> None:
    """The usual types skip this, as a call's Python time rivals a small kernel's."""
    checks.tensor(op, name, values)
    check_plan(op, plan)
    for key, value in optional.items():
        checks.optional_tensor(op, key, value)


def dispatch(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Copies each token to its rows of the expert-sorted buffer. Padding rows are zero.

    Args:
        x: `[..., H]`, of any dtype without weights, and a float dtype with them.
        plan: from `tokenyard.plan`, for the same tokens.
        weights: optional floats shaped like `plan.rows`, which scale each copy.

    Returns:
        `[R, H]`, in x's dtype.

    >>> p = tokenyard.plan(torch.tensor([[2, 0], [0, 1]]), 3)
    >>> dispatch(torch.tensor([[10.0], [20.0]]), p).tolist()
    [[10.0], [20.0], [20.0], [10.0]]
    """
    if not (type(x) is Tensor and type(plan) is Plan and type(weights) in _USUAL):
        _check_types("dispatch", "x", x, plan, weights=weights)
    rows: Tensor = dispatch_op(x, plan.rows, plan.sources, weights)
    return rows


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """Sums each token's rows in choice order, in float32 or wider, and rounds once.

    Args:
        rows: `[R, H]` floats. Padding rows are never read.
        plan: from `tokenyard.plan`.
        weights: optional floats shaped like `plan.rows`, which scale each row.
        add: optional floats `[..., H]`, such as a residual, which join the sum before rounding.

    Returns:
        `[..., H]` with the plan's leading dimensions, in the dtype of `rows`.

    >>> p = tokenyard.plan(torch.tensor([[2, 0], [0, 1]]), 3)
    >>> combine(torch.tensor([[1.0], [2.0], [3.0], [4.0]]), p, torch.full((2, 2), 0.5)).tolist()
    [[2.5], [2.5]]
    """
    if not (
        type(rows) is Tensor and type(plan) is Plan and type(weights) in _USUAL and add is None
    ):
        _check_types("combine", "rows", rows, plan, weights=weights, add=add)
    out: Tensor = combine_op(rows, plan.rows, plan.sources, weights, add)
    return out
