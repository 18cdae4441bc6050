"""The method `compressed-tensors` is llm-compressor's. Each group of modules has its own scheme."""

import re
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tokenyard._formats.formats import FORMATS, Block, grid_of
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
    checked_sides,
    checked_size,
    lacking,
    plain_groups,
    setting,
    word,
)

_NAME = "compressed-tensors"
# Each field of these words is a zero point of 0.
_IDLE_WORDS = {"int4": 0x88888888 - 2**32, "int8": 0x80808080 - 2**32}


def _block_of(weights: Config) -> Block:
    size = weights.get("group_size")
    strategy = word(weights.get("strategy")) or {None: "tensor", -1: "channel"}.get(size, "group")
    if strategy in ("group", "tensor_group"):
        return 1, checked_size("group_size", size)
    if strategy == "block":
        block = weights.get("block_structure")
        sides = [int(side) for side in block.split("x")] if isinstance(block, str) else block
        return checked_sides("block_structure", sides)
    if strategy not in ("channel", "tensor"):
        raise lacking(f"{_NAME} with the strategy {strategy!r}")
    return 1 if strategy == "channel" else WHOLE, WHOLE


def _scheme_of(weights: Config, layout: str) -> Scheme:
    """A layout of "" is that in which compressed-tensors would store such weights."""
    kind = f"{word(weights.get('type')) or 'int'}{weights.get('num_bits', 8)}"
    block, is_symmetric = _block_of(weights), weights.get("symmetric")
    if kind == "int4" and layout in ("", "pack-quantized"):
        return Scheme("int4", block, None if is_symmetric is None else not is_symmetric, True)
    if is_symmetric is not None and not is_symmetric:
        raise lacking(f"{_NAME} with {kind} weights and symmetric=False")
    if kind == "int8" and layout in ("", "int-quantized", "naive-quantized", "pack-quantized"):
        return Scheme("int8", block, in_words=layout == "pack-quantized")
    if kind == "float8" and layout in ("", "float-quantized", "naive-quantized", "mxfp8-quantized"):
        return Scheme("fp8", block)
    if kind == "float4" and block == (1, 32) and layout in ("", "mxfp4-pack-quantized"):
        return Scheme("mxfp4", block)
    if kind == "float4" and block == (1, 16) and layout in ("", "nvfp4-pack-quantized"):
        return Scheme("nvfp4", block)
    raise lacking(
        f"{_NAME} in the format {layout!r}, with type and num_bits of {kind} and a group_size of "
        f"{weights.get('group_size')}"
    )


class _Group(NamedTuple):
    targets: list[str]
    scheme: Scheme


def _is_in_words(stored: Stored) -> bool:
    return stored.keys.get("codes", "").endswith("_packed")


class CompressedTensors(Dialect):
    ENDINGS: ClassVar = {
        "codes": ("_packed", ""),
        "scales": ("_scale",),
        "zeros": ("_zero_point",),
        "global scale": ("_global_scale",),
        "shape": ("_shape",),
        "groups": ("_g_idx",),
    }
    DENSE_LISTS = ("ignore",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.get("transform_config"):
            raise lacking(f"{_NAME} with a transform_config")
        if word(setting(config.get("sparsity_config") or {}, "format", default="dense")) != "dense":
            raise lacking(f"{_NAME} with a sparsity_config that compresses")
        self.groups = []
        for name, group in (config.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise lacking(f"{_NAME} with the preset {name!r} among its config_groups")
            layout = word(group.get("format") or config.get("format"))
            if group.get("weights"):
                scheme = _scheme_of(group["weights"], layout.removeprefix("mixed-precision"))
                self.groups.append(_Group(list(group.get("targets") or ()), scheme))
        if not self.groups:
            raise lacking(f"{_NAME} without config_groups for weights")

    def scheme(self, module: str, stored: Stored) -> Scheme:
        """A module's name goes before a pattern, and that before a class, which has no dot."""
        for matches in (
            lambda target: target == module,
            lambda target: target.startswith("re:") and re.match(target[3:], module),
            lambda target: target.isidentifier() and target[0].isupper(),
            lambda target: True,
        ):
            schemes = {g.scheme for g in self.groups if any(map(matches, g.targets or [""]))}
            if len(schemes) > 1:
                raise ValueError(f"{OP}: the config_groups give {stored.stem} several schemes")
            if schemes:
                break
        (scheme,) = schemes
        if scheme.format == "int8":  # Under mixed precision, a group need not name its format.
            return scheme._replace(in_words=_is_in_words(stored))
        return (
            scheme._replace(has_zeros="zeros" in stored.keys)
            if scheme.has_zeros is None
            else scheme
        )

    def new_ending(self, scheme: Scheme, role: str) -> str:
        is_plain = scheme.format in ("fp8", "int8") and not scheme.in_words
        return "" if role == "codes" and is_plain else super().new_ending(scheme, role)

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        format = FORMATS[scheme.format]
        per_byte, dtype = format.per_byte, torch.int32 if scheme.in_words else format.codes
        codes = stored.matrices("codes", dtype)
        room = codes.shape[2] * dtype.itemsize * per_byte
        inputs = self._inputs(stored, codes, room, dtype.itemsize * per_byte)
        if inputs % per_byte != 0:
            raise lacking(f"4-bit rows of odd length ({stored.keys['codes']})")
        if scheme.in_words:
            codes = nibbles.as_bytes(codes)[..., : inputs // per_byte]
            codes = codes if per_byte == 2 else nibbles.flip_sign(codes).view(torch.int8)
        if "groups" in stored.keys:
            check_groups(stored, inputs, scheme.block[1])
        zeros = self._zeros(scheme, stored, grid_of((*codes.shape[:2], inputs), scheme.block))
        row_scales = None
        if scheme.format == "nvfp4":
            row_scales = 1 / stored.shaped("global scale", (len(codes), 1), *FLOATS).float()
            row_scales = row_scales.to(codes.device).expand(codes.shape[:2])
        return stored.weight(scheme, codes, zeros, row_scales)

    @staticmethod
    def _inputs(stored: Stored, codes: Tensor, room: int, per_word: int) -> int:
        if "shape" not in stored.keys:
            return room
        shape = stored.take("shape", torch.int64, torch.int32).flatten().tolist()
        if len(shape) < 2 or shape[-2] != codes.shape[1] or not room - per_word < shape[-1] <= room:
            raise stored.fault("shape", f"is {shape}, which does not fit {stored.keys['codes']}")
        return int(shape[-1])

    @staticmethod
    def _zeros(scheme: Scheme, stored: Stored, grid: tuple[int, int, int]) -> Tensor | None:
        """Zeros are signed, or eight outputs share a word. A symmetric scheme's are idle."""
        if not scheme.has_zeros and "zeros" not in stored.keys:
            return None
        given = stored.take("zeros", torch.int32, torch.int8, torch.uint8, torch.float8_e4m3fn)
        if not scheme.has_zeros:
            is_idle = given.view(torch.uint8) == 0 if given.element_size() == 1 else given == 0
            if given.dtype == torch.int32:
                is_idle |= given == _IDLE_WORDS.get(scheme.format, 0)
            stored.expect("zeros", is_idle, "holds zero points, but its scheme is symmetric")
            return None
        if given.dtype != torch.int32:
            signed = stored.shaped("zeros", grid, torch.int8)
            stored.expect("zeros", (signed >= -8) & (signed < 8), "holds a zero beyond 4 bits")
            return (signed + 8).view(torch.uint8)
        words = stored.shaped("zeros", (grid[0], -(-grid[1] // 8), grid[2]), torch.int32)
        return nibbles.split(words.mT)[..., : grid[1]].mT

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        codes, zeros = weight.codes, weight.zeros
        if scheme.in_words:
            codes = nibbles.as_words(codes if scheme.format == "int4" else nibbles.flip_sign(codes))
        tensors = {"codes": codes, "scales": weight.scales}
        if scheme.in_words or "shape" in like:
            sizes = like["shape"].numel() if "shape" in like else 2 + (len(weight) > 1)
            tensors["shape"] = torch.tensor([weight.shape[-sizes:]], device=codes.device)
        if zeros is not None and "zeros" in like and like["zeros"].dtype == torch.int8:
            tensors["zeros"] = zeros.view(torch.int8) - 8
        elif zeros is not None:
            tensors["zeros"] = nibbles.as_words(nibbles.join(zeros.mT)).mT
        elif "zeros" in like:
            idle = _IDLE_WORDS.get(scheme.format, 0) if like["zeros"].dtype == torch.int32 else 0
            tensors["zeros"] = torch.full_like(like["zeros"], idle, device=codes.device)
        if weight.row_scales is not None:
            # Two divisors can have the same inverse, so the published one is kept while it fits.
            scales = weight.row_scales[:, :1]
            old = like.get("global scale", 1 / scales).float().reshape(scales.shape)
            tensors["global scale"] = old.where(1 / old == scales, 1 / scales)
        if "groups" in like:
            tensors["groups"] = plain_groups(weight.shape[2], scheme.block[1])
        return tensors
