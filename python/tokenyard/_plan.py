"""The plan: which row of the expert-sorted buffer each slot gets, and back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tokenyard import _checks
from tokenyard._operator import bind

MAX_EXPERTS = 65536


class Plan(NamedTuple):
    """Routing between T tokens with k choices each and R expert-sorted rows, as int32 tensors.

    A slot is one choice of one token, numbered `token * k + choice`.
    """

    rows: Tensor
    """`[..., k]`: each slot's row, or -1 if it was skipped or dropped."""
    sources: Tensor
    """`[R]`: each row's slot, or -1 for padding."""
    counts: Tensor
    """`[E]`: the rows that each expert keeps."""
    offsets: Tensor
    """`[E + 1]`: expert e owns rows `offsets[e]:offsets[e + 1]`, padding included."""
    demand: Tensor
    """`[E]`: the slots that asked for each expert, before capacity."""


def check_plan(op: str, value: object) -> None:
    if not isinstance(value, Plan):
        raise _checks.wrong_type(op, "plan", value, "a tokenyard.Plan")


def count_rows(num_slots: int, num_experts: int, capacity: int | None, align: int) -> int:
    """R, from shapes alone."""
    if capacity is not None:
        return num_experts * ((capacity + align - 1) // align * align)
    return (num_slots + (num_experts + 1) * (align - 1)) // align * align


def _fake(
    ids: Tensor, num_experts: int, capacity: int, by_choice: bool, align: int, check: bool
) -> tuple[Tensor, ...]:
    num_rows = count_rows(ids.numel(), num_experts, None if capacity == -1 else capacity, align)
    shapes = ids.shape, (num_rows,), (num_experts,), (num_experts + 1,), (num_experts,)
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


_plan = bind("plan", _fake)


def plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Literal["token", "choice"] = "token",
    align: int = 1,
    check: bool = False,
) -> Plan:
    """Sorts the slots by expert, without waiting for the device.

    Args:
        expert_ids: `[..., k]`, int32 or int64. An id outside `[0, num_experts)` is skipped.
        num_experts: E, up to 65,536.
        capacity: the most rows that an expert keeps. Every segment then has the same length, so
            the rows view as `[E, -1, H]`. None drops nothing.
        priority: the order in which an expert seats its slots: "token" is by token and then
            choice, and "choice" is by choice and then token.
        align: each expert's segment is padded to a multiple of this.
        check: wait for the device, and raise IndexError for an id that is neither an expert nor
            one of the skip markers -1 and E.

    >>> plan(torch.tensor([[2, 0], [0, 1]]), 3).rows.tolist()
    [[3, 0], [1, 2]]
    """
    _checks.tensor("plan", "expert_ids", expert_ids)
    return Plan(
        *_plan(
            expert_ids,
            _checks.integer("plan", "num_experts", num_experts, 1, MAX_EXPERTS),
            -1 if capacity is None else _checks.integer("plan", "capacity", capacity),
            _checks.one_of("plan", "priority", priority, ("token", "choice")) == 1,
            _checks.integer("plan", "align", align, 1),
            bool(check),
        )
    )
