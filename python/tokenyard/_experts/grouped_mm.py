"""Each expert's matrix products. This is the only file that knows how they run.

`offsets` is a plan's. Rows from `offsets[-1]` on are not read, and their results hold anything.
"""

import math
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._runtime.operator import bind

_ALIGNMENT = 8  # elements in the 16 bytes that grouped_mm wants of every stride and address
_MOST_GROUPS = 1023

_zero_empty_experts = bind("zero_empty_experts", lambda per_expert, offsets: None)


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def is_grouped(rows: Tensor) -> bool:
    """Whether one launch does all experts. Otherwise a loop does, which waits for the offsets."""
    return rows.dtype == torch.bfloat16 and _has_grouped_kernel(rows.device)


def _aligned(tensor: Tensor, matrix_dims: int) -> Tensor:
    """`tensor`, or a copy with its last one or two dimensions padded with zeros."""
    *_, rows, cols = tensor.shape
    *outer, down, across = tensor.stride()
    sizes = (rows, cols)[-matrix_dims:]
    if matrix_dims == 2 and across != 1:
        cols, down, across = rows, across, down
    if (
        across == 1
        and down >= cols
        and math.gcd(*sizes, *outer, down) % _ALIGNMENT == 0
        and tensor.data_ptr() % 16 == 0
    ):
        return tensor
    padded = tensor.new_zeros(*tensor.shape[:-matrix_dims], *(n + -n % _ALIGNMENT for n in sizes))
    corner = padded[..., : sizes[-1]]
    (corner[:, : sizes[0]] if matrix_dims == 2 else corner).copy_(tensor)
    return padded


def _segments(offsets: Tensor, num_rows: int) -> list[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    ends = offsets.tolist()
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > num_rows:
        raise ValueError(f"plan.offsets must rise from 0 to at most the {num_rows} rows")
    return [(e, slice(a, b)) for e, (a, b) in enumerate(pairwise(ends)) if a < b]


def _cut(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes `_aligned`'s padding. A needless view would cost as much as a small kernel."""
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


def _batches(offsets: Tensor) -> list[tuple[int, Tensor]]:
    """Where each call's experts start, and their ends.

    A call always begins at row 0, so a later one has a stand-in expert for all rows before its own.
    """
    starts = range(0, max(offsets.shape[0] - 2, 1), _MOST_GROUPS - 1)
    return [(start, offsets[start + 1 : start + 1 + _MOST_GROUPS]) for start in starts]


def multiply(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`[R, in]` by `[E, out, in]` gives `[R, out]`."""
    shape = rows.shape[0], weight.shape[1]
    if rows.numel() == 0 or weight.numel() == 0:
        return rows.new_zeros(shape)
    if not is_grouped(rows):
        out = rows.new_empty(shape)
        for expert, segment in _segments(offsets, shape[0]):
            torch.mm(rows[segment], weight[expert].T, out=out[segment])
        return out
    rows, weight = _aligned(rows, 1), _aligned(weight, 2).mT
    for start, ends in _batches(offsets):
        count = ends.shape[0]
        experts = weight if count == weight.shape[0] else weight[start : start + count]
        part = functional.grouped_mm(rows, experts, offs=ends)
        if start > 0:
            part = part.where(torch.arange(shape[0], device=rows.device)[:, None] >= ends[0], out)
        out = part
    return _cut(out, shape)


def weight_gradient(grad: Tensor, rows: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """The gradient of `multiply`'s weight, zero for an empty expert, and laid out as `like` is."""
    if is_transposed(like):
        return weight_gradient(rows, grad, offsets, like.mT).mT
    if grad.numel() == 0 or rows.numel() == 0:
        return rows.new_zeros(like.shape)
    if is_grouped(rows):
        left, right = _aligned(grad, 1).T, _aligned(rows, 1)
        out, *later = (functional.grouped_mm(left, right, offs=e) for _, e in _batches(offsets))
        if later:
            out = torch.cat([out, *(part[1:] for part in later)])
        out = _cut(out, like.shape).contiguous()
    else:
        out = rows.new_empty(like.shape)
        for expert, segment in _segments(offsets, len(rows)):
            torch.mm(grad[segment].T, rows[segment], out=out[expert])
    _zero_empty_experts(out.flatten(1), offsets)
    return out


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and weight.stride(2) > 1


def empty_gradient(like: Tensor) -> Tensor:
    """A tensor with the layout that `weight_gradient` gives."""
    return like.new_empty(like.mT.shape).mT if is_transposed(like) else like.new_empty(like.shape)


def safe_offsets(offsets: Tensor, rows: Tensor, num_rows: int) -> Tensor:
    """Offsets from a plan that may be hand-made, kept within the rows without waiting for them."""
    return offsets.clamp(0, num_rows).cummax(0).values if is_grouped(rows) else offsets
