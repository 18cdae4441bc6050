"""Rows on their way between ranks. All ranks start the same collectives, in the same order.

A trip is two autograd nodes, and what is computed between them runs while the rows travel. Backward
they trade places: the arrival starts the gradients on their way home, and the departure waits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tokenyard._experts.layer import wants_grad


class Trip(NamedTuple):
    """The rows that this rank sends to each rank and receives from it."""

    group: Any
    sent: list[int]
    received: list[int]

    def back(self) -> "Trip":
        return Trip(self.group, self.received, self.sent)

    def carry(self, rows: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        """The rows that arrive, and with `async_op` the work to wait for."""
        out = rows.new_empty(sum(self.received), rows.shape[1])
        sizes = self.received, self.sent
        work = dist.all_to_all_single(
            out, rows.contiguous(), *sizes, group=self.group, async_op=async_op
        )
        return out, work


class _InFlight:
    """What the two nodes of a trip share."""

    def __init__(self, trip: Trip, wanted: Sequence[bool]) -> None:
        self.trip, self.wanted = trip, wanted
        self._pending: list[tuple[Any, Any]] = []

    def start(self, trip: Trip, tensors: Sequence[Tensor | None]) -> None:
        self._pending = [(None, None) if t is None else trip.carry(t, True) for t in tensors]

    def finish(self) -> list[Any]:
        pending, self._pending = self._pending, []
        for _, work in pending:
            if work is not None:
                work.wait()
        return [rows for rows, _ in pending]


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("tokenyard's expert parallelism has no second derivative")


class _Departure(torch.autograd.Function):
    """One node for all the tensors, so that autograd cannot order their collectives differently."""

    @staticmethod
    def forward(ctx: Any, flight: _InFlight, *tensors: Tensor) -> Tensor:
        ctx.flight = flight
        flight.start(flight.trip, tensors)
        return tensors[0].new_empty(0)  # which links the arrival to this node

    @staticmethod
    def backward(ctx: Any, of_link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flight.finish()


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _InFlight, link: Tensor, *tied: Tensor) -> tuple[Tensor, ...]:
        ctx.flight = flight
        arrived = flight.finish()
        pairs = zip(arrived, flight.wanted, strict=True)
        ctx.mark_non_differentiable(*(rows for rows, wants in pairs if not wants))
        return *arrived, *tied

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        flight: _InFlight = ctx.flight
        pairs = zip(grads, flight.wanted, strict=False)
        flight.start(flight.trip.back(), [grad if wants else None for grad, wants in pairs])
        # The departure does not run if this rank has no use for what comes home.
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(flight.finish)
        return None, grads[0].new_empty(0), *grads[len(flight.wanted) :]


class _WholeTrip(torch.autograd.Function):
    """For a compiled graph, whose compiler places the waits."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trip = trip
        # torch 2.11 gives zero gradients through a traced output that was written in place.
        arrived = tuple(trip.carry(rows)[0].clone() for rows in tensors)
        pairs = zip(arrived, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(rows for rows, wants in pairs if not wants))
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        pairs = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(ctx.trip.back().carry(grad)[0] if wants else None for grad, wants in pairs)


class Travel:
    """Sends the tensors off. Where any rank wants one's gradient, this one joins in backward."""

    def __init__(self, trip: Trip, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        if torch.compiler.is_compiling():
            self._arrived = _WholeTrip.apply(trip, *tensors)
            return
        joined = [
            rows.detach().requires_grad_() if wants and not rows.requires_grad else rows
            for rows, wants in zip(tensors, wanted, strict=True)
        ]
        self._flight = _InFlight(trip, wanted)
        self._link = _Departure.apply(self._flight, *joined)

    def arrive(self, *used_later: Tensor | None) -> list[Any]:
        """Waits. It returns the tensors that arrived, and then those that are `used_later`.

        `autograd.grad` runs only the nodes that lead to the leaves that it is asked for. So those
        tensors pass through the arrival, which then runs whichever of their leaves is asked for.
        """
        if torch.compiler.is_compiling():
            return [*self._arrived, *used_later]
        wanted = self._flight.wanted
        tied = {i: t for i, t in enumerate(used_later) if any(wanted) and wants_grad((t,))}
        results = _Arrival.apply(self._flight, self._link, *tied.values())
        passed = dict(zip(tied, results[len(wanted) :], strict=True))
        return [*results[: len(wanted)], *(passed.get(i, t) for i, t in enumerate(used_later))]
