"""The collectives of expert parallelism. All ranks make the same ones, in the same order."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tokenyard import _checks


def group_size(op: str, group: Any) -> int:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise _checks.wrong_type(op, "group", group, "a ProcessGroup that this rank belongs to")
    return int(group.size())


def is_gloo(group: Any, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def swap_numbers(
    op: str, group: Any, numbers: Tensor, common: dict[str, int]
) -> list[list[list[int]]]:
    """Sends row r of `numbers` to rank r, and waits for the device, once.

    Returns the columns sent and the columns received. If the ranks disagree on anything in
    `common`, all of them raise.
    """
    values = torch.tensor(list(common.values()), device="cpu", pin_memory=numbers.is_cuda)
    own = values.to(numbers.device, non_blocking=True).expand(len(numbers), -1)
    tables = torch.cat([own, numbers], 1).repeat(2, 1, 1)
    dist.all_to_all_single(tables[1], tables[0], group=group)
    sent, received = tables.mT.tolist()
    for name, by_rank in zip(common, received, strict=False):
        if len(set(by_rank)) > 1:
            raise ValueError(f"{op}: {name} must be the same on all ranks, but is {by_rank}")
    return [sent[len(common) :], received[len(common) :]]


class Trip(NamedTuple):
    """The rows that this rank sends to each rank and receives from it. None means equal shares."""

    group: Any
    sent: list[int] | None = None
    received: list[int] | None = None

    def back(self) -> "Trip":
        return Trip(self.group, self.received, self.sent)

    def carry(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(
            rows.shape[0] if self.received is None else sum(self.received), rows.shape[1]
        )
        dist.all_to_all_single(out, rows.contiguous(), self.received, self.sent, group=self.group)
        return out


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that autograd cannot order their collectives differently."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trip = trip
        arrived = tuple(trip.carry(rows) for rows in tensors)
        if torch.compiler.is_compiling():
            # torch 2.11 gives zero gradients through a traced output that was written in place.
            arrived = tuple(rows.clone() for rows in arrived)
        wanted = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(
            *(t for t, wants in zip(arrived, wanted, strict=True) if not wants)
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("tokenyard's expert parallelism has no second derivative")
        wanted = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(ctx.trip.back().carry(grad) if wants else None for grad, wants in wanted)


def exchange(trip: Trip, tensors: list[Tensor], wanted: list[bool]) -> tuple[Tensor, ...]:
    """Carries each tensor. Where any rank wants its gradient, this one joins the backward pass."""
    joined = [
        rows.detach().requires_grad_() if wants and not rows.requires_grad else rows
        for rows, wants in zip(tensors, wanted, strict=True)
    ]
    arrived: tuple[Tensor, ...] = _Exchange.apply(trip, *joined)
    return arrived
