"""An ExpertCache runs frozen experts that lie in host memory."""

import sys
import weakref

import torch
from torch import Tensor

from tokenyard._cache.host import copy_to_host
from tokenyard._cache.weight import Home, OffloadedWeight
from tokenyard._experts.path import is_foreign
from tokenyard._formats.frozen import is_packed, parts_of
from tokenyard._formats.replication import teach_replication
from tokenyard._formats.weight import DTYPES
from tokenyard._runtime import checks
from tokenyard._runtime.library import translating
from tokenyard._runtime.operator import bare_operator

_open, _close, _pin, _offload, _fetched_bytes = map(
    bare_operator, ("open_cache", "close_cache", "pin", "offload", "fetched_bytes")
)


def _check_weight(name: str, weight: Tensor) -> None:
    op = "offload"
    checks.dimensions(op, name, weight, "E", "out", "in")
    if isinstance(weight, OffloadedWeight):
        raise ValueError(f"{op}: {name} is offloaded already")
    if is_foreign(weight) or hasattr(weight, "_local_tensor"):
        raise checks.wrong_type(op, name, weight, "a plain tensor or a QuantizedWeight")
    checks.one_of(op, f"{name}'s dtype", weight.dtype, DTYPES)
    parts_of(weight, f"{op}: {name}")
    if weight.is_meta or weight.numel() == 0:
        raise ValueError(f"{op}: {name} holds no values")
    if weight.requires_grad and not is_packed(weight):
        raise ValueError(
            f"{op}: {name} requires a gradient, but its {weight.nbytes} bytes would be frozen. "
            "Call .requires_grad_(False) on it, and train a LoRA instead."
        )


class ExpertCache:
    """This keeps the most used experts of many layers on a device, and the rest in host memory.

    The device does all the arithmetic, so results and gradients have the bits of resident layers.
    No call waits for it. Both memories are freed once the cache and all its weights are dropped.

    Args:
        num_bytes: all the device memory that its layers will hold. It must exceed one layer, and
            two to copy the next layer while a large batch runs.
        device: where the layers run.

    >>> cache = ExpertCache(1 << 20, "cpu")
    >>> w_up, w_down = cache.offload(torch.randn(4, 24, 16), torch.randn(4, 16, 12))
    >>> x, ids, weights = torch.randn(1, 16), torch.tensor([[2]]), torch.ones(1, 1)
    >>> tokenyard.expert_mlp(x, ids, weights, w_up, w_down).shape, cache.fetched_bytes()
    (torch.Size([1, 16]), 2304)
    """

    def __init__(self, num_bytes: int, device: torch.device | str | int) -> None:
        num_bytes = checks.integer("ExpertCache", "num_bytes", num_bytes, 1, sys.maxsize)
        device = torch.device(device)
        checks.one_of("ExpertCache", "the device's type", device.type, ("cuda", "cpu"))
        teach_replication()
        self._memory = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        translating(_open, self._memory)
        weakref.finalize(self, _close, self._memory).atexit = False

    @property
    def device(self) -> torch.device:
        return self._memory.device

    def offload(self, w_up: Tensor, w_down: Tensor) -> tuple[Tensor, Tensor]:
        """Copies one layer to pinned host memory, and gives weights that stand for it.

        They report the cache's device, and `.clone()` makes one an ordinary weight again. Offload
        the layers in the order in which they run, and before capturing a CUDA graph.

        Args:
            w_up: as in `expert_mlp`: dense or packed, frozen, and on any device.
            w_down: likewise.
        """
        _check_weight("w_up", w_up)
        _check_weight("w_down", w_down)
        if len(w_up) != len(w_down):
            raise ValueError(f"offload: w_up has {len(w_up)} experts, but w_down {len(w_down)}")
        memory = self._memory
        with torch.inference_mode(False), torch.no_grad():
            host = copy_to_host((w_up, w_down), will_pin=memory.is_cuda)
            tickets = [
                memory.new_zeros(1).as_strided(weight.shape, (0, 0, 0)) for weight in host.weights
            ]
            translating(_pin, memory, host.memory)
            operands = [part for weight in host.weights for part in parts_of(weight, "offload")]
            translating(_offload, memory, *operands, *tickets)
            for ticket, weight in zip(tickets, host.weights, strict=True):
                vars(ticket.untyped_storage())["home"] = Home(self, weight, host.memory)
            up, down = (
                OffloadedWeight(ticket, weight.dtype, is_packed(weight))
                for ticket, weight in zip(tickets, host.weights, strict=True)
            )
        for offloaded in up, down:  # Compiled CUDA graphs would copy an input that is not static.
            vars(offloaded)["_dynamo_static_input_type"] = "unguarded"
        return up, down

    def fetched_bytes(self) -> int:
        """Counts the bytes that have come from host memory so far. It waits for the device."""
        return int(translating(_fetched_bytes, self._memory))

    def __repr__(self) -> str:
        return f"ExpertCache({self._memory.nbytes}, {str(self.device)!r})"

    def __reduce__(self) -> str:
        raise TypeError("an ExpertCache cannot be pickled or copied, though its weights can")
