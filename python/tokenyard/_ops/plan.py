"""A plan says which row of the expert-sorted buffer each slot gets, and back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from tokenyard._runtime import checks
from tokenyard._runtime.operator import bind

MAX_EXPERTS = 65536
Priority = Literal["token", "choice"] | Tensor
_MASK_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32)


class Plan(NamedTuple):
    """These int32 tensors map T tokens with k choices each to R expert-sorted rows, and back.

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


# torch.export.save needs a name for each record among a program's inputs and outputs.
_pytree._register_namedtuple(Plan, serialized_type_name="tokenyard.Plan")


def check_plan(op: str, value: object) -> None:
    if not isinstance(value, Plan):
        raise checks.wrong_type(op, "plan", value, "a tokenyard.Plan")


def count_rows(num_slots: int, num_experts: int, capacity: int | None, align: int) -> int:
    """Gives R, from shapes alone."""
    if capacity is not None:
        return num_experts * ((capacity + align - 1) // align * align)
    return (num_slots + (num_experts + 1) * (align - 1)) // align * align


def _fake_plan(slots: Tensor, num_experts: int, num_rows: int) -> tuple[Tensor, ...]:
    shapes = slots.shape, (num_rows,), (num_experts,), (num_experts + 1,), (num_experts,)
    return tuple(slots.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _fake_from_ids(
    ids: Tensor,
    num_experts: int,
    capacity: int,
    by_choice: bool,
    priority: Tensor | None,
    align: int,
    check: bool,
) -> tuple[Tensor, ...]:
    num_rows = count_rows(ids.numel(), num_experts, None if capacity == -1 else capacity, align)
    return _fake_plan(ids, num_experts, num_rows)


def _fake_from_mask(
    mask: Tensor, num_rows: int, capacity: int, priority: Tensor | None, align: int
) -> tuple[Tensor, ...]:
    experts = mask.shape[-1]
    return _fake_plan(
        mask, experts, num_rows if capacity == -1 else count_rows(0, experts, capacity, align)
    )


_plan = bind("plan", _fake_from_ids)
_plan_from_mask = bind("plan_from_mask", _fake_from_mask)


def split_priority(op: str, priority: Priority) -> tuple[bool, Tensor | None]:
    """Says whether slots get their rows choice by choice, and gives any priorities."""
    if isinstance(priority, Tensor):
        return False, priority.detach()
    if checks.has_dimensions(priority):
        raise checks.wrong_type(op, "priority", priority, "'token', 'choice' or a tensor")
    return checks.one_of(op, "priority", priority, ("token", "choice")) == 1, None


def _or_absent(op: str, name: str, value: int | None) -> int:
    return -1 if value is None else checks.integer(op, name, value)


def plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Priority = "token",
    align: int = 1,
    check: bool = False,
) -> Plan:
    """Sorts the slots by expert, without waiting for the device.

    Args:
        expert_ids: `[..., k]`, int32 or int64. An id outside `[0, num_experts)` is skipped.
        num_experts: E, up to 65,536.
        capacity: the most rows that an expert keeps. Every segment then has the same length, so
            the rows view as `[E, -1, H]`. None drops nothing.
        priority: the order in which an expert takes its slots: "token" is by token and then
            choice, and "choice" is by choice and then token. With floats shaped like
            `expert_ids`, it keeps its highest ones (ties to the earlier slot, NaN last) and takes
            those in token order.
        align: each expert's segment is padded to a multiple of this.
        check: wait for the device, and raise IndexError for an id that is neither an expert nor
            one of the skip markers -1 and E.

    >>> plan(torch.tensor([[2, 0], [0, 1]]), 3).rows.tolist()
    [[3, 0], [1, 2]]
    """
    checks.tensor("plan", "expert_ids", expert_ids)
    return Plan(
        *_plan(
            expert_ids,
            checks.integer("plan", "num_experts", num_experts, 1, MAX_EXPERTS),
            _or_absent("plan", "capacity", capacity),
            *split_priority("plan", priority),
            checks.integer("plan", "align", align, 1),
            bool(check),
        )
    )


def plan_from_mask(
    mask: Tensor,
    num_rows: int | None = None,
    *,
    capacity: int | None = None,
    priority: Priority = "token",
    align: int = 1,
) -> Plan:
    """Makes a plan with k = E from a routing map, without waiting for the device.

    Its `rows`, and the weights that go with it, are shaped like `mask`.

    Args:
        mask: `[..., E]` of any dtype. A token goes to each expert where it is nonzero.
        num_rows: R. Slots that would lie beyond it are dropped. Give this or `capacity`.
        capacity, priority, align: as in `plan`. Here "choice" is the same order as "token".

    >>> plan_from_mask(torch.tensor([[1, 0, 1], [1, 1, 0]]), 4).rows.tolist()
    [[0, -1, 3], [1, 2, -1]]
    """
    op = "plan_from_mask"
    checks.tensor(op, "mask", mask)
    # This comes before any copy.
    checks.integer(op, "the number of slots (tokens times k)", mask.numel())
    return Plan(
        *_plan_from_mask(
            mask.detach() if mask.dtype in _MASK_DTYPES else mask.bool(),
            _or_absent(op, "num_rows", num_rows),
            _or_absent(op, "capacity", capacity),
            split_priority(op, priority)[1],
            checks.integer(op, "align", align, 1),
        )
    )
