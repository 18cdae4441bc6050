"""expert_mlp across the ranks of a group.

A row travels with its routing: weights, and then expert ids plus one, all as floats, so that one
collective carries both, and a padding row's zeros name no expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._experts import layer as _layer
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation
from tokenyard._experts.arguments import (
    FLOATS,
    autocast_dtype,
    check_ahead,
    converted,
    layer_arguments,
)
from tokenyard._experts.lora import LoRA
from tokenyard._ops.movement import combine, dispatch, dispatch_slots
from tokenyard._ops.plan import MAX_EXPERTS, Plan, Priority, plan, plan_from_mask, seating
from tokenyard._runtime import checks
from tokenyard.distributed._exchange import (
    Terms,
    Trip,
    compares_arguments,
    exchange,
    no_numbers,
    process_group,
    report_failure,
    swap_numbers,
)

_OP = "distributed.expert_mlp"
_EXPERTS_OWN = ("w_up", "w_down", "b_up", "b_down", "up_a", "up_b", "down_a", "down_b")


class _Shipment(NamedTuple):
    planned: Plan
    """From this rank's tokens to the rows that it sends."""
    routing: Tensor
    trip: Trip
    wanted: list[bool]
    """Whether any rank needs gradients to travel: of the rows, the routing and the results."""
    slots_received: int | None = None


def _cut(planned: Plan, num_rows: int) -> Plan:
    """Drops padding from the end."""
    return planned._replace(sources=planned.sources[:num_rows])


def _plan_by_rank(ids: Tensor, ranks: int, local: int, wanted: list[bool]) -> tuple[Plan, Tensor]:
    """A row for each distinct pair of token and rank, and the numbers to tell each rank."""
    owners = (ids.long() // local + 1).clamp(0, ranks + 1)  # the outer two are for skipped ids
    slots = ids.new_zeros((*ids.shape[:-1], ranks + 2), dtype=torch.int32)
    slots = slots.scatter_add_(-1, owners, slots.new_ones(()).expand(ids.shape))[..., 1:-1]
    planned = plan_from_mask(slots, ids.shape[:-1].numel() * min(ids.shape[-1], ranks))
    columns = [planned.counts.long(), slots.reshape(-1, ranks).sum(0)]
    return planned, torch.stack(columns + [torch.full_like(columns[0], w) for w in wanted], 1)


def _by_rank(
    group: Any, planned: Plan, routing: Tensor, numbers: Tensor, terms: Terms
) -> _Shipment:
    sent, (received, slots_received, *flags) = swap_numbers(_OP, group, numbers, terms)
    planned = _cut(planned, sum(sent[0]))
    trip, by_any = Trip(group, sent[0], received), [any(by_rank) for by_rank in flags]
    return _Shipment(
        planned, dispatch(routing.mT.flatten(-2), planned), trip, by_any, sum(slots_received)
    )


def _by_expert(
    group: Any, planned: Plan, routing: Tensor, wants_grad: bool, terms: Terms
) -> _Shipment:
    """A row for each seat."""
    if compares_arguments(group, routing.device, terms.capacity):
        swap_numbers(_OP, group, no_numbers(group, routing.device), terms)
    # Another rank may want more than this one. A compiled graph can serve only its own inputs.
    wanted = [not torch.compiler.is_compiling() and wants_grad] * 3
    rows = dispatch_slots(routing.view(-1, 2), planned.rows, planned.sources)
    return _Shipment(planned, rows, Trip(group), wanted)


def _local_routing(
    ids: Tensor, w_down: Tensor, dtype: torch.dtype, slots: int | None
) -> Tensor | Plan:
    """Most slots that arrive are other ranks', so the buffer is cut to this one's."""
    if slots is None or (not torch.is_grad_enabled() and _layer.is_streamed(ids, w_down, dtype)):
        return ids
    return _cut(plan(ids, w_down.shape[0]), slots)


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
) -> Tensor:
    """`tokenyard.expert_mlp`, where rank r of `group` holds the r-th block of experts.

    Every rank must call it, and later run its backward pass, even with no tokens. An expert's
    gradient is the sum over all ranks' tokens.

    Args:
        x: this rank's tokens `[..., H]`. Their number may differ between ranks.
        expert_ids: `[..., k]` ids among all E experts. One outside `[0, E)` is skipped.
        weights, activation, add: as in `tokenyard.expert_mlp`.
        w_up, w_down, b_up, b_down, lora_up, lora_down: likewise, for this rank's `E / group.size()` experts.
        group: a `torch.distributed` process group, or a DeviceMesh of one dimension.
        capacity: the most slots that one rank sends to one expert, the same on all ranks. Buffers
            of a fixed size then travel. With None nothing is dropped, a token travels once to each
            rank that it needs, and the call waits for the device, once, to learn the sizes.
        priority: which slots a capacity keeps, as in `tokenyard.plan`.

    Returns:
        x's shape and dtype.
    """
    if capacity is None and torch.compiler.is_compiling():  # each call has sizes of its own
        eager: Callable[..., Tensor] = torch.compiler.disable(expert_mlp)
        options = dict(group=group, b_up=b_up, b_down=b_down, add=add, priority=priority)
        return eager(
            x,
            expert_ids,
            weights,
            w_up,
            w_down,
            activation,
            **options,
            lora_up=lora_up,
            lora_down=lora_down,
        )
    group = process_group(_OP, group)
    ranks = int(group.size())
    try:
        checks.tensor(_OP, "expert_ids", expert_ids)
        given = layer_arguments(
            x, expert_ids, weights, w_up, w_down, activation, b_up, b_down, add, lora_up, lora_down
        )
        if expert_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{_OP}: expert_ids has dtype {expert_ids.dtype}, but must be int32 or int64"
            )
        check_ahead(given, isinstance(activation, Activation))
        given = converted(given, autocast_dtype(x))
        tokens, experts_own = given.x, [getattr(given, name) for name in _EXPERTS_OWN]
        local = w_up.shape[0]
        experts = checks.integer(_OP, "the number of experts", local * ranks, 1, MAX_EXPERTS)
        wide = torch.promote_types(tokens.dtype, torch.float32)
        routing = torch.stack([weights.to(wide), expert_ids.clamp(-1, experts).to(wide) + 1], -1)
        wanted = [
            _layer.wants_grad(some) for some in [(x,), (weights,), (x, weights, *experts_own)]
        ]
        limit = -1 if capacity is None else checks.integer(_OP, "capacity", capacity)
        terms = Terms(local, x.shape[-1], FLOATS.index(tokens.dtype), expert_ids.shape[-1], limit)
        if seating(_OP, priority)[1] is not None:
            checks.like(_OP, "priority", priority, expert_ids.shape, "expert_ids", expert_ids)
        if capacity is None:
            planned, numbers = _plan_by_rank(expert_ids, ranks, local, wanted)
        else:
            planned = plan(expert_ids, experts, capacity=capacity, priority=priority)
    except Exception:
        report_failure(group, capacity, w_up, x)
        raise
    if capacity is None:
        ship = _by_rank(group, planned, routing, numbers, terms)
    else:
        ship = _by_expert(group, planned, routing, any(wanted) or _layer.wants_grad((add,)), terms)

    rows, routing, add, *experts_own = exchange(
        ship.trip,
        [dispatch(tokens, ship.planned), ship.routing],
        ship.wanted[:2],
        [add, *experts_own],
    )
    given = given._replace(**dict(zip(_EXPERTS_OWN, experts_own, strict=True)))
    lora_up, lora_down = given.loras()
    k = routing.shape[1] // 2
    ids = routing[:, k:].detach().int() - (group.rank() * local + 1)
    here = _local_routing(ids, given.w_down, tokens.dtype, ship.slots_received)
    sums = _layer.expert_mlp(
        rows,
        here,
        routing[:, :k],
        given.w_up,
        given.w_down,
        activation,
        b_up=given.b_up,
        b_down=given.b_down,
        lora_up=lora_up,
        lora_down=lora_down,
    )
    sums, add = exchange(ship.trip.back(), [sums], ship.wanted[2:], [add])
    early, late = (add, None) if tokens.dtype == x.dtype else (None, add)
    return _layer.with_late_addend(x, combine(sums, ship.planned, add=early), late)
