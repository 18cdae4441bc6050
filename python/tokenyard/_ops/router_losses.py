"""`nn.MoE` gets both of its losses from the logits, in two launches and one more for a gradient."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._ops.lost_loss import guarded
from tokenyard._ops.route import SCORES, Score
from tokenyard._runtime.operator import Gradients, bind, bind_final


def _fake(
    logits: Tensor, is_real: Tensor | None, score: int, demand: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    factors = logits.new_empty(logits.shape[-1] + 1, dtype=dtype)
    return factors.new_empty(()), factors.new_empty(()), factors


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    """The demand is not saved, since users may change it in place, as `all_reduce` does."""
    logits, is_real, ctx.score, _ = inputs
    ctx.save_for_backward(logits, is_real, output[2])


def _backward(ctx: Any, of_balance: Tensor, of_z: Tensor, of_factors: Tensor) -> Gradients:
    logits, is_real, factors = ctx.saved_tensors
    return _losses_backward(logits, is_real, ctx.score, factors, of_balance, of_z), None, None, None


_losses = bind("router_losses", _fake, _save, _backward)
_losses_backward = bind_final(
    "router_losses_backward", lambda logits, *rest: logits.new_empty(logits.shape)
)


def router_losses(
    logits: Tensor, demand: Tensor, is_real: Tensor | None, score: Score
) -> tuple[Tensor, Tensor]:
    """Gives `balance_loss` of each token's scores over their sum, and `z_loss`.

    `logits` is `[..., E]`, `demand` is int32 `[E]`, and `is_real` is bool `[..., 1]`.
    """
    balance, z, _ = _losses(logits, is_real, SCORES.index(score), demand)
    return guarded(balance), guarded(z)
