"""This runs the layer on PyTorch's grouped GEMM, between dispatch and combine.

It serves data-centre Blackwell, and weights of another library's subclass, whose own product must
run. That GEMM leaves rows past the last offset unwritten, and nothing here reads them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._experts.activate import activate
from tokenyard._experts.activation import Activation
from tokenyard._experts.arguments import Layer, Linear
from tokenyard._experts.gradients import fake_gradients, in_their_places, is_transposed, places_of
from tokenyard._experts.path import is_foreign
from tokenyard._ops.movement import combine_op, dispatch_op, dispatch_slots
from tokenyard._ops.plan import Plan
from tokenyard._ops.scatter import gather_op
from tokenyard._runtime.operator import Gradients, bind, bind_final, define

_zero_empty_experts = bind("zero_empty_experts", lambda per_expert, offsets: None)


def _aligned(tensor: Tensor) -> Tensor:
    """The GEMM wants 16-byte strides and addresses, and one of the last two dimensions dense."""
    *outer, down, across = tensor.stride()
    rows, cols = tensor.shape[-2:]
    is_dense = (across == 1 and down >= cols) or (
        tensor.dim() == 3 and down == 1 and across >= rows
    )
    fits = is_dense and not any(n % 8 for n in (*outer, down * across, tensor.data_ptr() // 2))
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _rows(source: Tensor, plan_rows: Tensor | None, sources: Tensor) -> Tensor:
    return _aligned(source) if plan_rows is None else dispatch_op(source, plan_rows, sources, None)


def _multiply(
    source: Tensor, weight: Tensor, plan_rows: Tensor | None, sources: Tensor, offsets: Tensor
) -> Tensor:
    """With `plan_rows`, `source` is the tokens, whose rows are made again for the backward pass."""
    rows = _rows(source, plan_rows, sources)
    if len(rows) == 0:
        return rows.new_empty(0, weight.shape[1])
    return functional.grouped_mm(rows, _aligned(weight).mT, offs=offsets[1:])


def _gradients(
    source: Tensor,
    weight: Tensor,
    plan_rows: Tensor | None,
    sources: Tensor,
    offsets: Tensor,
    grad: Tensor,
    wanted: list[int],
) -> list[Tensor]:
    grads = []
    if 0 in wanted:
        rows = _multiply(grad, weight.mT, None, sources, offsets)
        is_rows = plan_rows is None
        grads.append(rows if is_rows else combine_op(rows, plan_rows, sources, None, None))
        grads[0] = grads[0].view(source.shape)
    if 1 in wanted:
        flips, sides = is_transposed(weight), (_aligned(grad), _rows(source, plan_rows, sources))
        left, right = sides[::-1] if flips else sides
        if len(left) == 0:
            out = left.new_empty(len(weight), left.shape[1], right.shape[1])
        else:
            out = functional.grouped_mm(left.T, right, offs=offsets[1:])
        _zero_empty_experts(out.flatten(1), offsets)  # The GEMM does not promise to write those.
        grads.append(out.mT if flips else out)
    return grads


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    wanted = places_of(ctx.needs_input_grad)
    return in_their_places(_multiply_backward(*ctx.saved_tensors, grad, wanted), wanted, 5)


_SCHEMA = "Tensor source, Tensor weight, Tensor? plan_rows, Tensor sources, Tensor offsets"
_multiply_op = bind(
    define("torch_grouped_mm", f"({_SCHEMA}) -> Tensor", _multiply),
    lambda source, weight, _, sources, __: source.new_empty(sources.shape[0], weight.shape[1]),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _backward,
)
_multiply_backward = bind_final(
    define(
        "torch_grouped_mm_backward",
        f"({_SCHEMA}, Tensor grad, int[] wanted) -> Tensor[]",
        _gradients,
    ),
    fake_gradients(["source", "weight"]),
)


def _linear(
    source: Tensor,
    linear: Linear,
    plan: Plan,
    *,
    gathers: bool = False,
    bias_weights: Tensor | None = None,
) -> Tensor:
    weight, bias, num_rows = linear.weight, linear.bias, plan.sources.shape[0]
    offsets = plan.offsets.clamp(0, num_rows).cummax(0).values  # The plan may be hand-made.
    out: Tensor
    if is_foreign(weight):
        rows = (
            dispatch_op(source, plan.rows, plan.sources, None) if gathers else source.contiguous()
        )
        out = functional.grouped_mm(rows, weight.transpose(-2, -1), offs=offsets[1:])
    else:
        out = _multiply_op(source, weight, plan.rows if gathers else None, plan.sources, offsets)
    if bias is None:
        return out
    numbers = torch.arange(num_rows, dtype=torch.int32, device=out.device)
    # Compiled for a GPU, torch 2.11's bucketize would ignore where `offsets[1:]` starts.
    experts = (torch.bucketize(numbers, offsets, right=True) - 1).where(plan.sources >= 0, -1)
    biases: Tensor = gather_op(bias, experts, bias_weights, None)[0]
    return out + biases


def grouped_linear(rows: Tensor, linear: Linear, plan: Plan) -> Tensor:
    is_live = plan.sources[:, None] >= 0
    return _linear(rows.where(is_live, 0), linear, plan).where(is_live, 0)


def expert_mlp(layer: Layer, activation: Activation, plan: Plan) -> Tensor:
    """The routing weights join the activation, so that the experts' results need not be saved."""
    arrays, by_row = (plan.rows, plan.sources), None
    pre = _linear(layer.x, layer.up, plan, gathers=True)
    activated = activate(pre, layer.weights, plan, activation)
    if layer.down.bias is not None:
        by_row = dispatch_slots(layer.weights.reshape(-1, 1), *arrays).view(-1)
    rows = _linear(activated, layer.down, plan, bias_weights=by_row)
    out: Tensor = combine_op(rows, *arrays, None, layer.add)
    return out
