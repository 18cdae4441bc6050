"""This runs `expert_mlp` across the ranks of a group.

The slots of this rank's own experts stay here, and are computed while the other rows travel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tokenyard._experts import layer as _layer
from tokenyard._experts.activation import SWIGLU, AnyActivation
from tokenyard._experts.arguments import FLOATS, Layer, Linear, autocast_dtype
from tokenyard._experts.lora import LoRA
from tokenyard._ops.movement import combine, dispatch
from tokenyard._ops.plan import MAX_EXPERTS, Priority, plan, split_priority
from tokenyard._runtime import checks
from tokenyard.distributed._all_to_all import AsyncAllToAll
from tokenyard.distributed._exchange import Settings, process_group, report_failure
from tokenyard.distributed._modes import OP, Dropless, WithCapacity, cut


class Deferred(NamedTuple):
    """This `add` is computed while the rows travel."""

    compute: Callable[[], Tensor]
    inputs: tuple[Tensor | None, ...]


def _check(layer: Layer, ids: Any, ranks: int, priority: Priority) -> None:
    checks.tensor(OP, "expert_ids", ids)
    layer.check_types()
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{OP}: expert_ids has dtype {ids.dtype}, but must be int32 or int64")
    _layer.check_layer(layer)
    checks.integer(OP, "the number of experts", len(layer.up.weight) * ranks, 1, MAX_EXPERTS)
    if split_priority(OP, priority)[1] is not None:
        checks.like(OP, "priority", priority, ids.shape, "expert_ids", ids)


def _run_local(layer: Layer, ids: Tensor, slots: int | None) -> Tensor:
    """Most of the ids may be other ranks', so the rows are cut to this one's `slots`."""
    planned = None if slots is None else cut(plan(ids, layer.up.weight.shape[0]), slots)
    return _layer.run(layer._replace(ids=ids, plan=planned))


def run(
    given: Layer,
    group: Any,
    capacity: int | None,
    priority: Priority,
    deferred: Deferred | None = None,
) -> Tensor:
    """`given` has this rank's tokens and experts, and ids among all ranks' experts."""
    if capacity is None and torch.compiler.is_compiling():  # Each call has sizes of its own.
        eager: Callable[..., Tensor] = torch.compiler.disable(run)
        return eager(given, group, capacity, priority, deferred)
    x, ranks = given.x, int(group.size())
    mode: Dropless | WithCapacity
    try:
        _check(given, given.ids, ranks, priority)
        layer, local = given.to(autocast_dtype(x)), given.up.weight.shape[0]
        first, ids = group.rank() * local, cast(Tensor, given.ids).clamp(-1, local * ranks)
        wide = torch.promote_types(layer.x.dtype, torch.float32)
        routing = torch.stack([layer.weights.to(wide), ids.to(wide) + 1], -1)
        limit = -1 if capacity is None else checks.integer(OP, "capacity", capacity)
        settings = Settings(local, x.shape[-1], FLOATS.index(layer.x.dtype), ids.shape[-1], limit)
        if ranks > 1 and capacity is None:
            inputs = (x,), (layer.weights,), layer._replace(add=None).tensors()
            mode = Dropless(group, ids, settings, [_layer.wants_grad(some) for some in inputs])
        elif ranks > 1:
            trains = _layer.wants_grad(layer.tensors() + (deferred.inputs if deferred else ()))
            mode = WithCapacity(group, ids, settings, priority, trains)
    except Exception:
        report_failure(group, capacity, given.up.weight, x)
        raise

    def run_own(slots: int | None) -> tuple[Tensor, Tensor | None]:
        """Gives the sums of this rank's own slots, and any `add` that is too wide to join them."""
        add = deferred.compute() if deferred else given.add
        early, late = (add, None) if layer.x.dtype == x.dtype else (None, add)
        if capacity is None:
            return _run_local(layer._replace(add=early), ids - first, slots), late
        kept = plan(ids - first, local, capacity=capacity, priority=priority)
        return _layer.run(layer._replace(add=early, ids=None, plan=kept)), late

    if ranks == 1:
        return _layer.finish(x, *run_own(None))
    sent = mode.outgoing(routing)
    outward = AsyncAllToAll(
        sent.splits, [dispatch(layer.x, sent.planned), sent.routing], sent.wanted[:2]
    )
    rows, routing, own, late = outward.wait(*run_own(sent.slots_kept))
    k = routing.shape[1] // 2
    arrived = layer._replace(x=rows, weights=routing[:, :k], add=None)
    sums = _run_local(arrived, routing[:, k:].detach().int() - (first + 1), sent.slots_received)
    sums, own, late = AsyncAllToAll(sent.splits.reversed(), [sums], sent.wanted[2:]).wait(own, late)
    return _layer.finish(x, combine(sums, sent.planned, add=own), late)


def expert_mlp(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: AnyActivation = SWIGLU,
    *,
    group: Any,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    add: Tensor | None = None,
    capacity: int | None = None,
    priority: Priority = "token",
    lora_up: LoRA | None = None,
    lora_down: LoRA | None = None,
    allow_fp8: bool = False,
) -> Tensor:
    """Runs `tokenyard.expert_mlp`, where rank r of `group` holds the r-th block of experts.

    Every rank must call it, and later run its backward pass, even with no tokens. An expert's
    gradient is the sum over all ranks' tokens.

    Args:
        x: this rank's tokens `[..., H]`. Their number may differ between ranks.
        expert_ids: `[..., k]` ids among all E experts. One outside `[0, E)` is skipped.
        weights, activation, add, allow_fp8: as in `tokenyard.expert_mlp`.
        w_up, w_down, b_up, b_down, lora_up, lora_down: likewise, for this rank's
            `E / group.size()` experts.
        group: a `torch.distributed` process group, or a DeviceMesh of one dimension.
        capacity: the most slots that one rank sends to one expert, the same on all ranks. Buffers
            of a fixed size then travel. With None nothing is dropped, a token travels once to each
            rank that it needs, and the call waits for the device, once, to learn the sizes.
        priority: which slots a capacity keeps, as in `tokenyard.plan`.

    Returns:
        x's shape and dtype.
    """
    up, down = Linear(w_up, b_up, lora_up), Linear(w_down, b_down, lora_down)
    layer = Layer(x, weights, up, down, activation, add, expert_ids, allow_fp8=allow_fp8)
    return run(layer, process_group(OP, group), capacity, priority)
