"""expert_mlp: its checks, and the choice of a path."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenyard import _activation, _checks
from tokenyard._activation import SWIGLU, Activation
from tokenyard._decode import decode, has_few_tokens, infer
from tokenyard._fused_layer import fused_layer
from tokenyard._linear import FLOATS, check_offsets, grouped_linear, operands
from tokenyard._movement import combine, dispatch
from tokenyard._plan import Plan, plan

AnyActivation = Activation | Callable[[Tensor], Tensor]
_OP = "expert_mlp"
_USUAL_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


def _check_experts(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    activation: AnyActivation,
) -> None:
    experts, up_width, hidden = w_up.shape
    width = w_down.shape[2]
    if isinstance(activation, Activation):
        factor = 1 if activation.layout == "ungated" else 2
        if up_width != factor * width:
            raise ValueError(
                f"{_OP}: w_up has shape {list(w_up.shape)}, but the layout {activation.layout!r} "
                f"and w_down {list(w_down.shape)} make it {[experts, factor * width, hidden]}"
            )
    elif not callable(activation):
        raise _checks.wrong_type(_OP, "activation", activation, "an Activation or a callable")
    if experts == 0 or width == 0:
        raise ValueError(
            f"{_OP}: w_down has shape {list(w_down.shape)}, but E and I must be at least 1"
        )
    _checks.like(_OP, "w_down", w_down, (experts, hidden, width), "w_up", w_up)
    _checks.like(_OP, "x", x, (*x.shape[:-1], hidden), "w_up", w_up)
    if b_up is not None:
        _checks.like(_OP, "b_up", b_up, (experts, up_width), "w_up", w_up)
    if b_down is not None:
        _checks.like(_OP, "b_down", b_down, (experts, hidden), "w_down", w_down)


def _check_tokens(x: Tensor, slots: Tensor, weights: Tensor, add: Tensor | None) -> None:
    given, routed = x.shape[:-1], slots.shape[:-1]
    if slots.dim() == 0 or (
        given != routed
        and (min(len(given), len(routed)) > 1 or math.prod(given) != math.prod(routed))
    ):
        raise ValueError(
            f"{_OP}: x has shape {list(x.shape)}, but routing has {list(slots.shape)} slots"
        )
    if slots.device != x.device:
        raise ValueError(f"{_OP}: routing is on {slots.device}, but x is on {x.device}")
    _checks.like(_OP, "weights", weights, slots.shape, "routing", slots)
    if add is not None:
        _checks.like(_OP, "add", add, x.shape, "x", x)
    for name, tensor in ("weights", weights), ("add", add):
        if tensor is not None and tensor.dtype not in FLOATS:
            raise ValueError(f"{_OP}: {name} has dtype {tensor.dtype}, but must be a float")


def checked_operands(
    x: Tensor,
    routing: Tensor | Plan,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    add: Tensor | None,
    activation: AnyActivation,
) -> list[Any]:
    """Checks `expert_mlp`'s arguments. Returns x, matrices and biases in the GEMMs' dtype."""
    _checks.dimensions(_OP, "w_up", w_up, "E", "2I", "H")
    _checks.dimensions(_OP, "w_down", w_down, "E", "H", "I")
    tokens, w_up, w_down, b_up, b_down = operands(
        _OP, "x", x, w_up=w_up, w_down=w_down, b_up=b_up, b_down=b_down
    )
    _check_experts(x, w_up, w_down, b_up, b_down, activation)
    if isinstance(routing, Plan):
        check_offsets(_OP, routing, "w_up", w_up)
    elif not isinstance(routing, Tensor):
        raise _checks.wrong_type(_OP, "routing", routing, "expert ids or a Plan")
    _check_tokens(x, routing.rows if isinstance(routing, Plan) else routing, weights, add)
    return [tokens, w_up, w_down, b_up, b_down]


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


def _is_plain_decoding(tensors: tuple[Any, ...]) -> bool:
    """Whether to skip the checks here, which take longer than a decoding step, for C++'s."""
    if torch.compiler.is_compiling() or not _USUAL_TYPES.issuperset(map(type, tensors)):
        return False
    x, ids, _, w_up = tensors[:4]
    return (
        not (x is None or ids is None or w_up is None or wants_grad(tensors))
        and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
        and not any(t is not None and t.is_meta for t in tensors)
        and has_few_tokens(x, ids, w_up)
    )


def _plan_of(routing: Tensor | Plan, w_up: Tensor) -> Plan:
    return routing if isinstance(routing, Plan) else plan(routing, w_up.shape[0])


def _unfused(
    x: Tensor,
    seats: Plan,
    weights: Tensor,
    experts: tuple[Any, ...],
    activation: Callable[[Tensor], Tensor],
    add: Tensor | None,
) -> Tensor:
    w_up, w_down, b_up, b_down = experts
    rows = activation(grouped_linear(dispatch(x, seats), w_up, seats, b_up))
    _checks.like(
        _OP,
        "activation's result",
        rows,
        (seats.sources.shape[0], w_down.shape[2]),
        "w_down",
        w_down,
    )
    rows = rows.where(seats.sources[:, None] >= 0, 0).to(x.dtype)
    return combine(grouped_linear(rows, w_down, seats, b_down), seats, weights, add=add)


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
    if isinstance(activation, Activation) and _is_plain_decoding(tensors):
        try:
            out: Tensor = decode(*tensors, *_activation.arguments(activation))
            return out
        except ValueError:
            pass  # the checks below say what is wrong, in the same words for every batch size

    tokens, w_up, w_down, b_up, b_down = checked_operands(*tensors, activation)
    experts, early = (w_up, w_down, b_up, b_down), early_addend(x, tokens, add)
    if not isinstance(activation, Activation):
        out = _unfused(tokens, _plan_of(routing, w_up), weights, experts, activation, early)
    elif isinstance(routing, Tensor) and not wants_grad(tensors):
        out = infer(tokens, routing, weights, *experts, early, *_activation.arguments(activation))
    else:
        seats = _plan_of(routing, w_up)
        by_plan = seats.rows, seats.sources, seats.offsets, isinstance(routing, Plan)
        out = fused_layer(
            early, tokens, weights, *experts, *by_plan, *_activation.arguments(activation)
        )[0]
    return shaped_like(x, out, add)
