"""`route` chooses each token's experts."""

from typing import Any, Literal

import torch
from torch import Tensor

from tokenyard._runtime import checks
from tokenyard._runtime.operator import Gradients, bind, bind_final

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]
SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
MAX_CHOICES, MAX_EXPERTS = 64, 4096


def _fake(logits: Tensor, k: int, *options: Any) -> tuple[Tensor, Tensor]:
    *_, weight_dtype, id_dtype = options
    weights = logits.new_empty((*logits.shape[:-1], k), dtype=weight_dtype)
    return weights, torch.empty_like(weights, dtype=id_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.weighing = inputs[2:5]
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, grad: Tensor, of_ids: Tensor) -> Gradients:
    return _route_backward(grad.float(), *ctx.saved_tensors, *ctx.weighing), *[None] * 11


route_operator = bind("route", _fake, _save, _backward)
_route_backward = bind_final(
    "route_backward", lambda grad, logits, *rest: logits.new_empty(logits.shape)
)


def route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    scale: float = 1.0,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses and weighs each token's k experts, in one launch.

    Experts rank by score plus bias, or by logit if there is neither bias nor groups. Ties go to the
    lower id and NaN ranks last, so the ids are always valid and distinct.

    Args:
        logits: `[..., E]` floats, with E up to 4,096. They alone get a gradient.
        k: choices per token, up to 64.
        score: how logits become scores, in float32.
        renormalize: divide a token's weights by their sum plus 1e-20.
        bias: `[E]` floats, added to the scores to choose experts but not to weigh them.
        groups: the experts form this many equal runs.
        top_groups: only experts in this many of the best groups can be chosen.
        group_top: a group ranks by the sum of this many of its best keys.
        scale: multiplies the weights, last of all.
        expert_ids: `[..., k]` ids to weigh in place of choosing. One out of range gets weight 0.

    Returns:
        float32 weights and int32 expert ids, both `[..., k]`, best first.

    >>> route(torch.tensor([[0.0, 2.0, 2.0, 1.0]]), 2, renormalize=True)
    (tensor([[0.5000, 0.5000]]), tensor([[1, 2]], dtype=torch.int32))
    """
    op = "route"
    checks.tensor(op, "logits", logits)
    checks.optional_tensor(op, "bias", bias)
    checks.optional_tensor(op, "expert_ids", expert_ids)
    weights, ids = route_operator(
        logits,
        checks.integer(op, "k", k, 1, MAX_CHOICES),
        checks.one_of(op, "score", score, SCORES),
        bool(renormalize),
        checks.number(op, "scale", scale),
        bias.detach() if bias is not None and bias.requires_grad else bias,
        checks.integer(op, "groups", groups, 1),
        checks.integer(op, "top_groups", top_groups, 1),
        checks.integer(op, "group_top", group_top, 1),
        expert_ids,
        torch.float32,
        torch.int32,
    )
    return weights, ids
