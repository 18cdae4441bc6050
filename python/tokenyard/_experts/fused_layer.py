"""The expert layer as one operator, whose backward pass needs nothing of size R x H saved."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._experts import activation as _activation
from tokenyard._experts import grouped_mm as _gemm
from tokenyard._experts.linear import PLAN_SCHEMA, experts_of, row_experts
from tokenyard._ops.movement import combine_backward_op, combine_op, dispatch_op
from tokenyard._ops.plan import Plan
from tokenyard._ops.plan import plan as make_plan
from tokenyard._ops.scatter import scatter_combine
from tokenyard._ops.scores import place_scores
from tokenyard._runtime.operator import Gradients, bind, bind_final, define


class Inputs(NamedTuple):
    """The operator's first arguments. Those before the plan can have gradients."""

    x: Tensor
    weights: Tensor
    w_up: Tensor
    w_down: Tensor
    b_up: Tensor | None
    b_down: Tensor | None
    plan_rows: Tensor
    sources: Tensor
    offsets: Tensor

    def up_bias(self) -> tuple[Any, Any]:
        return self.b_up, None if self.b_up is None else row_experts(self.sources, self.offsets)

    def by_expert(self) -> tuple[Tensor, Tensor]:
        """A plan's rows and sources that make the down biases the rows to combine."""
        return experts_of(self.plan_rows, self.plan_rows >= 0, self.offsets), self.offsets[1:]


_DIFFERENTIABLE = Inputs._fields.index("plan_rows")
_TENSORS = len(Inputs._fields)


def _split(args: tuple[Any, ...]) -> tuple[Inputs, tuple[Any, ...]]:
    """The tensors, and the activation's arguments. A flag between them tells a hand-made plan."""
    given = Inputs(*args[:_TENSORS])
    if args[_TENSORS]:
        given = given._replace(
            offsets=_gemm.safe_offsets(given.offsets, given.x, len(given.sources))
        )
    return given, args[_TENSORS + 1 :]


def _fake_activate(pre: Tensor, *rest: Any) -> Tensor:
    is_gated = _activation.LAYOUTS[rest[5]] != "ungated"
    return pre.new_empty(pre.shape[0], pre.shape[1] // (2 if is_gated else 1))


def _fake_activate_backward(
    grad: Tensor, weights: Tensor, pre: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    wide = torch.promote_types(pre.dtype, torch.float32)
    return (
        pre.new_empty(pre.shape),
        pre.new_empty(weights.shape, dtype=wide),
        pre.new_empty(grad.shape),
    )


_activate = bind("activate", _fake_activate)
_activate_backward = bind("activate_backward", _fake_activate_backward)


def _forward(add: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    given, activation = _split(args)
    plan = given.plan_rows, given.sources
    pre = _gemm.multiply(dispatch_op(given.x, *plan, None), given.w_up, given.offsets).contiguous()
    rows = _gemm.multiply(
        _activate(pre, *plan, *given.up_bias(), *activation), given.w_down, given.offsets
    )
    if given.b_down is not None:
        wide = given.b_down.to(torch.promote_types(rows.dtype, torch.float32))
        add = combine_op(wide, *given.by_expert(), given.weights, add)
    return combine_op(rows, *plan, given.weights, add), pre


def _fake_forward(add: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    given = Inputs(*args[:_TENSORS])
    out = given.x.new_empty((*given.plan_rows.shape[:-1], given.w_down.shape[1]))
    return out, out.new_empty(given.sources.shape[0], given.w_up.shape[1])


def _gradients(grad: Tensor, pre: Tensor, wanted: list[bool], *args: Any) -> list[Tensor]:
    given, activation = _split(args)
    plan, offsets = (given.plan_rows, given.sources), given.offsets
    wants = {name for name, wants in zip(Inputs._fields, wanted, strict=False) if wants}
    up_bias = given.up_bias()
    by_expert = None if given.b_down is None else given.by_expert()
    grads = {}

    if wants - {"b_down"}:
        grad_rows = dispatch_op(grad, *plan, None)
        if wants - {"b_down", "w_down"}:
            grad_activated = _gemm.multiply(grad_rows, given.w_down.mT, offsets)
        else:
            grad_activated = pre.new_zeros(len(pre), given.w_down.shape[2])
        grad_pre, grads["weights"], scaled = _activate_backward(
            grad_activated, given.weights, pre, *plan, *up_bias, *activation
        )
        del grad_activated
        if "w_down" in wants:
            grads["w_down"] = _gemm.weight_gradient(grad_rows, scaled, offsets, given.w_down)
        del grad_rows, scaled
    if "w_up" in wants:
        grads["w_up"] = _gemm.weight_gradient(
            grad_pre, dispatch_op(given.x, *plan, None), offsets, given.w_up
        )
    if "x" in wants:
        grads["x"] = combine_op(
            _gemm.multiply(grad_pre, given.w_up.mT, offsets), *plan, None, None
        ).view(given.x.shape)
    if "b_up" in wants:
        grads["b_up"] = scatter_combine(grad_pre, up_bias[1], None, len(given.w_up))
    if "weights" in wants:
        if by_expert is not None:
            grads["weights"] += combine_backward_op(
                grad, given.b_down, *by_expert, grads["weights"], False
            )[1]
        grads["weights"] = grads["weights"].to(given.weights.dtype)
    if by_expert is not None and "b_down" in wants:
        experts, sources = by_expert
        dense = place_scores(
            given.weights, experts.view(-1, experts.shape[-1]), sources, 1, len(sources), grad.dtype
        )
        grads["b_down"] = torch.mm(
            dense.T,
            grad.reshape(len(dense), grad.shape[-1]),
            out=grad.new_empty(given.w_down.shape[:2]),
        )
    return [grads[name] for name in Inputs._fields if name in wants]


def _fake_gradients(grad: Tensor, pre: Tensor, wanted: list[bool], *args: Any) -> list[Tensor]:
    return [
        _gemm.empty_gradient(t) if name.startswith("w_") else t.new_empty(t.shape)
        for name, t, wants in zip(Inputs._fields, args, wanted, strict=False)
        if wants
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    add, *args = inputs
    ctx.add = (add.shape, add.dtype) if add is not None and add.requires_grad else None
    ctx.wanted = [t is not None and t.requires_grad for t in args[:_DIFFERENTIABLE]]
    ctx.options = args[_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *args[:_TENSORS])


def _backward(ctx: Any, grad: Tensor | None, of_pre: None) -> Gradients:
    others = [None] * (_TENSORS - _DIFFERENTIABLE + len(ctx.options))
    if grad is None:
        return None, *[None] * _DIFFERENTIABLE, *others
    pre, *tensors = ctx.saved_tensors
    grads = iter(_layer_backward(grad, pre, ctx.wanted, *tensors, *ctx.options))
    grad_add = None if ctx.add is None else grad.reshape(ctx.add[0]).to(ctx.add[1])
    return grad_add, *(next(grads) if wants else None for wants in ctx.wanted), *others


_SCHEMA = (
    "Tensor x, Tensor weights, Tensor w_up, Tensor w_down, Tensor? b_up, Tensor? b_down, "
    f"{PLAN_SCHEMA}, bool is_given, {_activation.SCHEMA}"
)
_layer = bind(
    define("expert_mlp", f"(Tensor? add, {_SCHEMA}) -> (Tensor, Tensor)", _forward),
    _fake_forward,
    _save,
    _backward,
)
_layer_backward = bind_final(
    define(
        "expert_mlp_backward",
        f"(Tensor grad, Tensor pre, bool[] wanted, {_SCHEMA}) -> Tensor[]",
        _gradients,
    ),
    _fake_gradients,
)


def plan_of(routing: Tensor | Plan, w_up: Tensor) -> Plan:
    return routing if isinstance(routing, Plan) else make_plan(routing, w_up.shape[0])


def fused_layer(x: Tensor, routing: Tensor | Plan, weights: Tensor, *rest: Any) -> Any:
    """Takes the same arguments as the decoding operator, or a plan in place of the ids."""
    w_up, w_down, b_up, b_down, add, *activation = rest
    planned = plan_of(routing, w_up)
    given = Inputs(
        x, weights, w_up, w_down, b_up, b_down, planned.rows, planned.sources, planned.offsets
    )
    return _layer(add, *given, isinstance(routing, Plan), *activation)[0]
