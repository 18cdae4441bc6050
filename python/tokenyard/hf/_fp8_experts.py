"""This reads transformers' `FP8Experts`, which keeps codes and scales in two parameters."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._schemes import as_e8m0, common_rows, spread_rows


def with_its_scales(module: Any, name: str) -> Tensor:
    """A weight of any experts module. If it is codes, they become a QuantizedWeight in place."""
    weight: Tensor = getattr(module, name)
    if weight.element_size() > 1:
        return weight
    scales = getattr(module, f"{name}_scale_inv")
    if weight.dtype == torch.int8:
        return QuantizedWeight("mxfp4", weight.view(torch.uint8), as_e8m0(scales))
    parts = 2 if name == "gate_up_proj" else 1
    rows = weight.shape[1] // parts
    block = module.block_size or (rows, weight.shape[2])
    if parts == 2 and scales.shape[1] == 1 and module.block_size is None:
        block = weight.shape[1:]
    elif parts == 2 and rows % block[0] != 0 and scales.shape[1] == 2 * -(-rows // block[0]):
        # Gates and ups were scaled apart, so a short block lies between them.
        scales = torch.cat([spread_rows(half, rows, block[0]) for half in scales.chunk(2, 1)], 1)
        block = common_rows(rows, block[0]), block[1]
    return QuantizedWeight("fp8", weight, scales, block=(block[0], block[1]))
