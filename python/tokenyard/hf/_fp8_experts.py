"""This reads transformers' `FP8Experts`, which keeps codes and scales in two parameters."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects.dialect import Scheme, Stored
from tokenyard.hf._grids import common_rows, on_grid


def with_its_scales(module: Any, name: str) -> Tensor:
    """A weight of any experts module. If it is codes, they become a QuantizedWeight in place."""
    weight: Tensor = getattr(module, name)
    if weight.element_size() > 1:
        return weight
    scales = getattr(module, f"{name}_scale_inv")
    if weight.dtype == torch.int8:
        stored = Stored(name, {"scales": f"{name}_scale_inv"}, {"scales": scales})
        return stored.weight(Scheme("mxfp4", (1, 32)), weight.view(torch.uint8))
    parts = 2 if name == "gate_up_proj" else 1
    rows = weight.shape[1] // parts
    block = module.block_size or (rows, weight.shape[2])
    if parts == 2 and scales.shape[1] == 1 and module.block_size is None:
        block = weight.shape[1:]
    elif parts == 2 and rows % block[0] != 0 and scales.shape[1] == 2 * -(-rows // block[0]):
        # Gates and ups were scaled apart, so a short block lies between them.
        shape, old = (len(weight), rows, weight.shape[2]), (block[0], block[1])
        block = common_rows(rows, old[0]), old[1]
        scales = torch.cat([on_grid(half, shape, old, block) for half in scales.chunk(2, 1)], 1)
    return QuantizedWeight("fp8", weight, scales, block=(block[0], block[1]))
