"""This moves rows between ranks. All ranks start the same collectives, in the same order.

An all-to-all is two autograd nodes, and what is computed between them overlaps with it. In the
backward pass they trade places: the waiting node sends the gradients, and the starting node waits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tokenyard._experts.layer import wants_grad


class Splits(NamedTuple):
    """These count the rows that this rank sends to each rank and receives from it."""

    group: Any
    sent: list[int]
    received: list[int]

    def reversed(self) -> "Splits":
        return Splits(self.group, self.received, self.sent)

    def all_to_all(self, rows: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        """Gives the rows that arrive, and with `async_op` the work to wait for."""
        out = rows.new_empty(sum(self.received), rows.shape[1])
        sizes = self.received, self.sent
        work = dist.all_to_all_single(
            out, rows.contiguous(), *sizes, group=self.group, async_op=async_op
        )
        return out, work


class _InFlight:
    """The two nodes of an all-to-all share this.

    A collective sees only detached tensors, because their graphs hold the process group. gloo drops
    its tensors on a thread of that group, and aborts if that destroys the group.
    """

    def __init__(self, splits: Splits, wanted: Sequence[bool]) -> None:
        self.splits, self.wanted = splits, wanted
        self._pending: list[tuple[Any, Any]] = []

    def start(self, splits: Splits, tensors: Sequence[Tensor | None]) -> None:
        self._pending = [
            (None, None) if t is None else splits.all_to_all(t.detach(), True) for t in tensors
        ]

    def finish(self) -> list[Any]:
        pending, self._pending = self._pending, []
        for _, work in pending:
            if work is not None:
                work.wait()
        return [None if rows is None else rows.detach() for rows, _ in pending]


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("tokenyard's expert parallelism has no second derivative")


class _Start(torch.autograd.Function):
    """One node has all the tensors, so that autograd cannot order their collectives differently."""

    @staticmethod
    def forward(ctx: Any, flight: _InFlight, *tensors: Tensor) -> Tensor:
        ctx.flight = flight
        flight.start(flight.splits, tensors)
        return tensors[0].new_empty(0)  # This links the waiting node to this one.

    @staticmethod
    def backward(ctx: Any, of_link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.flight.finish()


class _Wait(torch.autograd.Function):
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
        flight.start(flight.splits.reversed(), [grad if wants else None for grad, wants in pairs])
        # The starting node does not run if this rank has no use for what comes back.
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(flight.finish)
        return None, grads[0].new_empty(0), *grads[len(flight.wanted) :]


class _TracedAllToAll(torch.autograd.Function):
    """This is for a compiled graph, whose compiler places the waits."""

    @staticmethod
    def forward(ctx: Any, splits: Splits, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.splits = splits
        # torch 2.11 gives zero gradients through a traced output that was written in place.
        arrived = tuple(splits.all_to_all(rows)[0].clone() for rows in tensors)
        pairs = zip(arrived, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(rows for rows, wants in pairs if not wants))
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        pairs = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(
            ctx.splits.reversed().all_to_all(grad)[0] if wants else None for grad, wants in pairs
        )


class AsyncAllToAll:
    """Sends the tensors off. Where any rank wants one's gradient, this one joins in backward."""

    def __init__(self, splits: Splits, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        if torch.compiler.is_compiling():
            self._arrived = _TracedAllToAll.apply(splits, *tensors)
            return
        joined = [
            rows.detach().requires_grad_() if wants and not rows.requires_grad else rows
            for rows, wants in zip(tensors, wanted, strict=True)
        ]
        self._flight = _InFlight(splits, wanted)
        self._link = _Start.apply(self._flight, *joined)

    def wait(self, *used_later: Tensor | None) -> list[Any]:
        """Waits. It returns the tensors that arrived, and then those that are `used_later`.

        `autograd.grad` runs only the nodes that lead to the leaves that it is asked for. So those
        tensors pass through the waiting node, which then runs for any of their leaves.
        """
        if torch.compiler.is_compiling():
            return [*self._arrived, *used_later]
        wanted = self._flight.wanted
        tied = {i: t for i, t in enumerate(used_later) if any(wanted) and wants_grad((t,))}
        results = _Wait.apply(self._flight, self._link, *tied.values())
        passed = dict(zip(tied, results[len(wanted) :], strict=True))
        return [*results[: len(wanted)], *(passed.get(i, t) for i, t in enumerate(used_later))]
