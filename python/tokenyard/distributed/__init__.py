"""Expert parallelism over `torch.distributed`, and what training with it needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tokenyard.distributed._expert_parallel import expert_mlp
from tokenyard.distributed._gradients import clip_grad_norm_, divide_gradients
from tokenyard.distributed._mesh import fully_shard
from tokenyard.distributed._shards import (
    HoldsExperts,
    as_shard,
    ddp_names,
    own_block,
    split_weights,
)

__all__ = ["OptimizerState", "clip_grad_norm_", "data_parallel", "expert_mlp", "fully_shard"]


def data_parallel(model: Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)` for a model whose `nn.MoE` layers have a group.

    Their experts are neither broadcast nor averaged. From now on their gradients are divided by the
    number of ranks instead, so every gradient is that of the mean of the ranks' losses.

    The layers' groups must hold the same ranks as `process_group`, which defaults to all.
    """
    ranks = dist.get_process_group_ranks(options.get("process_group") or dist.group.WORLD)
    split = list(split_weights(model))
    for name, _, layer in split:
        if (theirs := dist.get_process_group_ranks(layer.group)) != ranks:
            raise ValueError(
                f"data_parallel: {name} is split over ranks {theirs}, but the data over {ranks}"
            )
    names = [form for name, _, _ in split for form in ddp_names(name)]
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", []), *names]
    vars(model)["_ddp_params_and_buffers_to_ignore"] = ignored
    wrapped = DistributedDataParallel(model, **options)
    for _, parameter, layer in split:
        divide_gradients(parameter, layer.group)
    return wrapped


class OptimizerState:
    """An optimizer for `torch.distributed.checkpoint`, with the state of each rank's experts.

    Put it in the dict that `save` or `load` takes. The optimizer's own state dict would silently
    keep a single rank's experts.
    """

    def __init__(self, model: Module, optimizer: torch.optim.Optimizer) -> None:
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        state = get_optimizer_state_dict(self._model, self._optimizer)
        return self._with_experts(state, lambda value, layer: as_shard(value, layer.group))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        local = self._with_experts(
            state, lambda value, layer: own_block(value, layer.group, layer.num_experts)
        )
        set_optimizer_state_dict(self._model, self._optimizer, local)

    def _with_experts(
        self, state: dict[str, Any], change: Callable[[Tensor, HoldsExperts], Tensor]
    ) -> dict[str, Any]:
        """Changes the experts' tensors, apart from step counts, which all ranks share."""
        entries = dict(state["state"])
        layers = {id(parameter): layer for _, parameter, layer in split_weights(self._model)}
        for named, group in zip(state["param_groups"], self._optimizer.param_groups, strict=True):
            for name, parameter in zip(named["params"], group["params"], strict=True):
                if name in entries and (layer := layers.get(id(parameter))) is not None:
                    entries[name] = {
                        key: change(value, layer)
                        if isinstance(value, Tensor) and value.dim() > 0
                        else value
                        for key, value in entries[name].items()
                    }
        return {**state, "state": entries}
