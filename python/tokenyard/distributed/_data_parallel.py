"""`data_parallel` wraps a model, and checks that the ranks' copies of its weights stay equal."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tokenyard.distributed._gradients import Divisor
from tokenyard.distributed._shards import ddp_names, is_dtensor, split_weights

# A step that differs between ranks changes nearly every value, so a small sample finds it.
_SAMPLED_PARAMETERS = 8
_SAMPLED_VALUES = 1024


def _checksum(wrapper: DistributedDataParallel) -> Tensor | None:
    """Sums the bytes of a sample of the trained parameters that all ranks hold."""
    shared = [
        parameter
        for name, parameter in wrapper.module.named_parameters()
        if parameter.requires_grad and name not in wrapper.parameters_to_ignore
        if not is_dtensor(parameter)
    ]
    sample = shared[:: -max(len(shared) // _SAMPLED_PARAMETERS, 1)]
    parts = [p.detach().reshape(-1)[:_SAMPLED_VALUES].view(torch.uint8) for p in sample]
    if not parts:
        return None
    values = torch.cat([part.to(parts[0].device) for part in parts])
    return (values * torch.arange(1, len(values) + 1, device=values.device)).sum()


class _DriftCheck:
    """This forward hook raises on all ranks once their copies of a parameter differ.

    On a GPU it reads each comparison at the next call, so that it never waits for work just queued.
    """

    def __init__(self) -> None:
        self._extremes: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _DriftCheck, ()

    @_disable_dynamo
    def __call__(self, wrapper: DistributedDataParallel, inputs: Any) -> None:
        if wrapper.device_type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        self._read()
        if (checksum := _checksum(wrapper)) is None:
            return
        extremes = torch.stack([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, wrapper.process_group)
        self._extremes = extremes.to("cpu", non_blocking=True)
        if extremes.is_cuda:
            self._arrival = torch.cuda.current_stream(extremes.device).record_event()
        else:
            self._read()

    def _read(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        extremes, self._extremes, self._arrival = self._extremes, None, None
        if extremes is not None and extremes.sum() != 0:
            raise RuntimeError(
                "data_parallel: the ranks' copies of the router or of another shared weight have "
                "drifted apart. Each rank has experts of its own, so a step must not depend on one "
                "rank's gradients alone. Use tokenyard.distributed.clip_grad_norm_ in place of "
                "torch's, and torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler in "
                "place of GradScaler."
            )


def data_parallel(model: Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)` for a model whose `nn.MoE` layers have a group.

    Their experts are neither broadcast nor averaged. From now on their gradients are divided by the
    number of ranks instead, so every gradient is that of the mean of the ranks' losses. The result
    raises RuntimeError if the ranks' other weights drift apart, as torch's own clipping makes them.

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
    if split and len(ranks) > 1:
        wrapped.register_forward_pre_hook(_DriftCheck())
        for _, parameter, _ in split:
            Divisor(len(ranks)).attach(parameter)
    return wrapped
