"""The method `mxfp4` is gpt-oss's. Its codes have a dimension for each block's bytes."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects.dialect import Dialect, Scheme, Stored


class Mxfp4(Dialect):
    ENDINGS: ClassVar = {"codes": ("_blocks",), "scales": ("_scales",)}

    def scheme(self, module: str, stored: Stored) -> Scheme:
        return Scheme("mxfp4", (1, 32))

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        codes = stored.take("codes", torch.uint8, torch.int8).view(torch.uint8)
        if codes.dim() not in (3, 4):
            raise stored.fault("codes", f"has shape {list(codes.shape)}, which has no blocks")
        return stored.weight(
            scheme, codes.flatten(-2).view(-1, codes.shape[-3], codes.shape[-2] * codes.shape[-1])
        )

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Rows that are no whole blocks are stored as one."""
        blocks = (-1, 16) if weight.codes.shape[2] % 16 == 0 else (1, -1)
        return {"codes": weight.codes.unflatten(2, blocks), "scales": weight.scales}
