"""This copies a layer into host memory of our own. Torch would round pinned memory's size up."""

import contextlib
import mmap
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard._experts.gradients import is_transposed
from tokenyard._formats.gathering import aligned_bytes
from tokenyard._formats.weight import QuantizedWeight


class HostLayer(NamedTuple):
    memory: Tensor
    """These are all its bytes."""
    weights: list[Tensor]


def _available_bytes() -> int:
    (kilobytes,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return int(kilobytes) << 10


def check_room(op: str, num_bytes: int) -> None:
    """Linux would grant more than it has, and later kill the process."""
    if num_bytes > (available := _available_bytes()):
        raise MemoryError(
            f"{op}: the weights need {num_bytes} bytes of host memory, but {available} are "
            "available. Free some, or pack the experts in fewer bits."
        )


def _parts(weight: Tensor) -> list[Tensor]:
    """A dense weight keeps its layout, on which the order of its sums depends."""
    if isinstance(weight, QuantizedWeight):
        return weight._tensors()
    return [weight.mT if is_transposed(weight) else weight]


def copy_to_host(weights: Sequence[Tensor], *, will_pin: bool) -> HostLayer:
    size = sum(aligned_bytes(part) for w in weights for part in _parts(w))
    check_room("ExpertCache", size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Huge pages are quicker to pin, but optional in Linux.
        pages.madvise(mmap.MADV_HUGEPAGE)
    if will_pin:  # A data loader's workers would each get a copy of pinned pages.
        pages.madvise(mmap.MADV_DONTFORK)
    start = 0

    def copied(part: Tensor) -> Tensor:
        """Each has a storage of its own, as safetensors demands."""
        nonlocal start
        place = torch.frombuffer(pages, dtype=part.dtype, count=part.numel(), offset=start)
        start += aligned_bytes(part)
        return place.view(part.shape).copy_(part)

    def whole(weight: Tensor) -> Tensor:
        parts = [copied(part) for part in _parts(weight)]
        if isinstance(weight, QuantizedWeight):
            return weight._with_tensors(parts)
        return parts[0].mT if is_transposed(weight) else parts[0]

    return HostLayer(torch.frombuffer(pages, dtype=torch.uint8), [whole(w) for w in weights])
