"""expert_mlp across the ranks of a group.

A row travels with its routing: weights, and then expert ids plus one, all as floats, so that one
collective carries both, and a padding row's zeros name no expert. The slots of this rank's own
experts stay at home, and are computed meanwhile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._experts import layer as _layer
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation
from tokenyard._experts.arguments import (
    FLOATS,
    LayerArguments,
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
    compares_arguments,
    no_numbers,
    process_group,
    report_failure,
    swap_numbers,
)
from tokenyard.distributed._travel import Travel, Trip

_OP = "distributed.expert_mlp"
_EXPERTS_OWN = ("w_up", "w_down", "b_up", "b_down", "up_a", "up_b", "down_a", "down_b")


class Deferred(NamedTuple):
    """An `add` that is computed while the rows travel."""

    compute: Callable[[], Tensor]
    inputs: tuple[Tensor | None, ...]


class _Shipment(NamedTuple):
    planned: Plan
    """From this rank's tokens to the rows that it sends."""
    routing: Tensor
    trip: Trip
    wanted: list[bool]
    """Whether any rank needs gradients to travel: of the rows, the routing and the results."""
    slots_received: int | None = None
    slots_at_home: int | None = None


def _cut(planned: Plan, num_rows: int) -> Plan:
    """Drops padding from the end."""
    return planned._replace(sources=planned.sources[:num_rows])


def _plan_by_rank(ids: Tensor, group: Any, local: int, wanted: list[bool]) -> tuple[Plan, Tensor]:
    """A row for each distinct pair of token and other rank, and the numbers to tell each rank."""
    ranks = int(group.size())
    owners = (ids.long() // local + 1).clamp(0, ranks + 1)  # the outer two are for skipped ids
    slots = ids.new_zeros((*ids.shape[:-1], ranks + 2), dtype=torch.int32)
    slots = slots.scatter_add_(-1, owners, slots.new_ones(()).expand(ids.shape))[..., 1:-1]
    totals = slots.reshape(-1, ranks).sum(0)
    slots[..., group.rank()].zero_()
    planned = plan_from_mask(slots, ids.shape[:-1].numel() * min(ids.shape[-1], ranks - 1))
    flags = [torch.full_like(totals, wants) for wants in wanted]
    return planned, torch.stack([planned.counts.long(), totals, *flags], 1)


def _by_rank(
    group: Any, planned: Plan, routing: Tensor, numbers: Tensor, terms: Terms
) -> _Shipment:
    sent, (received, slots, *flags) = swap_numbers(_OP, group, numbers, terms)
    planned, at_home = _cut(planned, sum(sent[0])), slots[group.rank()]
    trip, by_any = Trip(group, sent[0], received), [any(by_rank) for by_rank in flags]
    rows = dispatch(routing.mT.flatten(-2), planned)
    return _Shipment(planned, rows, trip, by_any, sum(slots) - at_home, at_home)


def _by_expert(
    group: Any, planned: Plan, routing: Tensor, wants_grad: bool, terms: Terms
) -> _Shipment:
    """A row for each seat."""
    if compares_arguments(group, routing.device, terms.capacity):
        swap_numbers(_OP, group, no_numbers(group, routing.device), terms)
    # Another rank may want more than this one. A compiled graph can serve only its own inputs.
    wanted = [not torch.compiler.is_compiling() and wants_grad] * 3
    rows = dispatch_slots(routing.view(-1, 2), planned.rows, planned.sources)
    seats = terms.local_experts * terms.capacity
    sizes = [0 if rank == group.rank() else seats for rank in range(group.size())]
    return _Shipment(planned, rows, Trip(group, sizes, sizes), wanted)


def _among_others(own_ids: Tensor, first: int, local: int) -> Tensor:
    """Numbers the other ranks' experts, given ids that count from this rank's `first`."""
    return torch.where(
        own_ids >= local, own_ids - local + first, (own_ids + first).where(own_ids < 0, -1)
    )


def _local_routing(ids: Tensor, given: LayerArguments, slots: int | None) -> Tensor | Plan:
    """Most slots are other ranks', so the buffer is cut to this one's."""
    is_streamed = not torch.is_grad_enabled() and _layer.is_streamed(
        ids, given.w_down, given.x.dtype
    )
    return ids if slots is None or is_streamed else _cut(plan(ids, given.w_down.shape[0]), slots)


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
    deferred: Any = add if isinstance(add, Deferred) else None
    add = None if deferred else add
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
        first, ids = group.rank() * local, expert_ids.clamp(-1, experts)
        own_ids = ids - first
        wide = torch.promote_types(tokens.dtype, torch.float32)
        routing = torch.stack([weights.to(wide), ids.to(wide) + 1], -1)
        wanted = [
            _layer.wants_grad(some) for some in [(x,), (weights,), (x, weights, *experts_own)]
        ]
        limit = -1 if capacity is None else checks.integer(_OP, "capacity", capacity)
        terms = Terms(local, x.shape[-1], FLOATS.index(tokens.dtype), expert_ids.shape[-1], limit)
        if seating(_OP, priority)[1] is not None:
            checks.like(_OP, "priority", priority, expert_ids.shape, "expert_ids", expert_ids)
        if ranks > 1 and capacity is None:
            planned, numbers = _plan_by_rank(ids, group, local, wanted)
        elif ranks > 1:
            others = _among_others(own_ids, first, local)
            planned = plan(others, experts - local, capacity=capacity, priority=priority)
    except Exception:
        report_failure(group, capacity, w_up, x)
        raise

    def compute(rows: Tensor, slots: Tensor | Plan, weights: Tensor, add: Tensor | None) -> Tensor:
        options: Any = dict(
            b_up=given.b_up, b_down=given.b_down, lora_up=lora_up, lora_down=lora_down
        )
        return _layer.expert_mlp(
            rows, slots, weights, given.w_up, given.w_down, activation, add=add, **options
        )

    def at_home(slots: int | None) -> tuple[Tensor, Tensor | None]:
        """The sums of this rank's own experts, and any `add` that is too wide to join them."""
        addend = deferred.compute() if deferred else add
        early, late = (addend, None) if tokens.dtype == x.dtype else (None, addend)
        if capacity is None:
            return compute(tokens, _local_routing(own_ids, given, slots), weights, early), late
        seats = plan(own_ids, local, capacity=capacity, priority=priority)
        return compute(tokens, seats, weights, early), late

    if ranks == 1:
        return _layer.with_late_addend(x, *at_home(None))
    if capacity is None:
        ship = _by_rank(group, planned, routing, numbers, terms)
    else:
        trains = any(wanted) or _layer.wants_grad(deferred.inputs if deferred else (add,))
        ship = _by_expert(group, planned, routing, trains, terms)

    outward = Travel(ship.trip, [dispatch(tokens, ship.planned), ship.routing], ship.wanted[:2])
    rows, routing, own, late = outward.arrive(*at_home(ship.slots_at_home))
    k = routing.shape[1] // 2
    here = _local_routing(routing[:, k:].detach().int() - (first + 1), given, ship.slots_received)
    sums = compute(rows, here, routing[:, :k], None)
    sums, own, late = Travel(ship.trip.back(), [sums], ship.wanted[2:]).arrive(own, late)
    return _layer.with_late_addend(x, combine(sums, ship.planned, add=own), late)
