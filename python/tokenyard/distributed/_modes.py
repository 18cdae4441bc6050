"""Rows travel between ranks in one of two ways: dropless, or with a capacity.

A row travels with its routing: weights, and then expert ids plus one, all as floats. So one
collective carries both, and a padding row's zeros name no expert.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._ops.movement import dispatch, dispatch_slots
from tokenyard._ops.plan import Plan, Priority, plan, plan_from_mask
from tokenyard.distributed._all_to_all import Splits
from tokenyard.distributed._exchange import Settings, compares_arguments, no_numbers, swap_numbers

OP = "distributed.expert_mlp"


class Outgoing(NamedTuple):
    """This rank sends these."""

    planned: Plan
    """This leads from the rank's tokens to the rows that it sends."""
    routing: Tensor
    splits: Splits
    wanted: list[bool]
    """Whether any rank needs gradients to travel: of the rows, the routing and the results."""
    slots_received: int | None = None
    slots_kept: int | None = None
    """These two count the slots for this rank's experts, where the host knows them."""


def cut(planned: Plan, num_rows: int) -> Plan:
    """Drops padding from the end."""
    return planned._replace(sources=planned.sources[:num_rows])


class Dropless:
    """Sends a row for each distinct pair of token and other rank. Making it needs no other rank."""

    def __init__(self, group: Any, ids: Tensor, settings: Settings, wanted: list[bool]) -> None:
        self.group, self.settings, ranks = group, settings, int(group.size())
        # The outer two owners are for skipped ids.
        owners = (ids.long() // settings.local_experts + 1).clamp(0, ranks + 1)
        slots = ids.new_zeros((*ids.shape[:-1], ranks + 2), dtype=torch.int32)
        slots = slots.scatter_add_(-1, owners, slots.new_ones(()).expand(ids.shape))[..., 1:-1]
        totals = slots.reshape(-1, ranks).sum(0)
        slots[..., group.rank()].zero_()
        self.planned = plan_from_mask(slots, ids.shape[:-1].numel() * min(ids.shape[-1], ranks - 1))
        flags = [torch.full_like(totals, wants) for wants in wanted]
        self.numbers = torch.stack([self.planned.counts.long(), totals, *flags], 1)

    def outgoing(self, routing: Tensor) -> Outgoing:
        sent, (received, slots, *flags) = swap_numbers(OP, self.group, self.numbers, self.settings)
        planned, kept = cut(self.planned, sum(sent[0])), slots[self.group.rank()]
        splits, by_any = Splits(self.group, sent[0], received), [any(by_rank) for by_rank in flags]
        rows = dispatch(routing.mT.flatten(-2), planned)
        return Outgoing(planned, rows, splits, by_any, sum(slots) - kept, kept)


class WithCapacity:
    """Sends `capacity` rows for each expert of another rank. Making it needs no other rank."""

    def __init__(
        self, group: Any, ids: Tensor, settings: Settings, priority: Priority, trains: bool
    ) -> None:
        self.group, self.settings, local = group, settings, settings.local_experts
        # Another rank may want more than this one. A compiled graph can serve only its own inputs.
        self.wanted = [not torch.compiler.is_compiling() and trains] * 3
        first = group.rank() * local
        others = torch.where(ids >= first + local, ids - local, ids.where(ids < first, -1))
        self.planned = plan(
            others, (group.size() - 1) * local, capacity=settings.capacity, priority=priority
        )

    def outgoing(self, routing: Tensor) -> Outgoing:
        group, settings, planned = self.group, self.settings, self.planned
        if compares_arguments(group, routing.device, settings.capacity):
            swap_numbers(OP, group, no_numbers(group, routing.device), settings)
        rows = dispatch_slots(routing.view(-1, 2), planned.rows, planned.sources)
        each = settings.local_experts * settings.capacity
        sizes = [0 if rank == group.rank() else each for rank in range(group.size())]
        return Outgoing(planned, rows, Splits(group, sizes, sizes), self.wanted)
