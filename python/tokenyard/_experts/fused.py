"""The fake, autograd and FLOP rules of the layer's operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tokenyard._experts.arguments import (
    LayerArguments,
    fake_gradients,
    in_parts,
    in_their_places,
    inputs_of,
    wanted_bits,
)
from tokenyard._runtime.operator import Gradients, bind, bind_final

_COUNT = len(LayerArguments._fields)
_ADD = LayerArguments._fields.index("add")
_FACTORS = ("up_a", "up_b", "down_a", "down_b")
_TENSORS = LayerArguments._fields.index("up_packing")


def _fake_train(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, what is saved, and the arrays of any plan that was made from ids."""
    given = LayerArguments(*arguments)
    if given.sources is None:
        num_rows = given.routing.numel()
        shapes = [given.routing.shape, (num_rows,), (given.w_up.shape[0] + 1,)]
    else:
        num_rows, shapes = given.sources.shape[0], [(0,)] * 3
    padded_rank = 0 if given.up_a is None else (given.up_a.shape[1] + 7) // 8 * 8
    return (
        given.x.new_empty(given.x.shape),
        given.x.new_empty(num_rows, padded_rank + given.w_up.shape[1]),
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
    out: Tensor = _infer(*in_parts(given), autocast)
    return out


def train(given: LayerArguments) -> Tensor:
    out: Tensor = _train(*in_parts(given))[0]
    return out


def _gemm_flops(shapes: Any) -> dict[str, Any]:
    """Of the product with each weight and factor, on every row. A formula is given shapes."""
    given: Any = LayerArguments(*shapes[:_COUNT])
    num_rows = math.prod(given.routing if given.sources is None else given.sources)
    sizes = {
        "w_up": given.x[-1] * given.w_up[1],
        "w_down": given.x[-1] * inputs_of(given.w_down, given.down_packing),
        **{name: math.prod((getattr(given, name) or (0, 0))[1:]) for name in _FACTORS},
    }
    return {name: 2 * num_rows * size for name, size in sizes.items()}


def _forward_flops(*shapes: Any, out_shape: Any) -> Any:
    return sum(_gemm_flops(shapes).values())


def _backward_flops(*shapes: Any, out_shape: Any) -> Any:
    flops, wanted = _gemm_flops(shapes), shapes[-1]
    wants = {name for place, name in enumerate(LayerArguments._fields) if wanted >> place & 1}
    products = [name for name in flops if name in wants]
    if wants - {"w_down", "b_down", "down_a", "down_b"}:
        products += ["w_down", "down_a", "down_b"]
    if "x" in wants:
        products += ["w_up", "up_a", "up_b"]
    return sum(flops[name] for name in products)


_ops = torch.ops.tokenyard
register_flop_formula([_ops.expert_mlp, _ops.expert_mlp_inference])(_forward_flops)
register_flop_formula(_ops.expert_mlp_backward)(_backward_flops)
