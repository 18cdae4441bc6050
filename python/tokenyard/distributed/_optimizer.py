"""Keeps an optimiser's state of split experts from being taken for a copy of the other ranks'."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenyard.distributed._shards import (
    HoldsExperts,
    as_shard,
    is_dtensor,
    layers_by_weight,
    own_block,
)

_Change = Callable[[Tensor, HoldsExperts], Tensor]


def _split_parameters(optimizer: Optimizer) -> Iterator[tuple[int, Parameter, HoldsExperts]]:
    """Yields each split parameter with its place among all of the optimiser's, and its layer."""
    layers = layers_by_weight()
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    for place, parameter in enumerate(parameters):
        if id(parameter) in layers and not is_dtensor(parameter):
            yield place, parameter, layers[id(parameter)]


def _changed(entry: dict[str, Any], layer: HoldsExperts, change: _Change) -> dict[str, Any]:
    """Changes the tensors of one parameter's state, apart from step counts, which ranks share."""
    return {
        key: change(value, layer) if isinstance(value, Tensor) and value.dim() > 0 else value
        for key, value in entry.items()
    }


def _with_experts(optimizer: Optimizer, state: dict[str, Any], change: _Change) -> dict[str, Any]:
    keys = dict(enumerate(key for group in state["param_groups"] for key in group["params"]))
    entries = dict(state["state"])
    for place, _, layer in _split_parameters(optimizer):
        if (key := keys.get(place)) in entries:
            entries[key] = _changed(entries[key], layer, change)
    return {**state, "state": entries}


def _to_shard(value: Tensor, layer: HoldsExperts) -> Tensor:
    return value if is_dtensor(value) else as_shard(value, layer.group)


def _to_block(value: Tensor, layer: HoldsExperts) -> Tensor:
    whole = len(value) if is_dtensor(value) else layer.num_experts
    block: Tensor = own_block(value, layer.group, whole)
    return block


def _after_saving(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return _with_experts(optimizer, state, _to_shard)


def _before_loading(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return _with_experts(optimizer, state, _to_block)


def _take_over(optimizer: Optimizer, *step_arguments: Any) -> None:
    """Adds the two hooks above, and puts right any state that was loaded without them."""
    split = list(_split_parameters(optimizer))
    for _, parameter, layer in split:
        if parameter in optimizer.state:
            entry = optimizer.state[parameter]
            entry.update(_changed(entry, layer, _to_block))
    if split and _after_saving not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_after_saving)
        optimizer.register_load_state_dict_pre_hook(_before_loading)


@cache
def watch_optimizers() -> None:
    """An optimiser has no state before its first step, so each one is taken over there."""
    register_optimizer_step_pre_hook(_take_over)


class OptimizerState:
    """This gives `torch.distributed.checkpoint` an optimiser's state under the parameters' names.

    Put it in the dict that `save` or `load` takes.
    """

    def __init__(self, model: Module, optimizer: Optimizer) -> None:
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        self._optimizer = optimizer
        _take_over(optimizer)

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        return get_optimizer_state_dict(self._model, self._optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        set_optimizer_state_dict(self._model, self._optimizer, state)
