"""Keeping the experts evenly loaded. These are plain PyTorch, and never wait for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard._ops.lost_loss import guarded
from tokenyard._runtime import checks


class _Tokens(NamedTuple):
    values: Tensor
    """These are wide floats `[T, E]`, with zeros for padding."""
    is_real: Tensor | None
    divisor: Tensor | int
    """It counts the real tokens, but is at least 1. Without a mask, it costs no launch."""


def _real_tokens(op: str, name: str, values: Tensor, mask: Tensor | None) -> _Tokens:
    checks.tensor(op, name, values)
    checks.optional_tensor(op, "mask", mask)
    if not values.is_floating_point() or values.dim() == 0 or values.shape[-1] == 0:
        raise ValueError(f"{op}: {name} is {checks.describe(values)}, but must be floats [..., E]")
    flat = values.reshape(-1, values.shape[-1]).to(torch.promote_types(values.dtype, torch.float32))
    if mask is None:
        return _Tokens(flat, None, max(flat.shape[0], 1))
    checks.like(op, "mask", mask, values.shape[:-1], name, values)
    is_real = (mask != 0).flatten()
    # Unlike a product, `where` stops NaN.
    return _Tokens(flat.where(is_real[:, None], 0), is_real, is_real.sum().clamp(min=1))


def balance_loss(scores: Tensor, demand: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Gives `E * sum(mean_over_tokens(scores) * demand / demand.sum())`, 1 when balanced.

    Args:
        scores: `[..., E]`, every expert's score, summing to 1 for each token.
        demand: `[E]`, such as `plan.demand`.
        mask: `[...]`, true for real tokens. With no real token or no demand, the loss is 0.

    >>> balance_loss(torch.full((6, 4), 0.25), torch.tensor([3, 3, 3, 3]))
    tensor(1.)
    """
    flat, _, count = _real_tokens("balance_loss", "scores", scores, mask)
    checks.like("balance_loss", "demand", demand, scores.shape[-1:], "scores", scores)
    asked = demand.to(flat.dtype)
    shares = asked / asked.sum().clamp(min=torch.finfo(flat.dtype).tiny)
    return guarded((flat * shares).sum() * flat.shape[1] / count)


def _logsumexp(logits: Tensor) -> Tensor:
    """Of each row. Torch's own does not compile where the number of rows depends on data."""
    if not torch.compiler.is_compiling():
        return logits.logsumexp(1)
    largest = logits.detach().amax(1).nan_to_num(0, 0, 0)
    return (logits - largest[:, None]).exp().sum(1).log() + largest


def z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """Gives `mean_over_tokens(logsumexp(logits) ** 2)`, which keeps the logits small.

    Args:
        logits: `[..., E]`.
        mask: `[...]`, true for real tokens. With no real token, the loss is 0.

    >>> z_loss(torch.full((5, 1), 3.0))
    tensor(9.)
    """
    flat, is_real, count = _real_tokens("z_loss", "logits", logits, mask)
    squares = _logsumexp(flat).square()
    return guarded((squares if is_real is None else squares * is_real).sum() / count)


@torch.no_grad()
def update_bias_(bias: Tensor, demand: Tensor, rate: float) -> Tensor:
    """Adds `rate * sign(mean(demand) - demand)` to `route`'s bias `[E]` in place, and returns it.

    The bias must be float32 or float64, because half precision would round its small steps away.

    >>> update_bias_(torch.zeros(3), torch.tensor([1, 2, 3]), 0.5)
    tensor([ 0.5000,  0.0000, -0.5000])
    """
    op = "update_bias_"
    checks.tensor(op, "bias", bias)
    if not bias.is_floating_point() or bias.dim() != 1:
        raise ValueError(f"{op}: bias is {checks.describe(bias)}, but must be floats [E]")
    if bias.element_size() < 4:
        raise ValueError(
            f"{op}: bias has dtype {bias.dtype}, which would round its steps away. Keep it in "
            "float32, which route takes beside logits of any dtype."
        )
    checks.like(op, "demand", demand, bias.shape, "bias", bias)
    asked = demand.double()  # This is exact for any count.
    return bias.add_(
        (asked.sum() - len(asked) * asked).sign().to(bias.dtype),
        alpha=checks.number(op, "rate", rate),
    )
