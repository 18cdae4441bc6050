"""These move a packed weight's scales to another grid of blocks, without changing a value."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tokenyard._formats.formats import Block, grid_of
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects.dialect import WHOLE


def common_side(size: int, sides: Iterable[int]) -> int:
    """Gives a side of blocks that divides each of these, where those do not span all of `size`."""
    shorter = [side for side in sides if side < size]
    return math.gcd(*shorter) if shorter else WHOLE


def common_rows(rows: int, block_rows: int) -> int:
    """Gives a height of blocks that fits a matrix of `rows` and its own blocks, when another matrix
    follows it. The fast kernels need a power of two."""
    shared = rows if block_rows >= rows else math.gcd(rows, block_rows)
    return shared & -shared


def as_bits(tensor: Tensor) -> Tensor:
    """Indexing lacks some 8-bit floats, and as integers NaN equals itself."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def on_grid(
    per_block: Tensor, shape: tuple[int, ...], old: Block, new: Block, top: int = 0
) -> Tensor:
    """Gives each new block the scale or zero of its first value, for `shape` from row `top` on."""
    if top == 0 and old == new and grid_of(shape, new) == per_block.shape:
        return per_block
    rows = torch.arange(top, top + shape[1], new[0], device=per_block.device) // old[0]
    cols = torch.arange(0, shape[2], new[1], device=per_block.device) // old[1]
    return as_bits(per_block)[:, rows][:, :, cols].view(per_block.dtype)


def transposed(weight: QuantizedWeight) -> QuantizedWeight:
    """Packs 8-bit codes along their other dimension."""
    block = weight.block[1], weight.block[0]
    return QuantizedWeight(weight.format, weight.codes.mT, weight.scales.mT, block=block)


def rows_of(weight: QuantizedWeight, top: int, rows: int, block: Block) -> QuantizedWeight | None:
    """Gives some rows in other blocks, or None if one of those would need several scales."""
    shape = len(weight), rows, weight.shape[2]
    fine = (
        common_side(rows, [block[0], math.gcd(weight.block[0], top)]),
        common_side(shape[2], [block[1], weight.block[1]]),
    )
    parts = []
    for part in weight.scales, weight.zeros:
        moved = None if part is None else on_grid(part, shape, weight.block, block, top)
        if part is not None and moved is not None and (weight.block, top % block[0]) != (block, 0):
            after = on_grid(moved, shape, block, fine)
            if not torch.equal(
                as_bits(after), as_bits(on_grid(part, shape, weight.block, fine, top))
            ):
                return None
        parts.append(moved)
    scales, zeros = parts
    assert scales is not None
    own = slice(None), slice(top, top + rows)
    row_scales = None if weight.row_scales is None else weight.row_scales[own]
    return QuantizedWeight(
        weight.format, weight.codes[own], scales, zeros, block=block, row_scales=row_scales
    )
