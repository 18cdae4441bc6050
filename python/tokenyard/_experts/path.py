"""Whose GEMMs a layer runs on. C++ chooses, unless the weights have a product of their own."""

import operator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tokenyard._experts.arguments import is_transposed
from tokenyard._formats.weight import QuantizedWeight
from tokenyard._runtime.library import ERRORS, translated
from tokenyard._runtime.operator import PLAIN, bare_operator, constant_when_compiled

_layer_path = bare_operator("layer_path")


class Path(NamedTuple):
    most_streamed_slots: int = -1
    uses_torch: bool = False


@cache
def _ask(device: torch.device, dtype: torch.dtype, *shape: int) -> Path:
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        return Path()
    try:
        with _disable_current_modes():  # a mode must see the same calls whether or not it is cached
            return Path(*_layer_path(-1 if device.type == "cpu" else device.index, dtype, *shape))
    except ERRORS as error:
        raise translated(error) from None


@constant_when_compiled
def _constant(device: torch.device, dtype: torch.dtype, *shape: int) -> tuple[int, bool]:
    most_streamed_slots, uses_torch = _ask(device, dtype, *shape)
    return most_streamed_slots, uses_torch


def path_of(weight: Tensor, dtype: torch.dtype) -> Path:
    """For `w_down`, or the weight of a grouped_linear, in GEMMs of this dtype."""
    if weight.dim() != 3:
        return Path()
    shape = [operator.index(size) for size in weight.shape]
    layout = isinstance(weight, QuantizedWeight), bool(is_transposed(weight))
    return Path(*_constant(weight.device, dtype, *shape, *layout))


def may_use_torch(device: torch.device) -> bool:
    """Whether any layer does. This asks for no shape, which would tie a compiled graph to it."""
    return bool(_constant(device, torch.bfloat16, 1, 8, 8, False, False)[1])


def uses_torch(weight: Tensor, dtype: torch.dtype) -> bool:
    return may_use_torch(weight.device) and path_of(weight, dtype).uses_torch


@constant_when_compiled
def _overrides_operations(cls: type[Tensor]) -> bool:
    hooks = {"__torch_dispatch__", "__torch_function__"}
    return any(hooks & vars(c).keys() for c in cls.__mro__ if c.__module__.split(".")[0] != "torch")


def is_foreign(weight: Tensor) -> bool:
    """Whether it is another library's tensor subclass, such as torchao's."""
    is_ours = type(weight) in PLAIN or isinstance(weight, QuantizedWeight)
    return not is_ours and _overrides_operations(type(weight))
