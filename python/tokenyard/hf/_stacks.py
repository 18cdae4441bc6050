"""A stack is one weight of an experts module. This puts it together from a checkpoint's pieces,
and takes it apart again."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._formats.formats import FORMATS, Block, Parts, grid_of
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf import _grids
from tokenyard.hf._dialects.dialect import OP, Dialect, Scheme, Stored


class Piece(NamedTuple):
    """This is one weight as a checkpoint stores it: a matrix, or all experts' together."""

    stem: str
    keys: Mapping[str, str]
    """By role. It is empty if `quantize=` packed the weight, which then gets its keys on saving."""
    like: Mapping[str, Tensor]
    """These are its tensors on the meta device, but for the few values that saving needs."""
    scheme: Scheme | None
    """None if it is dense."""
    outline: Tensor | None = None
    """This is the weight on the meta device, as a stack."""

    def read(self, dialect: Dialect | None, tensor: Callable[[str], Tensor]) -> Tensor:
        """A matrix comes as a stack of one."""
        if self.scheme is None or dialect is None:
            dense = tensor(self.stem)
            return dense if dense.dim() == 3 else dense[None]
        tensors = {role: tensor(key) for role, key in self.keys.items()}
        return dialect.read(self.scheme, Stored(self.stem, self.keys, tensors))


class Stack(NamedTuple):
    shape: tuple[int, int, int]
    """`[E, out, in]`, even if the module holds it transposed."""
    is_transposed: bool
    pieces: list[list[Piece]]
    """For each expert, its gate and up, or its one matrix. Or else one entry for all experts."""
    is_by_expert: bool = False
    is_stored_transposed: bool = False

    def all_pieces(self) -> list[Piece]:
        return [piece for own in self.pieces for piece in own]


def check_pieces(name: str, stack: Stack) -> None:
    """They must have the stack's shape and one format."""
    experts, outputs, inputs = stack.shape
    first = stack.pieces[0][0]
    shape = [1 if stack.is_by_expert else experts, outputs // len(stack.pieces[0]), inputs]
    shape[1:] = shape[:0:-1] if stack.is_stored_transposed else shape[1:]
    for piece in stack.all_pieces():
        kinds = [p.scheme.format if p.scheme else "not packed" for p in (piece, first)]
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"{OP}: {piece.stem} is {kinds[0]}, but other experts of its layer are not. "
                f"{first.stem} is {kinds[1]}"
            )
        assert piece.outline is not None
        if list(piece.outline.shape) != shape:
            raise ValueError(
                f"{OP}: {piece.stem} holds {list(piece.outline.shape)} values, but {name} "
                f"needs {shape}"
            )
    if stack.is_stored_transposed and first.scheme and FORMATS[first.scheme.format].per_byte > 1:
        raise ValueError(f"{OP}: {first.stem} is packed along its outputs, which tokenyard lacks")


def _empty(stack: Stack, experts: int) -> QuantizedWeight:
    """Its blocks and its scales' dtype suit every piece."""
    _, outputs, inputs = stack.shape
    rows = outputs // len(stack.pieces[0])
    kinds: list[Any] = list({id(p.outline): p.outline for p in stack.all_pieces()}.values())
    side = _grids.common_side(rows, [w.block[0] for w in kinds])
    block: Block = (
        side if rows == outputs else _grids.common_rows(rows, side),
        _grids.common_side(inputs, [w.block[1] for w in kinds]),
    )
    first = kinds[0]
    if len({w.block for w in kinds}) == 1:
        block = (
            first.block[0] if rows == outputs or first.block[0] == 1 else block[0],
            first.block[1],
        )
    grid, dtypes = grid_of((experts, outputs, inputs), block), {w.scales.dtype for w in kinds}
    wide = torch.float64 if torch.float64 in dtypes else torch.float32

    def new(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    return QuantizedWeight(
        first.format,
        new((experts, outputs, first.codes.shape[2]), first.codes.dtype),
        new(grid, first.scales.dtype if len(dtypes) == 1 else wide),
        new(grid, torch.uint8).fill_(8) if any(w.zeros is not None for w in kinds) else None,
        block=block,
        row_scales=None if first.row_scales is None else new((experts, outputs), torch.float32),
    )


def _in_dtype(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales that are plain bytes are e8m0."""
    if scales.dtype == dtype:
        return scales
    source = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return source.to(torch.float8_e8m0fnu).view(dtype) if dtype == torch.uint8 else source.to(dtype)


def _place(whole: QuantizedWeight, expert: int, top: int, part: QuantizedWeight) -> None:
    rows, first = slice(top, top + part.shape[1]), top // whole.block[0]
    own = Parts(part.codes, _in_dtype(part.scales, whole.scales.dtype), part.zeros, part.row_scales)
    for role, target, source in zip(Parts._fields, whole._parts(), own, strict=True):
        if target is None or source is None:
            continue
        if role in ("scales", "zeros"):
            source = _grids.on_grid(source, part.shape, part.block, whole.block)
            target[expert, first : first + source.shape[1]] = source[0]
        else:
            target[expert, rows] = source[0]


def read_stack(stack: Stack, read: Callable[[Piece], Any], experts: slice) -> Tensor:
    """Gives some of its experts, as their module holds them. It reads one matrix at a time."""
    first = stack.pieces[0][0]
    if not stack.is_by_expert:
        whole = read(first)
        if len(range(len(whole))[experts]) < len(whole):
            whole = whole[experts].clone()
        whole = _grids.transposed(whole) if stack.is_stored_transposed else whole
    elif first.scheme is None:
        chosen, like = stack.pieces[experts], first.like["codes"]
        whole = torch.empty(len(chosen), *stack.shape[1:], dtype=like.dtype, device="cpu")
        for matrix, pieces in zip(whole, chosen, strict=True):
            for rows, piece in zip(matrix.chunk(len(pieces)), pieces, strict=True):
                rows.copy_(read(piece)[0])
        return whole.mT.contiguous() if stack.is_transposed else whole
    else:
        whole = _empty(stack, len(stack.pieces[experts]))
        for expert, pieces in enumerate(stack.pieces[experts]):
            for i, piece in enumerate(pieces):
                _place(whole, expert, i * stack.shape[1] // len(pieces), read(piece))
    result: Tensor = whole.mT if stack.is_transposed else whole
    return result


def _fitted(weight: QuantizedWeight, top: int, rows: int, scheme: Scheme) -> QuantizedWeight | None:
    """Gives some rows as the scheme has them, or None if that would change a value."""
    own = (
        _grids.rows_of(weight, top, rows, scheme.block) if weight.format == scheme.format else None
    )
    if own is None:
        return None
    if scheme.has_zeros and own.zeros is None:
        own.zeros = torch.full_like(own.scales, 8, dtype=torch.uint8)
    elif not scheme.has_zeros and own.zeros is not None:
        if (own.zeros != 8).any():
            return None
        own.zeros = None
    if FORMATS[scheme.format].has_row_scales and own.row_scales is None:
        own.row_scales = own.codes.new_ones(own.shape[:2], dtype=torch.float32)
    is_even = own.row_scales is None or (own.row_scales == own.row_scales[:, :1]).all()
    return own if is_even else None


def _restored(tensor: Tensor, like: Tensor, role: str) -> Tensor:
    """Gives a tensor its published shape, and its dtype too if its values allow."""
    tensor = tensor.reshape(like.shape)
    if role == "codes":
        return tensor.view(like.dtype)
    converted = _in_dtype(tensor, like.dtype)
    is_exact = torch.equal(
        _grids.as_bits(_in_dtype(converted, tensor.dtype)), _grids.as_bits(tensor)
    )
    return converted if is_exact else tensor


def _new_key(stem: str, ending: str) -> str:
    return (stem.removesuffix(".weight") if ending.startswith(".") else stem) + ending


def write_stack(name: str, stack: Stack, dialect: Dialect, weight: Any) -> dict[str, Tensor]:
    """Undoes `read_stack`, under the keys that the pieces came from."""
    weight = (weight.mT if stack.is_transposed else weight).cpu()
    weight = _grids.transposed(weight) if stack.is_stored_transposed else weight
    stored = {}
    for expert, pieces in enumerate(stack.pieces):
        own = weight[expert : expert + 1] if stack.is_by_expert else weight
        rows = weight.shape[1] // len(pieces)
        for i, piece in enumerate(pieces):
            assert piece.scheme is not None
            if (part := _fitted(own, i * rows, rows, piece.scheme)) is None:
                raise ValueError(
                    f"save_pretrained: {name} is now {weight!r}, which does not fit the scheme "
                    f"that it was loaded in: {piece.scheme.format} in blocks of "
                    f"{piece.scheme.block}"
                )
            for role, tensor in dialect.write(piece.scheme, part, piece.like).items():
                if role in piece.keys:
                    stored[piece.keys[role]] = _restored(tensor, piece.like[role], role)
                elif not piece.keys:
                    key = _new_key(piece.stem, dialect.new_ending(piece.scheme, role))
                    stored[key] = tensor[0] if stack.is_by_expert else tensor
    return {key: tensor.contiguous() for key, tensor in stored.items()}


def to_be_packed(name: str, stack: Stack, scheme: Scheme) -> Stack:
    """Gives the pieces in which a stack is saved once `quantize=` has packed it.

    They keep their stems, unless a block will span the gates and the ups.
    """
    pieces = stack.pieces
    if not pieces or (len(pieces[0]) > 1 and stack.shape[1] // 2 % scheme.block[0] != 0):
        return Stack(stack.shape, stack.is_transposed, [[Piece(name, {}, {}, scheme)]])
    new = [[Piece(piece.stem, {}, {}, scheme) for piece in own] for own in pieces]
    return Stack(stack.shape, stack.is_transposed, new, stack.is_by_expert)
