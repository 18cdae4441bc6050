"""AWQ stores `[in, out]` 4-bit integers. A word has eight outputs: the even ones, then the odd."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenyard._formats.formats import grid_of
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects import gptq, nibbles
from tokenyard.hf._dialects.dialect import Config, Dialect, Scheme, Stored, lacking, setting, word


def _fields(words: Tensor) -> Tensor:
    return nibbles.split(words).view(len(words), -1, 2, 4).mT.flatten(1)


def _words(fields: Tensor) -> Tensor:
    return nibbles.as_words(nibbles.join(fields.unflatten(1, (-1, 4, 2)).mT.flatten(1)))[None]


class Awq(Dialect):
    ENDINGS: ClassVar = {"codes": (".qweight",), "scales": (".scales",), "zeros": (".qzeros",)}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in "version", "format", "checkpoint_format":
            if word(config.get(name)) not in ("", "gemm"):
                raise lacking(f"awq with {name}={config[name]!r}")
        if word(config.get("backend")) == "llm-awq":
            raise lacking("awq with backend='llm-awq'")
        if (bits := setting(config, "bits", "w_bit", default=4)) != 4:
            raise lacking(f"awq with bits={bits!r}")
        size = setting(config, "group_size", "q_group_size", default=128)
        self.default = gptq.scheme_of("awq", bits, size, is_symmetric=False)

    def scheme(self, module: str, stored: Stored) -> Scheme:
        is_symmetric = not self.config.get("zero_point", True) and "zeros" not in stored.keys
        return self.default._replace(has_zeros=not is_symmetric)

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        words = stored.take("codes", torch.int32)
        if words.dim() != 2 or len(words) % 2 != 0:
            raise stored.fault("codes", f"has shape {list(words.shape)}, but must be [2n, out / 8]")
        shape = grid_of((1, 1, len(words)), scheme.block)[2], words.shape[1]
        if scheme.has_zeros or "zeros" in stored.keys:
            zeros = _fields(stored.shaped("zeros", shape, torch.int32))
        else:
            zeros = words.new_full((shape[0], 8 * shape[1]), 8, dtype=torch.uint8)
        # The inputs are paired first, which halves what is transposed.
        fields = _fields(words)
        codes = (fields[::2] | fields[1::2] << 4).mT
        return gptq.with_transposed_scales(stored, scheme, codes, zeros)

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        tensors = {"codes": _words(nibbles.split(weight.codes[0]).mT), "scales": weight.scales.mT}
        if scheme.has_zeros or "zeros" in like:
            tensors["zeros"] = _words(gptq.transposed_zeros(weight))
        return tensors
