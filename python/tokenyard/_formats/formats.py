"""These are the tensors that each packed format is made of. C++ knows what their bits mean."""

from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard._runtime import checks
from tokenyard._runtime.operator import bare_operator

FormatName = Literal["fp8", "mxfp4", "int4"]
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


def _parsed(number: int, line: str) -> tuple[str, Format]:
    name, codes, per_byte, zeros, floats, byte, fitted, outputs, inputs, fixed = line.split(",")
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
    )


FORMATS = dict(starmap(_parsed, enumerate(bare_operator("formats")().splitlines())))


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


def check_parts(
    name: str, codes: Tensor, scales: Tensor, zeros: Tensor | None, block: Block
) -> None:
    op, traits = "QuantizedWeight", FORMATS[name]
    checks.dimensions(op, "codes", codes, "E", "out", "in" if traits.per_byte == 1 else "in / 2")
    checks.tensor(op, "scales", scales)
    checks.optional_tensor(op, "zeros", zeros)
    if zeros is not None and not traits.has_zeros:
        raise ValueError(f"{op}: zeros were given, but {name} has none")
    parts = {
        "codes": (codes, (traits.codes,)),
        "scales": (scales, traits.scales),
        "zeros": (zeros, (torch.uint8,)),
    }
    grid = grid_of((*codes.shape[:2], codes.shape[2] * traits.per_byte), block)
    for part, (tensor, dtypes) in parts.items():
        if tensor is not None and tensor.dtype not in dtypes:
            allowed = " or ".join(str(dtype) for dtype in dtypes)
            raise ValueError(f"{op}: {part} has dtype {tensor.dtype}, but {name} needs {allowed}")
        if tensor is not None and part != "codes":
            checks.like(op, part, tensor, grid, f"blocks of {block} in codes", codes)
    has_values = type(zeros) is Tensor and not zeros.is_meta and zeros.numel() > 0
    if zeros is not None and has_values and (largest := int(zeros.max())) > 15:
        raise ValueError(f"{op}: zeros holds {largest}, but each must be 0 to 15")
