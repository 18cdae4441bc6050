"""These put a packed weight's parts in the forms that FSDP2 can gather."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256


def aligned_bytes(part: Tensor) -> int:
    """A part takes so much of a buffer, so that any kernel can read the next one."""
    return part.nbytes + -part.nbytes % _ALIGNMENT


def joined(parts: Sequence[Tensor]) -> Tensor:
    """On a single rank, the FSDP2 of torch 2.11 hands back only the first of its inputs."""
    size = sum(map(aligned_bytes, parts))
    flat = parts[0].new_empty(size, dtype=torch.uint8)
    for place, part in zip(parted(flat, parts), parts, strict=True):
        place.copy_(part)
    return flat


def parted(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Gives views of what `joined` made."""
    views, start = [], 0
    for part in like:
        views.append(flat[start : start + part.nbytes].view(part.dtype).view(part.shape))
        start += aligned_bytes(part)
    return views


def uneven_input(part: Tensor) -> Any:
    """FSDP2 takes a part of an unevenly sharded weight only in a record, which older ones lack."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    if (record := getattr(_fsdp_param, "AllGatherInput", None)) is None:
        raise ValueError(
            f"FSDP2 in torch {torch.__version__} can shard packed experts only over a number of "
            "ranks that divides their own. Use such a number, or a newer torch."
        )
    return record(part, dim=0)
