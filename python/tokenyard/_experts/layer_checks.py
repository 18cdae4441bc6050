"""The checks of expert_mlp's arguments. Its decoding path leaves them to C++, which is quicker."""

import math
from typing import Any

from torch import Tensor

from tokenyard._experts.activation import Activation, AnyActivation, check_activation, up_parts
from tokenyard._experts.linear import FLOATS, check_offsets, operands
from tokenyard._ops.plan import Plan
from tokenyard._runtime import checks

_OP = "expert_mlp"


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
    check_activation(_OP, activation)
    if isinstance(activation, Activation):
        factor = up_parts(activation)
        if up_width != factor * width:
            raise ValueError(
                f"{_OP}: w_up has shape {list(w_up.shape)}, but the layout {activation.layout!r} "
                f"and w_down {list(w_down.shape)} make it {[experts, factor * width, hidden]}"
            )
    if experts == 0 or width == 0:
        raise ValueError(
            f"{_OP}: w_down has shape {list(w_down.shape)}, but E and I must be at least 1"
        )
    checks.like(_OP, "w_down", w_down, (experts, hidden, width), "w_up", w_up)
    checks.like(_OP, "x", x, (*x.shape[:-1], hidden), "w_up", w_up)
    if b_up is not None:
        checks.like(_OP, "b_up", b_up, (experts, up_width), "w_up", w_up)
    if b_down is not None:
        checks.like(_OP, "b_down", b_down, (experts, hidden), "w_down", w_down)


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
    checks.like(_OP, "weights", weights, slots.shape, "routing", slots)
    if add is not None:
        checks.like(_OP, "add", add, x.shape, "x", x)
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
    checks.dimensions(_OP, "w_up", w_up, "E", "2I", "H")
    checks.dimensions(_OP, "w_down", w_down, "E", "H", "I")
    tokens, w_up, w_down, b_up, b_down = operands(
        _OP, "x", x, w_up=w_up, w_down=w_down, b_up=b_up, b_down=b_down
    )
    _check_experts(x, w_up, w_down, b_up, b_down, activation)
    if isinstance(routing, Plan):
        check_offsets(_OP, routing, "w_up", w_up)
    elif not isinstance(routing, Tensor):
        raise checks.wrong_type(_OP, "routing", routing, "expert ids or a Plan")
    _check_tokens(x, routing.rows if isinstance(routing, Plan) else routing, weights, add)
    return [tokens, w_up, w_down, b_up, b_down]
