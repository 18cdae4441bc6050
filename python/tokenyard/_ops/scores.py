"""These move values between dense scores `[T, E]` and the slots of a plan with a capacity."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._runtime.operator import Gradients, bind


def _fake_pick(scores: Tensor, plan_rows: Tensor, sources: Tensor, capacity: int) -> Tensor:
    return scores.new_empty(plan_rows.shape, dtype=torch.promote_types(scores.dtype, torch.float32))


def _save_pick(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    scores, plan_rows, sources, capacity = inputs
    ctx.options = capacity, scores.shape[1], scores.dtype
    ctx.save_for_backward(plan_rows, sources)


def _pick_backward(ctx: Any, grad: Tensor) -> Gradients:
    return place_scores(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _fake_place(
    weights: Tensor, plan_rows: Tensor, sources: Tensor, capacity: int, e: int, dtype: torch.dtype
) -> Tensor:
    return weights.new_empty((plan_rows.shape[0], e), dtype=dtype)


def _save_place(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.capacity = inputs[3]
    ctx.save_for_backward(*inputs[1:3])


def _place_backward(ctx: Any, grad: Tensor) -> Gradients:
    return pick_scores(grad, *ctx.saved_tensors, ctx.capacity), None, None, None, None, None


pick_scores = bind("pick_scores", _fake_pick, _save_pick, _pick_backward)
place_scores = bind("place_scores", _fake_place, _save_place, _place_backward)
