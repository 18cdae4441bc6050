"""expert_mlp: the choice of a path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenyard._experts import activation as _activation
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation
from tokenyard._experts.decode import infer, try_decoding
from tokenyard._experts.fused_layer import fused_layer, plan_of
from tokenyard._experts.layer_checks import checked_operands
from tokenyard._experts.linear import grouped_linear
from tokenyard._ops.movement import combine, dispatch
from tokenyard._ops.plan import Plan
from tokenyard._runtime import checks

_OP = "expert_mlp"


def early_addend(x: Tensor, tokens: Tensor, add: Tensor | None) -> Tensor | None:
    """`add`, unless autocast has narrowed x to `tokens`: it must not be rounded to that dtype."""
    return add if tokens.dtype == x.dtype else None


def shaped_like(x: Tensor, out: Tensor, add: Tensor | None) -> Tensor:
    """The result in x's shape and dtype, with any `add` that `early_addend` held back."""
    if out.dim() != x.dim():
        out = out.view(x.shape)
    if out.dtype == x.dtype:
        return out
    return (out if add is None else out.float() + add).to(x.dtype)


def wants_grad(tensors: tuple[Any, ...]) -> bool:
    """An exported program may be given inputs that do."""
    return torch.is_grad_enabled() and (
        torch.compiler.is_exporting()
        or any(isinstance(t, Tensor) and t.requires_grad for t in tensors)
    )


def unfused_rows(
    x: Tensor, planned: Plan, experts: tuple[Any, ...], activation: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each row's result, before it is weighted, with any function as the activation."""
    w_up, w_down, b_up, b_down = experts
    rows = activation(grouped_linear(dispatch(x, planned), w_up, planned, b_up))
    checks.like(
        _OP,
        "activation's result",
        rows,
        (planned.sources.shape[0], w_down.shape[2]),
        "w_down",
        w_down,
    )
    rows = rows.where(planned.sources[:, None] >= 0, 0).to(x.dtype)
    return grouped_linear(rows, w_down, planned, b_down)


def expert_mlp(
    x: Tensor,
    routing: Tensor | Plan,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: AnyActivation = SWIGLU,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    add: Tensor | None = None,
) -> Tensor:
    """The whole expert layer: `y[t] = sum_j weights[t, j] * down_e(activation(up_e(x[t])))`.

    For backward it saves its inputs, the plan and the pre-activation. On a GPU it waits for the
    device, except in bfloat16 on Hopper and data-centre Blackwell. With ids, few tokens and no
    gradient wanted, it takes a path that never waits, and may differ in the last bits.

    Args:
        x: `[..., H]` floats.
        routing: expert ids `[..., k]`, of which any outside `[0, E)` is skipped, or a Plan.
        weights: floats shaped like the ids, or like `plan.rows`.
        w_up: `[E, 2I, H]`, or `[E, I, H]` if ungated. A transposed view costs no copy.
        w_down: `[E, H, I]`, likewise.
        activation: an `Activation`, or any function from `[R, 2I]` to `[R, I]`, which runs unfused.
        b_up: optional `[E, 2I]`, or `[E, I]` if ungated.
        b_down: optional `[E, H]`.
        add: optional floats shaped like x, such as a shared expert's output, which join the sum.

    Returns:
        x's shape and dtype. Under autocast the matrix products run in the autocast dtype.

    >>> x, ids, weights = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    >>> expert_mlp(x, ids, weights, torch.randn(4, 24, 16), torch.randn(4, 16, 12)).shape
    torch.Size([5, 16])
    """
    tensors = x, routing, weights, w_up, w_down, b_up, b_down, add
    if (
        isinstance(activation, Activation)
        and (out := try_decoding(tensors, activation)) is not None
    ):
        return out

    tokens, w_up, w_down, b_up, b_down = checked_operands(*tensors, activation)
    experts, early = (w_up, w_down, b_up, b_down), early_addend(x, tokens, add)
    if not isinstance(activation, Activation):
        planned = plan_of(routing, w_up)
        out = combine(
            unfused_rows(tokens, planned, experts, activation), planned, weights, add=early
        )
    elif isinstance(routing, Tensor) and not wants_grad(tensors):
        out = infer(tokens, routing, weights, *experts, early, *_activation.arguments(activation))
    else:
        out = fused_layer(
            tokens, routing, weights, *experts, early, *_activation.arguments(activation)
        )
    return shaped_like(x, out, add)
