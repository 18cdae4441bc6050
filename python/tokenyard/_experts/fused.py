"""The fake, autograd and FLOP rules of the layer's operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tokenyard._experts.arguments import (
    LayerArguments,
    fake_gradients,
    in_their_places,
    wanted_bits,
)
from tokenyard._runtime.operator import Gradients, bind, bind_final

_COUNT = len(LayerArguments._fields)
_ADD = LayerArguments._fields.index("add")
_TENSORS = LayerArguments._fields.index("kind")


def _fake_train(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, the pre-activation, and the arrays of any plan that was made from ids."""
    given = LayerArguments(*arguments)
    if given.sources is None:
        num_rows = given.routing.numel()
        shapes = [given.routing.shape, (num_rows,), (given.w_up.shape[0] + 1,)]
    else:
        num_rows, shapes = given.sources.shape[0], [(0,)] * 3
    return (
        given.x.new_empty(given.x.shape),
        given.x.new_empty(num_rows, given.w_up.shape[1]),
        *(given.x.new_empty(shape, dtype=torch.int32) for shape in shapes),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, (_, pre, rows, sources, offsets) = LayerArguments(*inputs), output
    ctx.add_dtype = None if given.add is None else given.add.dtype
    if given.sources is None:
        given = given._replace(routing=rows, sources=sources, offsets=offsets)
    ctx.options = given[_TENSORS:]
    ctx.mark_non_differentiable(pre)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(pre, *given._replace(add=None)[:_TENSORS])


def _backward(ctx: Any, grad: Tensor | None, *of_saved: None) -> Gradients:
    if grad is None:
        return (None,) * _COUNT
    pre, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:_ADD]
    grads = (
        _gradients(*tensors, *ctx.options, grad, pre, wanted_bits(wanted)) if any(wanted) else ()
    )
    return (
        *in_their_places(grads, wanted),
        grad.to(ctx.add_dtype) if ctx.needs_input_grad[_ADD] else None,
        *[None] * (_COUNT - _ADD - 1),
    )


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    *inputs, _, _, wanted = arguments
    given = LayerArguments(*inputs)
    return fake_gradients(given, wanted, [given.w_up, given.w_down])


_infer = bind_final("expert_mlp_inference", lambda x, *rest: x.new_empty(x.shape))
_train = bind("expert_mlp", _fake_train, _save, _backward)
_gradients = bind_final("expert_mlp_backward", _fake_gradients)


def infer(given: LayerArguments, autocast: torch.dtype | None) -> Tensor:
    out: Tensor = _infer(*given, autocast)
    return out


def train(given: LayerArguments) -> Tensor:
    out: Tensor = _train(*given)[0]
    return out


def _gemm_flops(shapes: Any) -> tuple[Any, Any]:
    """Of the up and the down GEMM, on every row. A formula is given each tensor's shape."""
    given: Any = LayerArguments(*shapes[:_COUNT])
    num_rows = math.prod(given.routing if given.sources is None else given.sources)
    return 2 * num_rows * math.prod(given.w_up[1:]), 2 * num_rows * math.prod(given.w_down[1:])


def _forward_flops(*shapes: Any, out_shape: Any) -> Any:
    return sum(_gemm_flops(shapes))


def _backward_flops(*shapes: Any, out_shape: Any) -> Any:
    (up, down), wanted = _gemm_flops(shapes), shapes[-1]
    wants = {name for place, name in enumerate(LayerArguments._fields) if wanted >> place & 1}
    passes_activation = bool(wants - {"w_down", "b_down"})
    return up * len(wants & {"x", "w_up"}) + down * (passes_activation + ("w_down" in wants))


_ops = torch.ops.tokenyard
register_flop_formula([_ops.expert_mlp, _ops.expert_mlp_inference])(_forward_flops)
register_flop_formula(_ops.expert_mlp_backward)(_backward_flops)
