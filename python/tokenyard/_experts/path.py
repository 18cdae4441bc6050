"""C++ says whether a layer runs on PyTorch's GEMM, unless a weight has a product of its own."""

import operator
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tokenyard._experts.gradients import is_transposed
from tokenyard._formats.frozen import FrozenWeight
from tokenyard._runtime.library import translating
from tokenyard._runtime.operator import PLAIN, bare_operator, constant_when_compiled

_torch_gemm = bare_operator("torch_gemm")


@cache
def _ask(device: torch.device, dtype: torch.dtype, flips: bool, *shape: int) -> tuple[bool, int]:
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        return False, -1
    with _disable_current_modes():  # A mode must see the same calls whether or not this is cached.
        gpu = -1 if device.type == "cpu" else device.index
        takes_torch, most_streamed_slots = translating(_torch_gemm, gpu, dtype, shape, flips)
    return takes_torch, most_streamed_slots


@constant_when_compiled
def _choice(device: torch.device, dtype: torch.dtype, flips: bool, *shape: int) -> tuple[bool, int]:
    return _ask(device, dtype, flips, *shape)


def may_use_torch(device: torch.device) -> bool:
    """Says whether any layer does. It asks for no shape, which would tie a compiled graph to it."""
    return _choice(device, torch.bfloat16, False, 1, 8, 8)[0]


def uses_torch(weight: Tensor, dtype: torch.dtype, streamable_ids: Tensor | None = None) -> bool:
    """`weight` is `w_down`, or that of a `grouped_linear`."""
    if not may_use_torch(weight.device) or isinstance(weight, FrozenWeight) or weight.dim() != 3:
        return False
    shape = [operator.index(size) for size in weight.shape]
    takes_torch, most_slots = _choice(weight.device, dtype, bool(is_transposed(weight)), *shape)
    if not takes_torch or streamable_ids is None:
        return takes_torch
    streams = streamable_ids.numel() <= most_slots
    if torch.compiler.is_compiling():  # The number of slots may depend on data.
        streams = torch.fx.experimental.symbolic_shapes.guard_or_false(streams)
    return not streams


@constant_when_compiled
def _overrides_operations(cls: type[Tensor]) -> bool:
    hooks = {"__torch_dispatch__", "__torch_function__"}
    return any(hooks & vars(c).keys() for c in cls.__mro__ if c.__module__.split(".")[0] != "torch")


def is_foreign(weight: Tensor) -> bool:
    """Says whether it is another library's tensor subclass, such as torchao's."""
    is_ours = type(weight) in PLAIN or isinstance(weight, FrozenWeight)
    return not is_ours and _overrides_operations(type(weight))
