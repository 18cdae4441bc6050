"""These are the operations that a QuantizedWeight supports. Each acts on its parts, by expert."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenyard._formats.weight import DTYPES, QuantizedWeight

_aten = torch.ops.aten


def _moved(weight: QuantizedWeight, **options: Any) -> QuantizedWeight | None:
    dtype = options.get("dtype") or weight.dtype
    where = {name: options[name] for name in ("device", "non_blocking") if name in options}
    return weight._mapped(lambda t: t.to(**where), dtype=dtype) if dtype in DTYPES else None


def _sliced(weight: QuantizedWeight, dim: int = 0, *bounds: Any) -> QuantizedWeight | None:
    if dim % 3 == 0:
        return weight._mapped(lambda t: _aten.slice.Tensor(t, 0, *bounds))
    places = range(weight.shape[dim])
    return weight._alias() if places[slice(*[*bounds, None, None][:3])] == places else None


def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> list[Any] | None:
    firsts = range(0, max(len(weight), 1), size)
    return [_sliced(weight, 0, first, first + size) for first in firsts] if dim % 3 == 0 else None


class _Flat(Tensor):
    """FSDP2 keeps a flat view of each shard, which it never uses if the shard gathers itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *rest: Any, **options: Any) -> NoReturn:  # type: ignore[override]
        raise QuantizedWeight._unsupported("being flattened")


def _viewed(weight: QuantizedWeight, size: Sequence[int]) -> Tensor | None:
    if list(size) == [-1]:
        where: Any = dict(dtype=weight.dtype, device=weight.device)
        return Tensor._make_wrapper_subclass(_Flat, (weight.numel(),), **where)
    return weight._alias() if tuple(size) == weight.shape else None


def _strided(
    weight: QuantizedWeight, size: list[int], strides: list[int], offset: int | None = None
) -> QuantizedWeight | None:
    is_prefix = tuple(size[1:]) == weight.shape[1:] and size[0] <= len(weight) and not offset
    is_dense = is_prefix and strides == [size[1] * size[2], size[2], 1]
    return _sliced(weight, 0, 0, size[0]) if is_dense else None


def _new(weight: QuantizedWeight, size: Sequence[int], **options: Any) -> Tensor | None:
    """Gives other experts of the same layout, whose parts are zeros."""
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    if list(size) == [0]:
        return torch.empty(0, dtype=dtype, device=device)
    if tuple(size[1:]) != weight.shape[1:] or dtype not in DTYPES:
        return None
    return weight._mapped(lambda t: t.new_zeros(size[0], *t.shape[1:], device=device), dtype=dtype)


def _padded(weight: QuantizedWeight, pads: list[int], value: float = 0) -> Tensor | None:
    """DTensor fills up the last shards."""
    if len(pads) != 6 or any(pads[:5]) or value != 0:
        return None
    padded: Any = _new(weight, (len(weight) + pads[5], *weight.shape[1:]))
    _copied(padded[: len(weight)], weight)
    return padded  # type: ignore[no-any-return]


def _copied(weight: QuantizedWeight, other: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(other, QuantizedWeight):
        return None

    def layout(w: QuantizedWeight) -> tuple[Any, ...]:
        parts = w.__tensor_flatten__()[0]
        return w.format, w.shape, w.block, w.scales.dtype, parts, w._is_transposed

    if layout(weight) != layout(other):
        raise ValueError(f"cannot copy {other!r} into {weight!r}, which is packed otherwise")
    for part, source in zip(weight._tensors(), other._tensors(), strict=True):
        part.copy_(source, non_blocking)
    return weight


def _bytes(weight: QuantizedWeight) -> list[Tensor]:
    return [part.contiguous().view(torch.uint8) for part in weight._tensors()]


def _broadcast(weights: list[Any], *arguments: Any) -> tuple[list[Any], Any]:
    """The parts go one after another, so the last one's work stands for all."""
    work = None
    for weight in weights:
        for part, sent in zip(weight._tensors(), _bytes(weight), strict=True):
            _, work = torch.ops.c10d.broadcast_([sent], *arguments)
            if work is not None:
                torch.distributed.Work.unbox(work).wait()
            part.copy_(sent.view(part.dtype))
    return weights, work


def _gathered(weight: QuantizedWeight, *arguments: Any) -> QuantizedWeight:
    ops = torch.ops._c10d_functional
    return weight._with_tensors(
        ops.wait_tensor(ops.all_gather_into_tensor(part, *arguments)) for part in _bytes(weight)
    )


QuantizedWeight._RULES |= {
    _aten.clone.default: lambda weight, **options: weight._mapped(Tensor.clone),
    _aten._to_copy.default: _moved,
    _aten._pin_memory.default: lambda weight, *_: weight._mapped(Tensor.pin_memory),
    _aten.is_pinned.default: lambda weight, *_: all(t.is_pinned() for t in weight._tensors()),
    _aten.slice.Tensor: _sliced,
    _aten.split.Tensor: _split,
    _aten.view.default: _viewed,
    _aten.as_strided.default: _strided,
    _aten.new_empty.default: _new,
    _aten.new_zeros.default: _new,
    _aten.empty_like.default: lambda weight, **options: _new(weight, weight.shape, **options),
    _aten.constant_pad_nd.default: _padded,
    _aten.copy_.default: _copied,
    # These exist only once torch.distributed has registered them, so they go by their names.
    "c10d::broadcast_": _broadcast,
    "_c10d_functional::all_gather_into_tensor": _gathered,
    "_c10d_functional::wait_tensor": lambda weight: weight,
    "_c10d_functional::_wrap_tensor_autograd": QuantizedWeight._alias,
}
