"""This is expert parallelism inside FSDP2, on a device mesh."""

import dataclasses
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module, Parameter

from tokenyard._formats.weight import QuantizedWeight
from tokenyard._runtime import checks
from tokenyard.distributed._gradients import Divisor
from tokenyard.distributed._shards import EXPERT_WEIGHTS, HoldsExperts, is_dtensor

_OP = "distributed.fully_shard"
_Modules = TypeVar("_Modules", bound=Module | list[Module])


def _expert_ranks(mesh: Any, expert_dim: str) -> int:
    if not isinstance(mesh, DeviceMesh):
        raise checks.wrong_type(_OP, "mesh", mesh, "a DeviceMesh")
    names = mesh.mesh_dim_names or ()
    if expert_dim not in names:
        raise ValueError(f"{_OP}: expert_dim is {expert_dim!r}, but the mesh's names are {names}")
    if expert_dim != names[-1]:  # DTensor cannot reduce over dimensions that are out of order
        raise ValueError(f"{_OP}: expert_dim is {expert_dim!r}, but must be the last of {names}")
    return mesh.size(-1)


def _even_dim(weight: Tensor, expert_ranks: int, shards: int) -> int | None:
    """Finds the first dimension of a rank's experts that FSDP2 can cut into equal shards."""
    sizes: tuple[int, ...] = len(weight) // expert_ranks, *weight.shape[1:]
    sizes = sizes[:1] if isinstance(weight, QuantizedWeight) else sizes
    return next((dim for dim, size in enumerate(sizes) if size % shards == 0), None)


def _layers_to_split(roots: list[Module], mesh: Any, ranks: int, ignored: set[Any]) -> list[Any]:
    """Finds those that no earlier call has split. It changes nothing, so a refusal is harmless."""
    layers: dict[Any, str] = {
        layer: name
        for root in roots
        for name, layer in root.named_modules()
        if isinstance(layer, HoldsExperts) and layer._mesh_group is None
    }
    seen = set(ignored)
    for layer, name in layers.items():
        if not name:
            raise ValueError(
                f"{_OP}: an MoE's experts and its router lie on different meshes, and FSDP2 gives "
                "a module only one. Pass the block that holds the layer."
            )
        if layer.group is not None:
            raise ValueError(f"{_OP}: {name} already has a group. Build it without group=.")
        if layer.num_experts % ranks != 0:
            raise ValueError(
                f"{_OP}: {name} has {layer.num_experts} experts, which do not divide by the "
                f"{ranks} ranks of expert_dim"
            )
        for key in EXPERT_WEIGHTS:
            weight, shards = getattr(layer, key), mesh.size() // ranks
            if is_dtensor(weight) or weight in seen:
                raise ValueError(f"{_OP}: {name}.{key} is already sharded, tied or ignored")
            if _even_dim(weight, ranks, shards) is None:
                raise ValueError(
                    f"{_OP}: no dimension of a rank's part of {name}.{key} divides by the {shards} "
                    "ranks that would shard it. A packed weight is cut only between experts."
                )
            seen.add(weight)
    return list(layers)


def _flat(mesh: Any) -> Any:
    return mesh if mesh.ndim == 1 else mesh._flatten()


@cache
def _with_outer_dimension(mesh: Any, group: Any) -> Any:
    """FSDP2 still casts experts that it does not shard, so it needs a dimension of one rank.

    That makes process groups, so it is done once. `group` tells apart meshes that compare equal.
    """
    (name,) = mesh.mesh_dim_names
    return mesh._unflatten(0, (1, mesh.size()), (f"not_{name}", name))


def _follow_divide_factor(owner: Any, layer: Any, divisor: Divisor, shards: int) -> None:
    """Gives the experts the factor that is set on their layer, or else on the module around it.

    The layer's own FSDP2 never gets a factor. It averages over its `shards`, and `divisor` does the
    rest. That also avoids PreMulSum, which gloo lacks.
    """
    set_for_owner, is_own = owner.set_gradient_divide_factor, False

    def set_on_layer(factor: float) -> None:
        nonlocal is_own
        is_own, divisor.value = True, factor / shards

    def set_on_owner(factor: float) -> None:
        set_for_owner(factor)
        if not is_own:
            divisor.value = factor / shards

    layer.set_gradient_divide_factor, owner.set_gradient_divide_factor = set_on_layer, set_on_owner


def _split(owner: Module, layer: Any, mesh: Any, expert_dim: str, options: dict[str, Any]) -> None:
    """Makes the layer an FSDP2 module of its experts alone. `owner` holds its other weights."""
    from torch.distributed import fsdp
    from torch.distributed.tensor import Shard, distribute_tensor

    experts, shards = mesh[expert_dim], _flat(mesh[mesh.mesh_dim_names[:-1]])
    dense = set(layer.parameters()) - {getattr(layer, key) for key in EXPERT_WEIGHTS}
    for key in EXPERT_WEIGHTS:
        whole = getattr(layer, key)
        split = distribute_tensor(whole.detach(), experts, [Shard(0)], src_data_rank=None)
        setattr(layer, key, Parameter(split, whole.requires_grad))
    layer._mesh_group = experts.get_group()

    def placement(weight: Parameter) -> Shard:
        return Shard(_even_dim(weight, experts.size(), shards.size()) or 0)

    own = {**options, "ignored_params": dense, "shard_placement_fn": placement}
    # Casting inputs and outputs is for the module that it was given for.
    if "mp_policy" in options:
        own["mp_policy"] = dataclasses.replace(
            options["mp_policy"], output_dtype=None, cast_forward_inputs=False
        )
    # It is a number of ranks of the whole mesh.
    if type(options.get("reshard_after_forward")) is int:
        own["reshard_after_forward"] = True
    fsdp.fully_shard(layer, mesh=shards, **own)
    layer._mesh_divisor = Divisor(experts.size())
    _follow_divide_factor(owner, layer, layer._mesh_divisor, shards.size())


def fully_shard(module: _Modules, *, mesh: Any, expert_dim: str = "ep", **options: Any) -> _Modules:
    """Runs `torch.distributed.fsdp.fully_shard`, and splits the experts of each `nn.MoE` inside.

    Call it on each block and then on the root. Every rank has data of its own, and gradients are
    those of the mean of the ranks' losses. `set_gradient_divide_factor` holds for the experts too.

    Args:
        module: a module, or a list of them, whose layers were built without `group`.
        mesh: a DeviceMesh with named dimensions. All but the experts is sharded over all of it.
        expert_dim: the last dimension. Experts are split over it, and tokens travel along it. FSDP2
            shards each rank's experts over the other dimensions.
        options: for torch's `fully_shard`. `shard_placement_fn` is not asked about the experts.

    Returns:
        `module`, which is changed in place.
    """
    from torch.distributed import fsdp

    roots: list[Module] = module if isinstance(module, list) else [module]
    if not all(isinstance(root, torch.nn.Module) for root in roots):
        raise checks.wrong_type(_OP, "module", module, "a Module or a list of them")
    ignored = set(options.pop("ignored_params", None) or ())
    ranks = _expert_ranks(mesh, expert_dim)
    layers = _layers_to_split(roots, mesh, ranks, ignored)
    # The outer module goes first, because FSDP2 does not look inside a layer that it has wrapped.
    ignored.update(getattr(layer, key) for layer in layers for key in EXPERT_WEIGHTS)
    fsdp.fully_shard(cast(Module, module), mesh=_flat(mesh), ignored_params=ignored, **options)
    if layers and mesh.ndim == 1:
        mesh = _with_outer_dimension(mesh, mesh.get_group())
    for layer in layers:
        owner = next(root for root in roots if layer in root.modules())
        _split(owner, layer, mesh, expert_dim, options)
    return module
