"""These are ColossalAI's MoE kernels and their autograd wrappers, by ColossalAI's names.

There are s tokens of width h, and e experts with c rows each, so ec in all. `mask` and `dest_idx`
are `[k, s]`: where `mask` is nonzero, that choice of that token sits in row `dest_idx`, and its
weight is `logits[token, dest_idx // c]`. Elsewhere `dest_idx` may hold anything.
"""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from tokenyard._ops.movement import combine_backward_op, combine_op, dispatch_op
from tokenyard._ops.scores import pick_scores, place_scores
from tokenyard._runtime import checks
from tokenyard._runtime.operator import bind
from tokenyard.compat._permutation import plan_from_destinations

__all__ = [
    "MoeCombine",
    "MoeDispatch",
    "combine_backward",
    "combine_forward",
    "cumsum_sub_one",
    "dispatch_backward",
    "dispatch_forward",
    "install",
    "moe_cumsum",
]


_cumsum_sub_one = bind("cumsum_sub_one", lambda mask: mask.new_empty(mask.shape))


def _expect(op: str, name: str, value: Tensor, **sizes: int) -> None:
    """Checks a tensor against the sizes that the caller stated."""
    checks.tensor(op, name, value)
    expected = [checks.integer(op, key, size) for key, size in sizes.items()]
    if list(value.shape) != expected:
        names = ", ".join(sizes)
        raise ValueError(f"{op}: {name} has shape {list(value.shape)}, but [{names}] is {expected}")


def _row_map(op: str, s: int, ec: int, mask: Tensor, dest_idx: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a plan's rows and sources."""
    checks.tensor(op, "mask", mask)
    _expect(op, "mask", mask, k=mask.shape[0] if mask.dim() else 1, s=s)
    _expect(op, "dest_idx", dest_idx, k=mask.shape[0], s=s)
    if mask.dtype not in (torch.int32, torch.int64):
        mask = (mask != 0).int()
    arrays: tuple[Tensor, Tensor] = plan_from_destinations(
        mask, dest_idx, checks.integer(op, "ec", ec)
    )
    return arrays


def _rows(op: str, name: str, value: Tensor, ec: int, h: int) -> Tensor:
    """Expert rows as `[ec, h]`. They may come as `[e, c, h]`."""
    checks.tensor(op, name, value)
    rows = value.flatten(0, 1) if value.dim() == 3 else value
    _expect(op, name, rows, ec=ec, h=h)
    return rows


def dispatch_forward(
    s: int, ec: int, h: int, tokens: Tensor, mask: Tensor, dest_idx: Tensor
) -> Tensor:
    """Copies tokens `[s, h]` to their rows `[ec, h]`. Unused rows are zero."""
    op = "dispatch_forward"
    _expect(op, "tokens", tokens, s=s, h=h)
    rows: Tensor = dispatch_op(tokens, *_row_map(op, s, ec, mask, dest_idx), None)
    return rows


def dispatch_backward(
    s: int, ec: int, h: int, expert_grad: Tensor, mask: Tensor, dest_idx: Tensor
) -> Tensor:
    """Sums each token's rows of `expert_grad` `[ec, h]` into `[s, h]`."""
    op = "dispatch_backward"
    rows = _rows(op, "expert_grad", expert_grad, ec, h)
    grad: Tensor = combine_op(rows, *_row_map(op, s, ec, mask, dest_idx), None, None)
    return grad


def combine_forward(
    s: int,
    e: int,
    c: int,
    h: int,
    expert_tokens: Tensor,
    logits: Tensor,
    mask: Tensor,
    dest_idx: Tensor,
) -> Tensor:
    """Sums each token's rows of `expert_tokens` `[ec, h]`, weighted by `logits` `[s, e]`."""
    op = "combine_forward"
    _expect(op, "logits", logits, s=s, e=e)
    rows = _rows(op, "expert_tokens", expert_tokens, e * checks.integer(op, "c", c), h)
    arrays = _row_map(op, s, e * c, mask, dest_idx)
    out: Tensor = combine_op(rows, *arrays, pick_scores(logits, *arrays, c), None)
    return out


def combine_backward(
    s: int,
    e: int,
    c: int,
    h: int,
    tokens_grad: Tensor,
    expert_tokens: Tensor,
    logits: Tensor,
    mask: Tensor,
    dest_idx: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `expert_tokens` `[ec, h]` and of `logits` `[s, e]`."""
    op = "combine_backward"
    _expect(op, "tokens_grad", tokens_grad, s=s, h=h)
    _expect(op, "logits", logits, s=s, e=e)
    rows = _rows(op, "expert_tokens", expert_tokens, e * checks.integer(op, "c", c), h)
    arrays = _row_map(op, s, e * c, mask, dest_idx)
    weights = pick_scores(logits, *arrays, c)
    grad_rows, grad_weights = combine_backward_op(tokens_grad, rows, *arrays, weights, True)
    return grad_rows, place_scores(grad_weights, *arrays, c, e, logits.dtype)


def cumsum_sub_one(mask: Tensor) -> Tensor:
    """Gives `mask.cumsum(0) - 1` as int32, for a bool or integer mask `[s, e]`.

    >>> cumsum_sub_one(torch.tensor([[1, 0], [1, 1]])).tolist()
    [[0, -1], [1, 0]]
    """
    checks.tensor("cumsum_sub_one", "mask", mask)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"cumsum_sub_one: mask has dtype {mask.dtype}, but must be bool or integer")
    ranks: Tensor = _cumsum_sub_one(mask.int())
    return ranks


def moe_cumsum(inputs: Tensor, use_kernel: bool = False) -> Tensor:
    """Gives `inputs.cumsum(0) - 1`, by `cumsum_sub_one` if `use_kernel`, and else by PyTorch."""
    return cumsum_sub_one(inputs) if use_kernel else torch.cumsum(inputs, 0) - 1


class MoeDispatch:
    """This is `dispatch_forward`, with a gradient."""

    @staticmethod
    def apply(tokens: Tensor, mask: Tensor, dest_idx: Tensor, ec: int) -> Tensor:
        """Tokens `[s, h]` give rows `[ec, h]`."""
        checks.dimensions("MoeDispatch", "tokens", tokens, "s", "h")
        s, h = tokens.shape
        return dispatch_forward(s, ec, h, tokens, mask, dest_idx)


class MoeCombine:
    """This is `combine_forward`, with gradients."""

    @staticmethod
    def apply(
        expert_tokens: Tensor, logits: Tensor, mask: Tensor, dest_idx: Tensor, ec: int
    ) -> Tensor:
        """Rows `[ec, h]` and logits `[s, e]` give tokens `[s, h]`."""
        op = "MoeCombine"
        checks.dimensions(op, "logits", logits, "s", "e")
        s, e = logits.shape
        checks.tensor(op, "expert_tokens", expert_tokens)
        if e == 0 or checks.integer(op, "ec", ec) % e != 0:
            raise ValueError(f"{op}: ec is {ec}, but must be a multiple of the {e} experts")
        h = expert_tokens.shape[-1] if expert_tokens.dim() else 0
        return combine_forward(s, e, ec // e, h, expert_tokens, logits, mask, dest_idx)


def install() -> None:
    """Makes the installed ColossalAI use these kernels and wrappers.

    Code that has already imported ColossalAI's wrappers by name keeps them. They then call these
    kernels, but still convert to float32 first.
    """
    operation: Any = importlib.import_module("colossalai.moe._operation")
    operation.MOE_KERNEL = sys.modules[__name__]
    operation.MoeDispatch = MoeDispatch
    operation.MoeCombine = MoeCombine
    operation.moe_cumsum = moe_cumsum
