"""DDP and DataParallel copy a model by joining its parameters in one flat buffer, in C++.

Neither has a hook for a tensor subclass. So the two functions that start those copies are extended
here, to pass a packed weight's parts in its place. They do not change for other tensors.
"""

from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed import utils
from torch.nn.parallel import comm


def _parts(tensor: Any) -> list[Tensor]:
    """Not every back end sends 8-bit floats, so those go as bytes."""
    if not hasattr(tensor, "_with_tensors"):
        return [tensor]
    return [t.view(torch.uint8) if t.element_size() == 1 else t for t in tensor._tensors()]


@cache
def teach_replication() -> None:
    """The first packed weight calls this."""
    synchronize, broadcast = utils._sync_params_and_buffers, comm.broadcast_coalesced

    @wraps(synchronize)
    def synchronize_parts(group: Any, tensors: list[Tensor], *rest: Any, **options: Any) -> None:
        synchronize(group, [part for t in tensors for part in _parts(t)], *rest, **options)

    @wraps(broadcast)
    def broadcast_parts(tensors: Sequence[Any], *rest: Any, **options: Any) -> list[list[Tensor]]:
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
