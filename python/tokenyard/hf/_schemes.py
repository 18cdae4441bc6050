"""This says how published checkpoints describe, name and store packed weights.

A weight's stem is the key that it would have unpacked, such as `...up_proj.weight`.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._formats.formats import Block, FormatName
from tokenyard._formats.weight import QuantizedWeight

_OP = "hf.load"
_WHOLE = 2**31 - 2  # This block is as large as any weight.
_KNOWN = "It reads FP8, MXFP4, and compressed-tensors' int4, FP8 and MXFP4."


class Scheme(NamedTuple):
    method: str
    """The configuration's `quant_method`."""
    format: FormatName
    """Of the experts. Under the method "fp8", each tensor's dtype has the last word."""
    block: Block
    has_zeros: bool = False


class Keys(NamedTuple):
    codes: str
    scales: str
    zeros: str | None = None
    shape: str | None = None


def _refuse(what: str) -> ValueError:
    return ValueError(f"{_OP}: the checkpoint uses {what}, which tokenyard lacks. {_KNOWN}")


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    method, layout = "compressed-tensors", config.get("format")
    for feature in ("transform_config", "sparsity_config"):
        if config.get(feature):
            raise _refuse(f"{method} with a {feature}")
    groups = [group.get("weights") or {} for group in config.get("config_groups", {}).values()]
    if not groups or any(group != groups[0] for group in groups):
        raise _refuse(f"{method} with {len(groups)} different schemes")
    weights = groups[0]
    kind = weights.get("type", "int"), weights.get("num_bits", 8)
    blocks = {
        "group": (1, weights.get("group_size")),
        "channel": (1, _WHOLE),
        "tensor": (_WHOLE, _WHOLE),
        "block": tuple(weights.get("block_structure") or ()),
    }
    block = blocks.get(
        weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    )
    is_symmetric = weights.get("symmetric", True)
    if block and layout == "pack-quantized" and kind == ("int", 4):
        return Scheme(method, "int4", block, not is_symmetric)
    if (
        block
        and is_symmetric
        and layout in ("float-quantized", "naive-quantized")
        and kind == ("float", 8)
    ):
        return Scheme(method, "fp8", block)
    if layout == "mxfp4-pack-quantized":
        return Scheme(method, "mxfp4", (1, 32))
    raise _refuse(f"{method} in the format {layout!r}, with {kind[0]}{kind[1]} weights")


def scheme_of(config: dict[str, Any], expert_dtype: str | None) -> Scheme:
    """Reads a `quantization_config`. It refuses a method that we lack by its name."""
    method = config.get("quant_method")
    if method == "fp8":
        block: Any = tuple(config.get("weight_block_size") or (_WHOLE, _WHOLE))
        is_fp4 = config.get("expert_dtype", expert_dtype) == "fp4"
        return Scheme(method, "mxfp4" if is_fp4 else "fp8", block)
    if method == "mxfp4":
        return Scheme(method, "mxfp4", (1, 32))
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    algorithm = config.get("quant_algo")
    raise _refuse(f"the method {method!r}" + (f" ({algorithm})" if algorithm else ""))


def new_config(format: FormatName, is_gpt_oss: bool) -> dict[str, Any]:
    """Gives the `quantization_config` under which weights from `quantize` are published."""
    if format == "fp8":
        return dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    if format == "mxfp4" and is_gpt_oss:
        return dict(quant_method="mxfp4")
    is_int = format == "int4"
    kind = dict(type="int" if is_int else "float", num_bits=4, symmetric=not is_int)
    group = dict(targets=["Linear"], weights=kind | dict(strategy="group", group_size=32))
    return dict(
        quant_method="compressed-tensors",
        format="pack-quantized" if is_int else "mxfp4-pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": group},
    )


def with_dense_modules(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    is_compressed = config["quant_method"] == "compressed-tensors"
    return config | {"ignore" if is_compressed else "modules_to_not_convert": names}


def find_packed(
    scheme: Scheme, keys: Collection[str], is_narrow: Callable[[str], bool]
) -> dict[str, Keys]:
    """Gives each packed weight's keys, by stem. `is_narrow(key)` says that it holds FP8 or int8."""
    found = {}
    for key in keys:
        if key.endswith("_g_idx"):
            raise _refuse(f"reordered groups ({key})")
        stem = key.removesuffix("_blocks" if scheme.method == "mxfp4" else "_packed")
        if stem == key and (not is_narrow(key) or _is_scale(key)):
            continue
        names = [stem + suffix for suffix in ("_scales", "_scale_inv", "_scale")]
        scales = next(
            (n for n in [*names, stem.removesuffix("weight") + "scale"] if n in keys), None
        )
        if scales is None:
            raise ValueError(f"{_OP}: {key} is packed, but the checkpoint has no scales for it")
        zeros, shape = (stem + s if stem + s in keys else None for s in ("_zero_point", "_shape"))
        if scheme.has_zeros and zeros is None:
            raise ValueError(f"{_OP}: the checkpoint is asymmetric, but has no {stem}_zero_point")
        found[stem] = Keys(key, scales, zeros, shape)
    return found


def _is_scale(key: str) -> bool:
    return key.endswith(("scale", "scale_inv", "scales", "zero_point"))


def is_for_activations(key: str) -> bool:
    """Such scales have no use, as activations are never quantised."""
    return key.endswith(("input_scale", "activation_scale", "input_zero_point"))


def as_e8m0(scales: Tensor) -> Tensor:
    if scales.element_size() == 1:
        return scales.view(torch.uint8)
    exponents = scales.to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.float().nan_to_num(), scales.float().nan_to_num()):
        raise ValueError("the scales of FP4 weights must be powers of two")
    return exponents.view(torch.uint8)


def _nibble_shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)[:, None]


def read(scheme: Scheme, keys: Keys, tensor: Callable[[str], Tensor]) -> QuantizedWeight:
    """A single matrix comes as a stack of one."""
    codes, scales, zeros = tensor(keys.codes), tensor(keys.scales), None
    if scheme.method == "mxfp4":
        codes = codes.flatten(-2)
    codes = codes.view(-1, *codes.shape[-2:])
    if codes.dtype == torch.int32 and scheme.format == "int4":
        codes = codes.view(torch.uint8)
        inputs = 2 * codes.shape[2] if keys.shape is None else int(tensor(keys.shape)[-1])
        if inputs % 2 != 0:
            raise _refuse(f"int4 rows of odd length ({keys.codes})")
        codes = codes[..., : inputs // 2]
        if scheme.has_zeros and keys.zeros is not None:  # Eight outputs share a word.
            words = tensor(keys.zeros)
            words = words.view(len(codes), -1, 1, words.shape[-1])
            zeros = (words >> _nibble_shifts(words) & 15).flatten(1, 2)
            zeros = zeros[:, : codes.shape[1]].to(torch.uint8)
    scales = scales.reshape(len(codes), -1, scales.shape[-1] if scales.dim() > 1 else 1)
    try:
        if scheme.format != "int4" and codes.dtype in (torch.int8, torch.uint8):
            return QuantizedWeight("mxfp4", codes.view(torch.uint8), as_e8m0(scales))
        if scales.element_size() == 1:
            scales = scales.view(torch.uint8)
        format: FormatName = "int4" if scheme.format == "int4" else "fp8"
        return QuantizedWeight(format, codes, scales, zeros, block=scheme.block)
    except ValueError as error:
        raise ValueError(f"{_OP}: {keys.codes} cannot be read: {error}") from None


def write(scheme: Scheme, stem: str, weight: QuantizedWeight, is_stack: bool) -> dict[str, Tensor]:
    """Undoes `read`."""
    codes, scales = weight.codes, weight.scales
    if scheme.method == "mxfp4":
        if codes.shape[2] % 16 != 0:
            codes = codes.unsqueeze(2)
        tensors = {
            "_blocks": codes if codes.dim() == 4 else codes.unflatten(2, (-1, 16)),
            "_scales": scales,
        }
    elif scheme.method == "fp8":
        is_fp4, is_e8m0 = weight.format == "mxfp4", scales.dtype == torch.uint8
        tensors = {
            "": codes.view(torch.int8) if is_fp4 else codes,
            "_scale_inv": scales.view(torch.float8_e8m0fnu) if is_e8m0 else scales,
        }
    elif weight.format == "int4":
        padded = torch.nn.functional.pad(codes, (0, -codes.shape[2] % 4))
        tensors = {"_packed": padded.contiguous().view(torch.int32), "_scale": scales}
        if weight.zeros is not None:
            zeros = torch.nn.functional.pad(weight.zeros, (0, 0, 0, -codes.shape[1] % 8))
            nibbles = zeros.int().unflatten(1, (-1, 8)) << _nibble_shifts(zeros)
            tensors["_zero_point"] = nibbles.sum(2, dtype=torch.int32)
    else:
        tensors = {"" if weight.format == "fp8" else "_packed": codes, "_scale": scales}
    stored = {stem + suffix: t if is_stack else t[0] for suffix, t in tensors.items()}
    if weight.format == "int4":
        stored[f"{stem}_shape"] = torch.tensor(weight.shape[0 if is_stack else 1 :])
    return stored


def common_rows(rows: int, block_rows: int) -> int:
    """Gives a height of blocks that fits a matrix of `rows` and its own blocks, when another matrix
    follows it. The fast kernels need a power of two."""
    shared = rows if block_rows >= rows else math.gcd(rows, block_rows)
    return shared & -shared


def spread_rows(per_block: Tensor, rows: int, block_rows: int) -> Tensor:
    """Repeats scales or zeros, for blocks of `common_rows`."""
    firsts = torch.arange(0, rows, common_rows(rows, block_rows), device=per_block.device)
    bytes_if_narrow = per_block.view(torch.uint8) if per_block.element_size() == 1 else per_block
    return bytes_if_narrow[:, firsts // block_rows]
