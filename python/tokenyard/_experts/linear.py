"""grouped_linear."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tokenyard._experts import grouped_mm
from tokenyard._experts.arguments import (
    LinearArguments,
    autocast_dtype,
    check_ahead,
    converted,
    fake_gradients,
    in_parts,
    in_their_places,
    linear_arguments,
    wanted_bits,
)
from tokenyard._experts.path import is_foreign, uses_torch
from tokenyard._ops.plan import Plan
from tokenyard._runtime.operator import Gradients, bind, bind_final


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.packing, ctx.allow_tf32 = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    wanted = ctx.needs_input_grad
    grads = _linear_backward(
        *ctx.saved_tensors, ctx.packing, ctx.allow_tf32, grad, wanted_bits(wanted)
    )
    return in_their_places(grads, wanted)


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    *inputs, _, wanted = arguments
    return fake_gradients(inputs, wanted, [LinearArguments(*inputs).weight])


_linear = bind(
    "grouped_linear",
    lambda rows, weight, *rest: rows.new_empty(rows.shape[0], weight.shape[1]),
    _save,
    _backward,
)
_linear_backward = bind_final("grouped_linear_backward", _fake_gradients)


def _flops(rows: Any, weight: Any, *rest: Any, out_shape: Any) -> Any:
    """A formula is given each tensor's shape."""
    return 2 * rows[0] * rows[1] * weight[1]


def _backward_flops(*arguments: Any, out_shape: Any) -> Any:
    *inputs, _, wanted = arguments
    return (wanted & 0b11).bit_count() * _flops(*inputs, out_shape=None)


register_flop_formula(torch.ops.tokenyard.grouped_linear)(_flops)
register_flop_formula(torch.ops.tokenyard.grouped_linear_backward)(_backward_flops)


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
    given = converted(linear_arguments(rows, weight, plan, bias), autocast_dtype(rows))
    is_torchs = is_foreign(weight) or uses_torch(weight, given.rows.dtype)
    if is_torchs or rows.is_meta:
        check_ahead(given)
    if is_torchs:
        return grouped_mm.grouped_linear(given.rows, given.weight, given.bias, plan)
    out: Tensor = _linear(*in_parts(given))
    return out
