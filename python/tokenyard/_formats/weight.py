"""A QuantizedWeight is a tensor of packed expert weights, and `quantize` makes one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from tokenyard._formats.formats import (
    FORMATS,
    Block,
    FormatName,
    Parts,
    check_layout,
    check_zeros,
    checked_block,
    format_named,
    grid_of,
)
from tokenyard._formats.frozen import VIEW_RULES, FrozenWeight
from tokenyard._formats.gathering import joined, parted, uneven_input
from tokenyard._formats.replication import teach_replication
from tokenyard._runtime import checks
from tokenyard._runtime.operator import bind

_quantize = bind("quantize", lambda *arguments: None)
_dequantize = bind("dequantize", lambda *arguments: None)
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Values that `quantize` packs at a time. It copies them if their rows are not dense.
_CHUNK = 1 << 26
_PICKLE_VERSION = 1


class _Facts(NamedTuple):
    """This is all of a QuantizedWeight but its tensors."""

    format: FormatName
    block: Block
    dtype: torch.dtype
    is_transposed: bool = False


class QuantizedWeight(FrozenWeight):
    """This holds frozen expert weights `[E, out, in]` in 8 or 4 bits, as checkpoints do.

    It stands wherever `w_up`, `w_down` or `grouped_linear`'s weight does, and takes the tokens'
    dtype there. It can be a parameter, be moved, copied, saved and sent, and be sharded by expert.
    Any other operation raises TypeError, so that nothing is unpacked unawares.

    Args:
        format: "fp8", "mxfp4", "int4", "nvfp4" or "int8".
        codes: float8_e4m3fn or int8 `[E, out, in]`, or in four bits uint8 `[E, out, in / 2]` with
            the low nibble first. They are not copied if their rows are dense.
        scales: one for each block. fp8 takes floats or e8m0, mxfp4 e8m0, nvfp4 float8_e4m3fn, and
            the integer formats floats. e8m0 is uint8 or float8_e8m0fnu.
        zeros: for int4, uint8 shaped like `scales`. None stands for 8.
        block: the (outputs, inputs) that share a scale: by default (128, 128) for fp8, (1, 16) for
            nvfp4, (1, 128) for int8, and otherwise (1, 32). The last block each way may be short.
        row_scales: for nvfp4, float32 `[E, out]` that multiply the scales. None stands for 1.

    >>> codes = torch.full((1, 1, 16), 0x9A, dtype=torch.uint8)
    >>> weight = QuantizedWeight("int4", codes, torch.full((1, 1, 1), 0.5))
    >>> weight.shape, weight.dequantize(torch.float32)[0, 0, :2].tolist()
    (torch.Size([1, 1, 32]), [1.0, 0.5])
    """

    _RULES: ClassVar = dict(VIEW_RULES)  # operations.py adds the rest.
    _NAME = "a QuantizedWeight"
    _WAY_OUT = (
        "For plain tensors, call its .dequantize(dtype), or model.dequantize() on a model from "
        "hf.load."
    )
    _OWN_ADVICE: ClassVar = {
        "slice split split_with_sizes cat": "It can be cut only between experts, along dimension 0."
    }
    _is_packed = True

    format: FormatName
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None = None  # Older pickles lack this.
    block: Block

    def __new__(
        cls,
        format: "FormatName | QuantizedWeight",
        codes: Tensor | None = None,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        *,
        block: Block | None = None,
        row_scales: Tensor | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedWeight":
        """accelerate makes a parameter again by calling its class on it."""
        if isinstance(format, QuantizedWeight) and codes is None:
            return cast(QuantizedWeight, torch.nn.Parameter(format, requires_grad))
        format, codes, scales = cast(FormatName, format), cast(Tensor, codes), cast(Tensor, scales)
        teach_replication()
        format_named("QuantizedWeight", format)
        block = checked_block("QuantizedWeight", format, block)
        parts = Parts(codes, scales, zeros, row_scales)
        check_layout(format, parts, block)
        check_zeros(zeros)
        parts = parts.mapped(
            lambda t: t.detach() if t is codes and t.stride(2) == 1 else t.detach().contiguous()
        )
        return assemble(_Facts(format, block, torch.bfloat16), parts)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """`__new__` has done it all."""

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Gives a plain tensor of the values, rounded to float32 and then to `dtype` or its own."""
        dtype = self.dtype if dtype is None else dtype
        checks.one_of("dequantize", "dtype", dtype, DTYPES)
        out = self.codes.new_empty(_stored_shape(self.format, self.codes), dtype=dtype)
        _dequantize(*self._operands(), out)
        return out.mT if self._is_transposed else out

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.format!r}, shape={list(self.shape)}, block={self.block}, "
            f"device={str(self.device)!r})"
        )

    def share_memory_(self) -> "QuantizedWeight":
        """The weight has no storage of its own, so this shares its parts."""
        for part in self._tensors():
            part.share_memory_()
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._tensors())

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._tensors())

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, policy: Any
    ) -> tuple[list[Any], None]:
        """FSDP2 gathers the parts. Zeros fill up shards that are smaller than the others."""
        if self.shape[1:] != outer_size[1:]:
            raise self._unsupported("being sharded within its experts", "slice")
        if mesh.size() == 1:
            return [joined(self._tensors())], None
        if len(self) * mesh.size() == outer_size[0]:
            return [part.contiguous() for part in self._tensors()], None
        padded = self.new_zeros(-(-outer_size[0] // mesh.size()), *self.shape[1:])
        padded[: len(self)].copy_(self)
        return [uneven_input(part) for part in cast(QuantizedWeight, padded)._tensors()], None

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """The whole weight stays a view of FSDP2's own buffers, which it frees and fills again."""
        if out is not None:
            return None
        parts = parted(parts[0], self._tensors()) if len(parts) == 1 else parts
        return self._with_tensors(parts, dtype=dtype), ()

    def _with_tensors(self, tensors: Iterable[Tensor], **facts: Any) -> "QuantizedWeight":
        """Undoes `_tensors`. Each may come as bytes."""
        others = iter(tensors)
        return self._mapped(lambda own: next(others).view(own.dtype), **facts)

    def _operands(self) -> tuple[Any, ...]:
        return *self._parts(), [FORMATS[self.format].number, *self.block]

    def _alias(self, *, flips: bool = False) -> "QuantizedWeight":
        return self._mapped(Tensor.detach, is_transposed=self._is_transposed != flips)

    def _dense(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.dequantize(dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version_of_pickle": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2 wrote version 1 without saying so."""
        if (version := state.get("_version_of_pickle", 1)) > _PICKLE_VERSION:
            raise ValueError(
                f"this QuantizedWeight was saved in version {version} by a newer tokenyard, but "
                f"this one reads up to {_PICKLE_VERSION}. Upgrade tokenyard."
            )
        teach_replication()
        vars(self).update({k: v for k, v in state.items() if k != "_version_of_pickle"})

    def _parts(self) -> Parts:
        return Parts(self.codes, self.scales, self.zeros, self.row_scales)

    def _tensors(self) -> list[Tensor]:
        return [part for part in self._parts() if part is not None]

    def _facts(self) -> _Facts:
        return _Facts(self.format, self.block, self.dtype, self._is_transposed)

    def _mapped(self, change: Callable[[Tensor], Tensor], **facts: Any) -> "QuantizedWeight":
        return assemble(self._facts()._replace(**facts), self._parts().mapped(change))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in Parts._fields if getattr(self, name) is not None]
        return names, tuple(self._facts())

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], facts: tuple[Any, ...], size: Any, stride: Any
    ) -> "QuantizedWeight":
        return assemble(_Facts(*facts), Parts(**parts))


def _stored_shape(format: str, codes: Tensor) -> tuple[int, int, int]:
    return codes.shape[0], codes.shape[1], codes.shape[2] * FORMATS[format].per_byte


def assemble(facts: _Facts, parts: Parts) -> QuantizedWeight:
    """Makes one from parts that are known to fit. It counts as contiguous, as FSDP2 demands."""
    experts, outputs, inputs = _stored_shape(facts.format, parts.codes)
    order = -1 if facts.is_transposed else 1
    weight: QuantizedWeight = Tensor._make_wrapper_subclass(
        QuantizedWeight,
        (experts, *(outputs, inputs)[::order]),
        dtype=facts.dtype,
        device=parts.codes.device,
    )
    weight.format, weight.block, _, weight._is_transposed = facts
    weight.codes, weight.scales, weight.zeros, weight.row_scales = parts
    return weight


def quantize(weight: Tensor, format: FormatName, *, block: Block | None = None) -> QuantizedWeight:
    """Packs `[E, out, in]` floats. Each block gets a scale that fits it, and in int4 a zero.

    In nvfp4, all rows of an expert get one row scale, which is a power of two.
    Each value then takes the nearest code that is finite in the weight's dtype, the same on every
    device. It refuses NaN and infinity, and so waits for the device.
    `format` and `block` are as in `QuantizedWeight`.

    >>> quantize(torch.randn(4, 16, 64), "mxfp4").codes.shape
    torch.Size([4, 16, 32])
    """
    op = "quantize"
    traits = format_named(op, format)
    block = checked_block(op, format, block)
    checks.dimensions(op, "weight", weight, "E", "out", "in")
    if isinstance(weight, QuantizedWeight):
        raise TypeError(f"{op}: weight is packed already. Call .dequantize(dtype) first")
    checks.one_of(op, "weight's dtype", weight.dtype, DTYPES)
    experts, outputs, inputs = weight.shape
    if inputs % traits.per_byte != 0:
        raise ValueError(f"{op}: {format} needs an even number of inputs, but weight has {inputs}")
    teach_replication()
    weight, grid = weight.detach(), grid_of(weight.shape, block)
    parts = Parts(
        weight.new_empty(experts, outputs, inputs // traits.per_byte, dtype=traits.codes),
        weight.new_empty(grid, dtype=traits.fitted_scales),
        weight.new_empty(grid, dtype=torch.uint8) if traits.has_zeros else None,
        weight.new_ones(experts, outputs, dtype=torch.float32) if traits.has_row_scales else None,
    )
    packed = assemble(_Facts(format, block, weight.dtype), parts)
    step = max(1, _CHUNK // max(1, outputs * inputs))
    for first in range(0, experts, step):
        part = packed._mapped(lambda t, first=first: t[first : first + step])  # type: ignore[misc]
        _quantize(*part._operands(), weight[first : first + step])
    scales = packed.scales
    if scales.element_size() == 1 and traits.byte_scales:
        scales = scales.view(traits.byte_scales).bfloat16()
    is_nan = scales.isnan()
    if not weight.is_meta and is_nan.any():
        expert = int(is_nan.flatten(1).any(1).nonzero()[0])
        raise ValueError(f"{op}: expert {expert} of weight holds NaN or infinity")
    return packed
