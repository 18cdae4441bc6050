"""DDP and DataParallel copy a model by joining its parameters in one flat buffer, in C++.

Neither has a hook for a tensor subclass. So the two functions that start those copies are extended
here, to pass a packed weight's parts in its place. Offloaded weights are only compared. They do not
change for other tensors.
"""

from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed import utils
from torch.nn.parallel import comm


def _is_offloaded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_fingerprint")


def _parts(tensor: Any) -> list[Tensor]:
    """Not every back end sends 8-bit floats, so those go as bytes."""
    if not hasattr(tensor, "_with_tensors"):
        return [tensor]
    return [t.view(torch.uint8) if t.element_size() == 1 else t for t in tensor._tensors()]


@cache
def teach_replication() -> None:
    """The first packed weight or cache calls this."""
    synchronize, broadcast = utils._sync_params_and_buffers, comm.broadcast_coalesced

    @wraps(synchronize)
    def synchronize_parts(group: Any, tensors: list[Any], *rest: Any, **options: Any) -> None:
        own = [t._fingerprint() for t in tensors if _is_offloaded(t)]
        firsts = [fingerprint.clone() for fingerprint in own]
        parts = [part for t in tensors if not _is_offloaded(t) for part in _parts(t)]
        synchronize(group, parts + firsts, *rest, **options)
        if not all(map(torch.equal, own, firsts)):
            raise ValueError("offloaded experts are frozen, so all ranks must load the same ones")

    @wraps(broadcast)
    def broadcast_parts(tensors: Sequence[Any], *rest: Any, **options: Any) -> list[list[Tensor]]:
        if any(map(_is_offloaded, tensors)):
            raise TypeError(
                "DataParallel cannot copy offloaded experts to another GPU. Start a process for "
                "each GPU with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
            )
        copies = broadcast([part for t in tensors for part in _parts(t)], *rest, **options)
        return [
            [
                t._with_tensors(parts) if hasattr(t, "_with_tensors") else next(parts)
                for t in tensors
            ]
            for parts in map(iter, copies)
        ]

    utils._sync_params_and_buffers = synchronize_parts  # type: ignore[assignment]
    comm.broadcast_coalesced = broadcast_parts
