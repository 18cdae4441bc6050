"""A LoRA is a low-rank adapter of every expert's weight."""

from typing import NamedTuple

from torch import Tensor

from tokenyard._runtime import checks


class LoRA(NamedTuple):
    """With this adapter, each expert's weight acts as `W + scale * b @ a`, which is never formed.

    The factors have any rank, strides and float dtype, such as float32 beside 16-bit tokens.

    >>> x, ids, weights = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    >>> w_up, w_down = torch.randn(4, 24, 16), torch.randn(4, 16, 12)
    >>> lora = LoRA(torch.randn(4, 2, 16), torch.zeros(4, 24, 2), scale=0.5)
    >>> tokenyard.expert_mlp(x, ids, weights, w_up, w_down, lora_up=lora).shape
    torch.Size([5, 16])
    """

    a: Tensor
    """`[E, r, in]`"""
    b: Tensor
    """`[E, out, r]`"""
    scale: float = 1.0


def factors_of(op: str, name: str, lora: LoRA | None) -> tuple[Tensor | None, Tensor | None, float]:
    """Checks Python's types."""
    if lora is None:
        return None, None, 1.0
    if not isinstance(lora, LoRA):
        raise checks.wrong_type(op, name, lora, "a LoRA or None")
    checks.tensor(op, f"{name}.a", lora.a)
    checks.tensor(op, f"{name}.b", lora.b)
    return lora.a, lora.b, checks.number(op, f"{name}.scale", lora.scale)
