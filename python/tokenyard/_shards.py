"""A rank's block of experts as part of the whole, so that checkpoints can be cut anew."""

from typing import Any

from torch import Tensor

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
