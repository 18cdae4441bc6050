"""Plain PyTorch twins of tokenyard's operations, for tests and debugging.

They take the same arguments and are differentiable, but check nothing, are slow, and may sync.
"""

from typing import Literal

import torch
from torch import Tensor

from tokenyard._plan import Plan, count_rows

__all__ = ["combine", "dispatch", "plan", "scatter_combine"]


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _check_ids(ids: Tensor, highest: int) -> None:
    bad = ids[(ids < -1) | (ids > highest)]
    if len(bad):
        raise IndexError(f"id {int(bad[0])} is outside -1 to {highest}")


def plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Literal["token", "choice"] = "token",
    align: int = 1,
    check: bool = False,
) -> Plan:
    """See `tokenyard.plan`."""
    if check:
        _check_ids(expert_ids, num_experts)
    ids = expert_ids.flatten().long()
    slots = ((ids >= 0) & (ids < num_experts)).nonzero().flatten()
    if priority == "choice":
        slots = slots[(slots % expert_ids.shape[-1]).argsort(stable=True)]
    slots = slots[ids[slots].argsort(stable=True)]

    demand = ids[slots].bincount(minlength=num_experts)
    counts = demand if capacity is None else demand.clamp(max=capacity)
    sizes = counts if capacity is None else torch.full_like(counts, capacity)
    offsets = torch.nn.functional.pad(((sizes + align - 1) // align * align).cumsum(0), (1, 0))
    ranks = torch.arange(len(slots), device=ids.device) - (demand.cumsum(0) - demand)[ids[slots]]
    kept = ranks < counts[ids[slots]]
    slots, seats = slots[kept], (offsets[ids[slots]] + ranks)[kept]

    rows = torch.full_like(ids, -1).index_put((slots,), seats).view(expert_ids.shape)
    num_rows = count_rows(len(ids), num_experts, capacity, align)
    sources = ids.new_full((num_rows,), -1).index_put((seats,), slots)
    return Plan(*(tensor.int() for tensor in (rows, sources, counts, offsets, demand)))


def _live_slots(plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """The slot, token and row of every slot that has a row."""
    slots = (plan.rows.flatten() >= 0).nonzero().flatten()
    return slots, slots // max(plan.rows.shape[-1], 1), plan.rows.flatten()[slots].long()


def dispatch(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """See `tokenyard.dispatch`."""
    slots, tokens, rows = _live_slots(plan)
    values = x.reshape(plan.rows.shape[:-1].numel(), x.shape[-1])[tokens]
    if weights is not None:
        wide = _widen(values)
        values = (wide * weights.flatten()[slots, None].to(wide.dtype)).to(x.dtype)
    return x.new_zeros(len(plan.sources), x.shape[-1]).index_put((rows,), values)


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """See `tokenyard.combine`."""
    slots, tokens, seats = _live_slots(plan)
    gates = None if weights is None else weights.flatten()[slots]
    leading = plan.rows.shape[:-1]
    out = scatter_combine(_widen(rows[seats]), tokens, gates, leading.numel())
    if add is not None:
        out = out + add.reshape(out.shape).to(out.dtype)
    return out.to(rows.dtype).view(*leading, rows.shape[-1])


def scatter_combine(
    rows: Tensor, token_idx: Tensor, gates: Tensor | None, num_tokens: int, *, check: bool = False
) -> Tensor:
    """See `tokenyard.scatter_combine`."""
    if check:
        _check_ids(token_idx, num_tokens - 1)
    live = (token_idx >= 0) & (token_idx < num_tokens)
    values = _widen(rows[live])
    if gates is not None:
        values = values * gates[live, None].to(values.dtype)
    out = values.new_zeros(num_tokens, rows.shape[1])
    return out.index_add(0, token_idx[live], values).to(rows.dtype)
