"""Keeps the rest of PyTorch from taking a rank's block of experts for a copy of the others'."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

EXPERT_WEIGHTS = ("w_up", "w_down")


def as_shard(block: Tensor, group: Any) -> Tensor:
    """A DTensor over the same memory. Of plain tensors, a checkpoint keeps one rank's only."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard  # which is slow to import

    mesh = DeviceMesh.from_group(group, "cpu" if block.is_meta else block.device.type)
    return DTensor.from_local(block, mesh, [Shard(0)], run_check=False)


def own_block(value: Any, group: Any, num_experts: int) -> Any:
    """This rank's experts, from a DTensor, from all the experts or from just its own."""
    from torch.distributed.tensor import DTensor

    if isinstance(value, DTensor):
        value = value.to_local()
    if isinstance(value, Tensor) and value.shape[:1] == (num_experts,) and group.size() > 1:
        return value.chunk(group.size())[group.rank()].clone()
    return value


def refuse_averaging(group: Any) -> None:
    """Raises inside a DistributedDataParallel that spans the group and leaves nothing out."""
    wrapper = getattr(DistributedDataParallel, "_active_ddp_module", None)
    if wrapper is None or wrapper.parameters_to_ignore:
        return
    ours, theirs = (set(dist.get_process_group_ranks(g)) for g in (group, wrapper.process_group))
    if len(ours & theirs) > 1:
        raise ValueError(
            "MoE: DistributedDataParallel has overwritten this rank's experts with another's, and "
            "would average them. Wrap the model with tokenyard.distributed.data_parallel instead."
        )
