"""The method `fp8` has e4m3 weights, or in DeepSeek-V4 experts in FP4."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects.dialect import (
    WHOLE,
    Config,
    Dialect,
    Scheme,
    Stored,
    checked_sides,
    lacking,
    word,
)


class Fp8(Dialect):
    ENDINGS: ClassVar = {
        "codes": ("",),
        "scales": ("_scale_inv", "_scale", ".scale", ".qscale_weight"),
    }
    DENSE_LISTS = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if word(config.get("fmt")) not in ("", "e4m3"):
            raise lacking(f"fp8 with fmt={config['fmt']!r}")
        block = config.get("weight_block_size")
        self.block = None if block is None else checked_sides("weight_block_size", block)

    def scheme(self, module: str, stored: Stored) -> Scheme:
        codes = stored.matrices("codes", torch.float8_e4m3fn, torch.int8, torch.uint8)
        if codes.dtype != torch.float8_e4m3fn:
            return Scheme("mxfp4", (1, 32))
        scales = stored.tensors.get("scales")
        is_by_row = scales is not None and scales.numel() == codes.shape[0] * codes.shape[1]
        return Scheme("fp8", self.block or (1 if is_by_row else WHOLE, WHOLE))

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        if scheme.format == "fp8":
            return stored.weight(scheme, stored.matrices("codes", torch.float8_e4m3fn))
        codes = stored.matrices("codes", torch.int8, torch.uint8)
        return stored.weight(scheme, codes.view(torch.uint8))

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        codes = weight.codes if scheme.format == "fp8" else weight.codes.view(torch.int8)
        return {"codes": codes, "scales": weight.scales}
