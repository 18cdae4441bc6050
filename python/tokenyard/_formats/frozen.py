"""This is what packed and offloaded weights share: they are tensors that only a layer can read."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

_ADVICE = {
    "mm bmm addmm baddbmm linear _grouped_mm select unbind index index_select": (
        "Only tokenyard's expert layer multiplies it. For a transformers model, call "
        "tokenyard.hf.patch(model), which also says of any adapter that needs unpacked weights."
    ),
    "add_ addcdiv_ mul_ lerp_ zero_ fill_ normal_ uniform_ zeros_like": (
        "It is frozen, so leave it out of optimisers and of initialisation, and train a LoRA on it."
    ),
}


class FrozenWeight(Tensor):
    """This stands for expert weights `[E, out, in]`, and supports only what is in `_RULES`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _RULES: ClassVar[dict[Any, Callable[..., Any]]]
    """A rule gives None for a use that it does not support."""
    _NAME: ClassVar[str]
    _WAY_OUT: ClassVar[str]
    _OWN_ADVICE: ClassVar[dict[str, str]] = {}

    _is_transposed: bool
    _is_packed: bool
    """Packed values take the tokens' dtype."""

    def _operands(self) -> tuple[Any, ...]:
        """Gives the fields of WeightArguments, in src/torch/arguments.h."""
        raise NotImplementedError

    def _alias(self, *, flips: bool = False) -> Any:
        """Gives a view, whose last two dimensions have changed places if it `flips`."""
        raise NotImplementedError

    def _dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Gives the values as a plain tensor on the same device."""
        raise NotImplementedError

    @classmethod
    def _unsupported(cls, use: str, op_name: str = "") -> TypeError:
        known = _ADVICE | cls._OWN_ADVICE
        advice = "".join(f"{text} " for names, text in known.items() if op_name in names.split())
        return TypeError(f"{cls._NAME} does not support {use}. {advice}{cls._WAY_OUT}")

    def __add__(self, other: Any) -> NoReturn:
        """Tensor's own operators would swallow the message."""
        raise self._unsupported("arithmetic")

    __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __add__
    __mul__ = __rmul__ = __imul__ = __truediv__ = __matmul__ = __rmatmul__ = __add__

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Tensor's own setter would take the other's shape and device, and keep the old values."""
        if type(other) is not type(self):
            raise self._unsupported("taking another kind of tensor's data")
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(vars(other._alias()))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule, kwargs = cls._RULES.get(op) or cls._RULES.get(op.name()), kwargs or {}
        # Under inference mode, operations such as `to` arrive before torch has broken them down.
        if rule is None and (whole := op.decompose(*args, **kwargs)) is not NotImplemented:
            return whole
        result = None
        if rule and (isinstance(args[0], cls) or op.namespace == "c10d"):
            # A view must be an inference tensor only if its base is.
            leaves = op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
            with torch.inference_mode(False) if leaves else nullcontext():
                result = rule(*args, **kwargs)
        if result is None:
            raise cls._unsupported(f"this use of {op}", op.overloadpacket.__name__)
        if op.namespace != "aten" or not isinstance(result, (cls, list)):
            return result
        return return_and_correct_aliasing(op, args, kwargs, result)


def _permuted(weight: FrozenWeight, dims: list[int]) -> Any:
    first, second, _ = (dim % 3 for dim in dims)
    return weight._alias(flips=second == 2) if first == 0 else None


def _transposed(weight: FrozenWeight, first: int, second: int) -> Any:
    dims = [0, 1, 2]
    dims[first], dims[second] = dims[second], dims[first]
    return _permuted(weight, dims)


VIEW_RULES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.detach.default: lambda weight: weight._alias(),
    torch.ops.aten.alias.default: lambda weight: weight._alias(),
    torch.ops.aten.transpose.int: _transposed,
    torch.ops.aten.permute.default: _permuted,
}


def is_packed(tensor: Tensor) -> bool:
    """It may also be offloaded, or a DTensor of packed shards."""
    local = getattr(tensor, "_local_tensor", tensor)
    return isinstance(local, FrozenWeight) and local._is_packed


def parts_of(weight: Tensor, name: str, flips: bool = False) -> tuple[Any, ...]:
    """Gives any weight as the operators take it: its values or its parts, and its packing."""
    if not isinstance(weight, FrozenWeight):
        return weight.mT if flips else weight, None, None, None, []
    if weight._is_transposed != flips:
        kind = type(weight).__name__
        raise ValueError(f"{name} is a transposed {kind}, but must be made from [E, out, in]")
    return weight._operands()
