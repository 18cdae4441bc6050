"""An OffloadedWeight stands on a cache's device for a weight that lies in host memory."""

from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from tokenyard._formats.frozen import VIEW_RULES, FrozenWeight
from tokenyard._formats.weight import DTYPES, QuantizedWeight


class Home(NamedTuple):
    """This hangs on a ticket's storage, so that the cache lives as long as any view of that."""

    cache: Any
    weight: Tensor
    layer_memory: Tensor


class OffloadedWeight(FrozenWeight):
    """`ExpertCache.offload` makes these. Each is saved and pickled as the weight that it was."""

    _RULES: ClassVar = dict(VIEW_RULES)
    _NAME = "an offloaded weight"
    _WAY_OUT = "Its .clone() is an ordinary weight, as are those of a model without expert_memory."
    _OWN_ADVICE: ClassVar = {
        "_to_copy": "It can move only to the CPU, and take another dtype only if it is packed.",
        "copy_": "It is frozen, so it takes only the values that it has.",
    }

    ticket: Tensor
    """This is one byte, expanded to `[E, out, in]`. Operators know the weight by its address."""

    def __new__(
        cls, ticket: Tensor, dtype: torch.dtype, is_packed: bool, is_transposed: bool = False
    ) -> "OffloadedWeight":
        shape = (ticket.mT if is_transposed else ticket).shape
        weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=ticket.device)
        weight.ticket, weight._is_packed, weight._is_transposed = ticket, is_packed, is_transposed
        return cast(OffloadedWeight, weight)

    def __init__(self, *arguments: Any) -> None:
        """`__new__` has done it all."""

    def _home(self) -> Home:
        home: Home = vars(self.ticket.untyped_storage())["home"]
        return home

    def _on_host(self) -> Tensor:
        """This is no copy, so it must not be changed."""
        weight = self._home().weight.to(self.dtype)
        return weight.mT if self._is_transposed else weight

    def _operands(self) -> tuple[Any, ...]:
        if not self._is_packed and self.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "an offloaded weight is frozen, but requires a gradient. Call "
                ".requires_grad_(False) on it and train a LoRA, or keep it on the device."
            )
        return self.ticket, None, None, None, [0]

    def _alias(self, *, flips: bool = False) -> "OffloadedWeight":
        is_transposed = self._is_transposed != flips
        return OffloadedWeight(self.ticket.detach(), self.dtype, self._is_packed, is_transposed)

    def _dense(self, dtype: torch.dtype | None = None) -> Tensor:
        own = self.clone()
        return own.dequantize(dtype) if isinstance(own, QuantizedWeight) else own.to(dtype)

    def _fingerprint(self) -> Tensor:
        return self._home().layer_memory.view(torch.int64).sum().to(self.device)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._home().weight.nbytes

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedWeight(shape={list(self.shape)}, device={str(self.device)!r})"

    def _like_self(self, other: Tensor) -> Tensor:
        return Parameter(other, False) if isinstance(self, Parameter) else other

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """It never changes, so a copy of a model shares it."""
        return self._like_self(self._alias())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self._on_host()).__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["ticket"], (self.dtype, self._is_packed, self._is_transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], facts: tuple[Any, ...], size: Any, stride: Any
    ) -> "OffloadedWeight":
        return OffloadedWeight(parts["ticket"], *facts)


def on_host(tensor: Tensor) -> Tensor:
    """Gives an offloaded weight's own values, without a copy, and any other tensor as it is."""
    return tensor._on_host() if isinstance(tensor, OffloadedWeight) else tensor


def _fetched(weight: OffloadedWeight, device: torch.device) -> Tensor:
    own = weight._on_host()
    return own.clone() if device.type == "cpu" else own.to(device)


def _moved(weight: OffloadedWeight, **options: Any) -> Tensor | None:
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    if device.type == weight.device.type and device.index in (None, weight.device.index):
        fits = dtype == weight.dtype or (weight._is_packed and dtype in DTYPES)
        facts = dtype, weight._is_packed, weight._is_transposed
        return OffloadedWeight(weight.ticket, *facts) if fits else None
    return _fetched(weight, device).to(dtype) if device.type in ("cpu", "meta") else None


def _copied(weight: OffloadedWeight, other: Tensor, non_blocking: bool = False) -> Tensor | None:
    """A model that resumes from its own checkpoint loads the frozen weights again."""

    def contents(tensor: Tensor) -> tuple[Any, list[Tensor]]:
        if isinstance(tensor, QuantizedWeight):
            return tensor._facts()._replace(dtype=weight.dtype), tensor._tensors()
        return None, [tensor.to(weight.dtype)]

    def bits(part: Tensor) -> Tensor:
        return part.cpu().contiguous().view(torch.uint8)

    (facts, own), (other_facts, parts) = contents(weight._on_host()), contents(on_host(other))
    is_same = facts == other_facts and len(own) == len(parts)
    return weight if is_same and all(map(torch.equal, map(bits, own), map(bits, parts))) else None


OffloadedWeight._RULES |= {
    torch.ops.aten.clone.default: lambda weight, **options: _fetched(weight, weight.device),
    torch.ops.aten._to_copy.default: _moved,
    torch.ops.aten.copy_.default: _copied,
}
