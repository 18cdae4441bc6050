"""GPTQ stores `[in, out]` integers, with a word's codes along the inputs and its zeros along the
outputs. They become int4, or int8 if they are symmetric."""

import re
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenyard._formats.formats import grid_of
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects import nibbles
from tokenyard.hf._dialects.dialect import (
    FLOATS,
    OP,
    WHOLE,
    Config,
    Dialect,
    Scheme,
    Stored,
    check_groups,
    checked_size,
    lacking,
    plain_groups,
    setting,
    word,
)


def scheme_of(method: str, bits: int, size: int, is_symmetric: bool) -> Scheme:
    if bits not in (4, 8):
        raise lacking(f"{method} with bits={bits!r}")
    if bits == 8 and not is_symmetric:
        raise lacking(f"{method} with bits=8 and sym=False")
    block = 1, WHOLE if size == -1 else checked_size("group_size", size)
    return Scheme("int4" if bits == 4 else "int8", block, not is_symmetric, True)


def with_transposed_scales(
    stored: Stored, scheme: Scheme, codes: Tensor, zeros: Tensor
) -> QuantizedWeight:
    """Completes a matrix's `[out, in]` codes and `[groups, out]` zeros."""
    scales = stored.shaped("scales", zeros.shape, *FLOATS).mT[None]
    if not scheme.has_zeros:
        middle = 8 if scheme.format == "int4" else 128
        stored.expect("zeros", zeros == middle, "holds zero points, but its scheme is symmetric")
    own = zeros.mT[None] if scheme.has_zeros else None
    return QuantizedWeight(scheme.format, codes[None], scales, own, block=scheme.block)


def transposed_zeros(weight: QuantizedWeight) -> Tensor:
    """Gives a matrix's `[groups, out]` zeros, unsigned."""
    if weight.zeros is not None:
        return weight.zeros[0].mT
    middle = 8 if weight.format == "int4" else 128
    return torch.full_like(weight.scales[0].mT, middle, dtype=torch.uint8)


class Gptq(Dialect):
    ENDINGS: ClassVar = {
        "codes": (".qweight",),
        "scales": (".scales",),
        "zeros": (".qzeros",),
        "groups": (".g_idx",),
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        layout = word(setting(config, "checkpoint_format", "format", default="gptq"))
        if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise lacking(
                f"gptq with checkpoint_format={'marlin' if layout == 'gptq' else layout!r}"
            )
        for name in "adapter", "rotation":
            if config.get(name):
                raise lacking(f"gptq with the setting {name}")
        self.is_v1 = layout == "gptq"
        self.default = self._scheme(config)
        self.rules = [
            (re.compile(pattern.removeprefix("+:")), self._scheme(config | changes))
            for pattern, changes in (config.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        ]

    @staticmethod
    def _scheme(own: Config) -> Scheme:
        size, is_symmetric = own.get("group_size", 128), own.get("sym", True)
        return scheme_of("gptq", own.get("bits", 4), size, is_symmetric)

    def scheme(self, module: str, stored: Stored) -> Scheme:
        if self.config.get("desc_act") and "groups" not in stored.keys:
            raise ValueError(f"{OP}: the checkpoint has desc_act, but no g_idx for {stored.stem}")
        return next((own for rule, own in self.rules if rule.match(module)), self.default)

    def _offset(self, scheme: Scheme) -> int:
        """Version 1 takes this from each word of zeros, which is 1 from each of them."""
        return self.is_v1 * (0x11111111 if scheme.format == "int4" else 0x01010101)

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        per_word = 8 if scheme.format == "int4" else 4
        words = stored.take("codes", torch.int32)
        if words.dim() != 2:
            raise stored.fault("codes", f"has shape {list(words.shape)}, which is no matrix")
        inputs, outputs = len(words) * per_word, words.shape[1]
        if "groups" in stored.keys:
            check_groups(stored, inputs, scheme.block[1])
        shape = grid_of((1, outputs, inputs), scheme.block)[2], -(-outputs // per_word)
        zero_words = stored.shaped("zeros", shape, torch.int32)
        if self.is_v1 and scheme.has_zeros:
            reason = "holds 15, which is 0 to some of GPTQ's loaders and 16 to others. Use gptq_v2"
            stored.expect("zeros", nibbles.split(zero_words)[:, :outputs] != 15, reason)
        zeros = nibbles.as_bytes(zero_words + self._offset(scheme))
        codes = nibbles.as_bytes(words.mT)
        if scheme.format == "int4":
            return with_transposed_scales(stored, scheme, codes, nibbles.split(zeros)[:, :outputs])
        signed = nibbles.flip_sign(codes).view(torch.int8)
        return with_transposed_scales(stored, scheme, signed, zeros[:, :outputs])

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        codes, zeros = weight.codes, transposed_zeros(weight)
        codes, zeros = (
            (codes, nibbles.join(zeros))
            if scheme.format == "int4"
            else (nibbles.flip_sign(codes), zeros)
        )
        tensors = {
            "codes": nibbles.as_words(codes).mT,
            "scales": weight.scales.mT,
            "zeros": nibbles.as_words(zeros)[None] - self._offset(scheme),
        }
        if "groups" in like:
            tensors["groups"] = plain_groups(weight.shape[2], scheme.block[1])
        return tensors

    def with_dense(self, modules: list[str], were_packed: bool) -> Config:
        """The first rule that matches a module wins."""
        if not were_packed:
            return dict(self.config)
        rules: Config = {f"-:{re.escape(name)}$": {} for name in modules}
        return self.config | {"dynamic": rules | (self.config.get("dynamic") or {})}
