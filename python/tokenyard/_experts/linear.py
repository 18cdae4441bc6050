"""`grouped_linear` is one linear layer of every expert, with its fake and autograd rules."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tokenyard._experts import gradients, grouped_mm
from tokenyard._experts.arguments import (
    Linear,
    allows_tf32,
    autocast_dtype,
    check_ahead,
    check_arrays,
    flat_plan,
)
from tokenyard._experts.path import is_foreign, uses_torch
from tokenyard._ops.plan import Plan
from tokenyard._runtime import checks
from tokenyard._runtime.operator import Gradients, argument_names, bare_operator, bind, bind_final

_NAMES = argument_names("grouped_linear")
_WEIGHT = _NAMES.index("weight")


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    wanted = gradients.places_of(ctx.needs_input_grad)
    grads = _linear_backward(*gradients.saved_arguments(ctx), grad, wanted)
    return gradients.in_their_places(grads, wanted, len(_NAMES))


def _flops(*shapes: Any, out_shape: Any) -> Any:
    """A formula is given each tensor's shape."""
    return 2 * shapes[0][0] * shapes[0][1] * shapes[_WEIGHT][1]


_check = bare_operator("check_linear")
_linear = bind(
    "grouped_linear",
    lambda *given: given[0].new_empty(given[0].shape[0], given[_WEIGHT].shape[1]),
    gradients.save_arguments,
    _backward,
)
_linear_backward = bind_final("grouped_linear_backward", gradients.fake_gradients(_NAMES))
register_flop_formula(torch.ops.tokenyard.grouped_linear)(_flops)
register_flop_formula(torch.ops.tokenyard.grouped_linear_backward)(
    lambda *shapes, out_shape: len({0, _WEIGHT} & {*shapes[-1]}) * _flops(*shapes, out_shape=None)
)


def grouped_linear(rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None = None) -> Tensor:
    """Applies each expert's linear layer to its rows. Padding rows are zero, bias or not.

    Args:
        rows: `[R, in]`, with zeros in padding rows, as `dispatch` writes them.
        weight: `[E, out, in]`, with any strides, or a `QuantizedWeight`.
        plan: the plan that sorted the rows.
        bias: optional `[E, out]`.

    Returns:
        `[R, out]`, in the dtype of `rows`, or the autocast dtype.

    >>> p = tokenyard.plan(torch.tensor([[1], [0]]), 2)
    >>> grouped_linear(torch.ones(2, 1), torch.tensor([[[2.0]], [[3.0]]]), p).tolist()
    [[2.0], [3.0]]
    """
    op = "grouped_linear"
    checks.tensor(op, "rows", rows)
    checks.tensor(op, "weight", weight)
    checks.optional_tensor(op, "bias", bias)
    check_arrays(op, plan)
    dtype = autocast_dtype(rows)
    rows, linear = rows.to(dtype) if dtype else rows, Linear(weight, bias).to(dtype)
    flat = rows, *flat_plan(plan), *linear.flat(f"{op}: weight"), allows_tf32(rows)
    takes_torch = is_foreign(weight) or uses_torch(weight, rows.dtype)
    if takes_torch or rows.is_meta:
        check_ahead(_check, flat)
    out: Tensor = grouped_mm.grouped_linear(rows, linear, plan) if takes_torch else _linear(*flat)
    return out
