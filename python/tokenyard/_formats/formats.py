"""These are the tensors that each packed format is made of. C++ knows what their bits mean."""

from collections.abc import Callable
from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard._runtime import checks
from tokenyard._runtime.operator import bare_operator

FormatName = Literal["fp8", "mxfp4", "int4", "nvfp4", "int8"]
Block = tuple[int, int]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Format(NamedTuple):
    """These are the facts of src/core/formats, which C++ reports."""

    number: int
    codes: torch.dtype
    per_byte: int
    has_zeros: bool
    scales: tuple[torch.dtype, ...]
    byte_scales: torch.dtype | None
    """A scale that is given as uint8 is read as this."""
    fitted_scales: torch.dtype
    """`quantize` gives scales of this dtype."""
    block: Block
    has_fixed_block: bool
    has_row_scales: bool


def _parsed(number: int, line: str) -> tuple[str, Format]:
    name, codes, per_byte, zeros, floats, byte, fitted, *rest = line.split(",")
    outputs, inputs, fixed, row_scales = rest
    if byte == "float8_e4m3fn":  # Checkpoints have e8m0 as plain bytes, but e4m3 in its own dtype.
        fitted = byte
    byte_scales = getattr(torch, byte) if byte else None
    return name, Format(
        number,
        codes=getattr(torch, codes),
        per_byte=int(per_byte),
        has_zeros=zeros == "1",
        scales=_FLOATS * int(floats) + ((torch.uint8, byte_scales) if byte_scales else ()),
        byte_scales=byte_scales,
        fitted_scales=getattr(torch, fitted),
        block=(int(outputs), int(inputs)),
        has_fixed_block=fixed == "1",
        has_row_scales=row_scales == "1",
    )


FORMATS = dict(starmap(_parsed, enumerate(bare_operator("formats")().splitlines())))


class Parts(NamedTuple):
    """These are the tensors of a packed weight. Each has the experts first."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Parts":
        codes, scales, zeros, row_scales = self
        return Parts(
            change(codes),
            change(scales),
            None if zeros is None else change(zeros),
            None if row_scales is None else change(row_scales),
        )


def format_of(packing: list[int]) -> Format:
    """`packing` is as the operators take it."""
    return list(FORMATS.values())[packing[0]]


def format_named(op: str, name: str) -> Format:
    checks.one_of(op, "format", name, tuple(FORMATS))
    return FORMATS[name]


def checked_block(op: str, name: str, block: Any) -> Block:
    if block is None:
        return FORMATS[name].block
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise checks.wrong_type(op, "block", block, "a pair of sizes: (outputs, inputs)")
    outputs, inputs = (checks.integer(op, "a size of block", size, 1) for size in block)
    if FORMATS[name].has_fixed_block and (outputs, inputs) != (usual := FORMATS[name].block):
        raise ValueError(f"{op}: block is {tuple(block)}, but {name}'s is always {usual}")
    if inputs % FORMATS[name].per_byte != 0:
        raise ValueError(f"{op}: block is {tuple(block)}, which would split a byte of {name}")
    return outputs, inputs


def grid_of(shape: tuple[int, ...], block: Block) -> tuple[int, int, int]:
    """Gives the shape of the scales of `[E, out, in]`."""
    return shape[0], -(-shape[1] // block[0]), -(-shape[2] // block[1])


def check_layout(name: str, parts: Parts, block: Block) -> None:
    """Checks all that the dtypes and shapes tell."""
    op, traits, codes = "QuantizedWeight", FORMATS[name], parts.codes
    checks.dimensions(op, "codes", codes, "E", "out", "in" if traits.per_byte == 1 else "in / 2")
    checks.tensor(op, "scales", parts.scales)
    grid = grid_of((*codes.shape[:2], codes.shape[2] * traits.per_byte), block)
    rules = {
        "codes": ((traits.codes,), codes.shape, "codes"),
        "scales": (traits.scales, grid, f"blocks of {block} in codes"),
        "zeros": ((torch.uint8,) * traits.has_zeros, grid, f"blocks of {block} in codes"),
        "row_scales": ((torch.float32,) * traits.has_row_scales, codes.shape[:2], "codes"),
    }
    for (part, (dtypes, shape, source)), tensor in zip(rules.items(), parts, strict=True):
        checks.optional_tensor(op, part, tensor)
        if tensor is None:
            continue
        if not dtypes:
            raise ValueError(f"{op}: {part} were given, but {name} has none")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(str(dtype) for dtype in dtypes)
            raise ValueError(f"{op}: {part} has dtype {tensor.dtype}, but {name} needs {allowed}")
        checks.like(op, part, tensor, shape, source, codes)


def check_zeros(zeros: Tensor | None) -> None:
    has_values = type(zeros) is Tensor and not zeros.is_meta and zeros.numel() > 0
    if zeros is not None and has_values and (largest := int(zeros.max())) > 15:
        raise ValueError(f"QuantizedWeight: zeros holds {largest}, but each must be 0 to 15")
