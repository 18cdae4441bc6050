"""This runs the layer in separate steps, for a function as the activation or for PyTorch's GEMM."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor

from tokenyard._experts import grouped_mm
from tokenyard._experts.activate import activate
from tokenyard._experts.activation import Activation
from tokenyard._experts.arguments import Layer, Linear
from tokenyard._experts.linear import grouped_linear
from tokenyard._formats.frozen import FrozenWeight
from tokenyard._ops.movement import combine, dispatch
from tokenyard._ops.plan import Plan, plan
from tokenyard._runtime import checks


def is_dense(layer: Layer) -> bool:
    """PyTorch's GEMM knows no codes, caches or factors."""
    linears = layer.up, layer.down
    return all(own.lora is None and not isinstance(own.weight, FrozenWeight) for own in linears)


def _apply(linear: Linear, rows: Tensor, planned: Plan) -> Tensor:
    out = grouped_linear(rows, linear.weight, planned, linear.bias)
    if linear.lora is None:
        return out
    low = grouped_linear(rows, linear.lora.a.to(rows.dtype), planned) * linear.lora.scale
    return out + grouped_linear(low, linear.lora.b.to(low.dtype), planned)


def unfused_rows(
    x: Tensor, planned: Plan, up: Linear, activation: Callable[[Tensor], Tensor], down: Linear
) -> Tensor:
    """Gives each row's result, before it is weighted."""
    rows = activation(_apply(up, dispatch(x, planned), planned))
    shape = planned.sources.shape[0], down.weight.shape[2]
    checks.like("expert_mlp", "activation's result", rows, shape, "w_down", down.weight)
    return _apply(down, rows.where(planned.sources[:, None] >= 0, 0).to(x.dtype), planned)


def expert_mlp(layer: Layer) -> Tensor:
    planned, activation = layer.plan, layer.activation
    if planned is None:
        planned = plan(cast(Tensor, layer.ids), layer.up.weight.shape[0])
    if isinstance(activation, Activation):
        if is_dense(layer):
            return grouped_mm.expert_mlp(layer, activation, planned)
        ones = layer.weights.new_ones(layer.weights.shape)
        activation = partial(activate, weights=ones, plan=planned, activation=activation)
    rows = unfused_rows(layer.x, planned, layer.up, activation, layer.down)
    return combine(rows, planned, layer.weights, add=layer.add)
