"""These are the fake, autograd and FLOP rules of the layer's operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tokenyard._experts import gradients
from tokenyard._formats.formats import format_of
from tokenyard._runtime.operator import Gradients, argument_names, bind, bind_final

NAMES = argument_names("expert_mlp")
_FACTORS = ("up_lora_a", "up_lora_b", "down_lora_a", "down_lora_b")
_ADD = NAMES.index("add")


def _named(arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(NAMES, arguments, strict=False))


def _fake_train(*arguments: Any) -> tuple[Tensor, ...]:
    """Gives the result, what is saved, and the arrays of any plan that was made from ids."""
    given = _named(arguments)
    x, ids, w_up, lora_a = given["x"], given["ids"], given["up_weight"], given["up_lora_a"]
    if given["sources"] is None:
        num_rows, shapes = ids.numel(), [ids.shape, (ids.numel(),), (w_up.shape[0] + 1,)]
    else:
        num_rows, shapes = given["sources"].shape[0], [(0,)] * 3
    padded_rank = 0 if lora_a is None else (lora_a.shape[1] + 7) // 8 * 8
    saved = x.new_empty(num_rows, padded_rank + w_up.shape[1])
    return x.new_empty(x.shape), saved, *(x.new_empty(s, dtype=torch.int32) for s in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    given, (_, saved, rows, sources, offsets) = _named(inputs), output
    ctx.add_dtype = None if given["add"] is None else given["add"].dtype
    if given["sources"] is None:
        given.update(plan_rows=rows, sources=sources, offsets=offsets)
    given.update(add=None, ids=None)
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)
    gradients.save_arguments(ctx, [*given.values(), saved])


def wanted_of(needs: Any) -> list[int]:
    """The gradient of `add` is that of the result, so the operator is not asked for it."""
    return [place for place in gradients.places_of(needs) if place != _ADD]


def _backward(ctx: Any, grad: Tensor | None, *of_saved: None) -> Gradients:
    if grad is None:
        return (None,) * len(NAMES)
    (*arguments, saved), wanted = gradients.saved_arguments(ctx), wanted_of(ctx.needs_input_grad)
    grads = list(_gradients(*arguments, grad, saved, wanted)) if wanted else []
    if ctx.needs_input_grad[_ADD]:
        grads, wanted = [*grads, grad.to(ctx.add_dtype)], [*wanted, _ADD]
    return gradients.in_their_places(grads, wanted, len(NAMES))


infer = bind_final("expert_mlp_inference", lambda x, *rest: x.new_empty(x.shape))
train = bind("expert_mlp", _fake_train, _save, _backward)
_gradients = bind_final("expert_mlp_backward", gradients.fake_gradients(NAMES))


def _gemm_flops(shapes: tuple[Any, ...]) -> dict[str, Any]:
    """Counts the product with each weight and factor, on every row. A formula is given shapes."""
    given = _named(shapes)
    num_rows = math.prod(given["ids"] if given["sources"] is None else given["sources"])
    per_byte = format_of(given["down_packing"]).per_byte if given["down_scales"] else 1
    sizes = {
        "up_weight": given["x"][-1] * given["up_weight"][1],
        "down_weight": given["x"][-1] * given["down_weight"][2] * per_byte,
        **{name: math.prod((given[name] or (0, 0))[1:]) for name in _FACTORS},
    }
    return {name: 2 * num_rows * size for name, size in sizes.items()}


def _backward_flops(*shapes: Any, out_shape: Any) -> Any:
    flops, wanted = _gemm_flops(shapes), {NAMES[place] for place in shapes[-1]}
    products = [name for name in flops if name in wanted]
    if wanted - {"down_weight", "down_bias", "down_lora_a", "down_lora_b"}:
        products += ["down_weight", "down_lora_a", "down_lora_b"]
    if "x" in wanted:
        products += ["up_weight", "up_lora_a", "up_lora_b"]
    return sum(flops[name] for name in products)


_ops = torch.ops.tokenyard
register_flop_formula(_ops.expert_mlp_backward)(_backward_flops)
register_flop_formula([_ops.expert_mlp, _ops.expert_mlp_inference])(
    lambda *shapes, out_shape: sum(_gemm_flops(shapes).values())
)
