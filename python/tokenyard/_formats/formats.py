"""The tensors that each packed format is made of. C++ knows what their bits mean."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard._runtime import checks

FormatName = Literal["fp8", "mxfp4", "int4"]
Block = tuple[int, int]
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Format(NamedTuple):
    codes: torch.dtype
    per_byte: int
    scales: tuple[torch.dtype, ...]
    fitted_scales: torch.dtype
    """What `quantize` gives."""
    block: Block
    has_zeros: bool = False


# In the order of C++'s WeightFormat.
FORMATS = {
    "fp8": Format(torch.float8_e4m3fn, 1, _FLOATS + E8M0, torch.float32, (128, 128)),
    "mxfp4": Format(torch.uint8, 2, E8M0, torch.uint8, (1, 32)),
    "int4": Format(torch.uint8, 2, _FLOATS, torch.bfloat16, (1, 32), has_zeros=True),
}


def format_named(op: str, name: str) -> Format:
    checks.one_of(op, "format", name, tuple(FORMATS))
    return FORMATS[name]


def checked_block(op: str, name: str, block: Any) -> Block:
    if block is None:
        return FORMATS[name].block
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise checks.wrong_type(op, "block", block, "a pair of sizes: (outputs, inputs)")
    outputs, inputs = (checks.integer(op, "a size of block", size, 1) for size in block)
    if name == "mxfp4" and (outputs, inputs) != FORMATS[name].block:
        raise ValueError(f"{op}: block is {tuple(block)}, but mxfp4's is always (1, 32)")
    if inputs % FORMATS[name].per_byte != 0:
        raise ValueError(f"{op}: block is {tuple(block)}, which would split a byte of {name}")
    return outputs, inputs


def grid_of(shape: tuple[int, ...], block: Block) -> tuple[int, int, int]:
    """The shape of the scales of `[E, out, in]`."""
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
