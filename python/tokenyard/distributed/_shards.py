"""Keeps the rest of PyTorch from taking a rank's block of experts for a copy of the others'."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

EXPERT_WEIGHTS = ("w_up", "w_down")


class HoldsExperts:
    """This module's `EXPERT_WEIGHTS` are split over its `group`, if it has one."""

    group: Any
    num_experts: int
    _mesh_group: Any = None
    """The ranks that `fully_shard` has split them over instead, as DTensors."""
    _mesh_divisor: Any = None
    """On a mesh, this hook divides the gradients of the weights that FSDP2 has gathered."""


# A layer's parameters can be replaced at any time, so they are found through their layers.
_grouped_layers: WeakSet[HoldsExperts] = WeakSet()


def remember_grouped(layer: HoldsExperts) -> None:
    _grouped_layers.add(layer)


def layers_by_weight() -> dict[int, HoldsExperts]:
    """Maps the `id` of each parameter that is split over a group to its layer."""
    return {
        id(getattr(layer, name, None)): layer
        for layer in _grouped_layers
        if layer.group is not None
        for name in EXPERT_WEIGHTS
    }


def is_dtensor(value: object) -> bool:
    """Tells without importing DTensor, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def split_weights(model: Module) -> Iterator[tuple[str, Parameter, HoldsExperts]]:
    """Gives the parameters that differ between ranks, each with its name and its layer."""
    owners = layers_by_weight()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in owners:
            yield name, parameter, owners[id(parameter)]


def local_part(tensor: Any) -> tuple[Tensor, tuple[slice, ...]]:
    """Gives what this rank holds of a tensor or a DTensor, and where that lies in the whole."""
    if not is_dtensor(tensor):
        return tensor, tuple(slice(0, size) for size in tensor.shape)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tensor.to_local(), tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))


def as_shard(block: Tensor, group: Any) -> Tensor:
    """Makes a DTensor over the same memory. Of plain tensors, a checkpoint keeps one rank's."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = DeviceMesh.from_group(group, "cpu" if block.is_meta else block.device.type)
    return DTensor.from_local(block, mesh, [Shard(0)], run_check=False)


def own_block(value: Any, group: Any, num_experts: int) -> Any:
    """This rank's experts, from a DTensor, from all the experts or from just its own."""
    rank, size = group.rank(), group.size()
    own = slice(rank * num_experts // size, (rank + 1) * num_experts // size)
    if is_dtensor(value) and value.shape[:1] == (num_experts,):
        value, (held, *_) = local_part(value)  # A saved DTensor remembers the rank that saved it.
        if held == own:
            return value
        if held != slice(0, num_experts):
            raise ValueError(
                f"MoE: this state holds experts {held.start} to {held.stop - 1}, but this rank "
                f"needs {own.start} to {own.stop - 1}. torch.save keeps one rank's experts only. "
                "Use torch.distributed.checkpoint, or gather them with full_tensor() to save them."
            )
    if isinstance(value, Tensor) and value.shape[:1] == (num_experts,) and size > 1:
        return value[own].clone()
    return value


def _spans(group: Any, ranks: list[int]) -> bool:
    return len(set(dist.get_process_group_ranks(group)) & set(ranks)) > 1


def refuse_sharding(name: str, weight: Any, group: Any) -> None:
    """Raises for a DTensor whose mesh holds several ranks of the group."""
    if is_dtensor(weight) and _spans(group, weight.device_mesh.mesh.flatten().tolist()):
        raise ValueError(
            f"MoE: {name} holds this rank's own experts, and sharding it over the same ranks would "
            "mix them with the others'. Build the layer without group= to use "
            "tokenyard.distributed.fully_shard, or wrap the model with "
            "tokenyard.distributed.data_parallel instead."
        )


def ddp_names(name: str) -> tuple[str, ...]:
    """DistributedDataParallel also looks for a top-level parameter under a leading dot."""
    return (name,) if "." in name else (name, f".{name}")


def _refuse_averaging(wrapper: Module, attribute: str, model: Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or attribute != "module" or model is None:
        return
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    for name, _, layer in split_weights(model):
        is_ignored = wrapper.parameters_to_ignore.issuperset(ddp_names(name))
        if not is_ignored and _spans(layer.group, ranks):
            raise ValueError(
                f"MoE: DistributedDataParallel would overwrite this rank's experts in {name} with "
                "another's, and average them. Wrap the model with "
                "tokenyard.distributed.data_parallel instead."
            )


@cache
def watch_for_averaging() -> None:
    """From now on, DistributedDataParallel refuses such a model before it broadcasts."""
    register_module_module_registration_hook(_refuse_averaging)
