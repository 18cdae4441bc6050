"""The drop-ins share these. `op` is the name that the caller used, for errors.

A row map is a plan's `rows`, before any padding.
"""

from typing import Any

import torch
from torch import Tensor

from tokenyard._ops.movement import combine_op, dispatch_op, dispatch_slots
from tokenyard._ops.plan import Plan, plan_from_mask
from tokenyard._runtime import checks
from tokenyard._runtime.operator import bind


def _fake_destinations(
    mask: Tensor | None, dest_idx: Tensor, num_rows: int
) -> tuple[Tensor, Tensor]:
    rows = dest_idx.new_empty(dest_idx.shape[::-1], dtype=torch.int32)
    return rows, rows.new_empty(num_rows)


def _fake_chunks(sizes: Tensor, order: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    rows = sizes.new_empty((num_rows, 1), dtype=torch.int32)
    return rows, rows.new_empty(num_rows)


plan_from_destinations = bind("plan_from_destinations", _fake_destinations)
_plan_from_chunks = bind("plan_from_chunks", _fake_chunks)


def check_rows(op: str, name: str, value: Any) -> None:
    checks.dimensions(op, name, value, "rows", "hidden")
    if type(value) is not Tensor and any("Quantized" in c.__name__ for c in type(value).__mro__):
        raise checks.wrong_type(op, name, value, "a plain tensor: dequantize it first")


def check_routing(op: str, name: str, tokens: Any, routing_map: Any, probs: Any) -> None:
    check_rows(op, name, tokens)
    checks.dimensions(op, "routing_map", routing_map, "tokens", "experts")
    checks.like(
        op, "routing_map", routing_map, (tokens.shape[0], routing_map.shape[1]), name, tokens
    )
    if probs is not None:
        checks.like(op, "probs", probs, routing_map.shape, "routing_map", routing_map)


def mask_plan(op: str, routing_map: Tensor, num_out_tokens: Any) -> Plan:
    """Without a number of rows, it waits for the device to count them."""
    if num_out_tokens is None:
        num_out_tokens = routing_map.count_nonzero().item()
    return plan_from_mask(routing_map, checks.integer(op, "num_out_tokens", num_out_tokens))


def move_probs(probs: Tensor, rows: Tensor, sources: Tensor) -> Tensor:
    """A value for each slot gives one for each row."""
    return dispatch_slots(probs.reshape(-1, 1), rows, sources).view(-1)


def move(tokens: Tensor, probs: Tensor | None, rows: Tensor, sources: Tensor) -> tuple[Tensor, Any]:
    """Gives the tokens' rows, and each row's probability if there are any."""
    moved = None if probs is None else move_probs(probs, rows, sources)
    return dispatch_op(tokens, rows, sources, None), moved


def _row_map(row_map: Tensor, num_rows: int, pad_offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives a plan's rows and sources."""
    flat = row_map.reshape(1, -1)
    if pad_offsets is None:
        rows, sources = plan_from_destinations(None, flat, num_rows)
    else:
        rows, sources = plan_from_destinations(
            flat + 1, (row_map + pad_offsets.int()).view(1, -1), num_rows
        )
    return rows.view(row_map.shape), sources


def permute_and_pad(
    op: str,
    tokens: Tensor,
    probs: Tensor | None,
    routing_map: Tensor,
    tokens_per_expert: Tensor,
    align_size: int,
) -> tuple[Tensor, Any, Tensor, Tensor | None, Tensor]:
    """Waits for the device, as the number of rows depends on the counts."""
    align = checks.integer(op, "align_size", align_size, 1)
    checks.dimensions(op, "tokens_per_expert", tokens_per_expert, "experts")
    counts = tokens_per_expert.long().tolist()
    padded = [count + -count % align for count in counts]
    planned = plan_from_mask(routing_map, max(sum(padded), 0))
    if (demand := planned.demand.tolist()) != counts:
        raise ValueError(f"{op}: tokens_per_expert is {counts}, but routing_map has {demand}")
    sizes = torch.tensor(padded, device=tokens.device)
    if padded == counts:
        return *move(tokens, probs, planned.rows, planned.sources), planned.rows, None, sizes
    pad_offsets = sizes.cumsum(0) - sizes - planned.offsets[:-1]
    moved = move(tokens, probs, *_row_map(planned.rows, sum(padded), pad_offsets))
    return *moved, planned.rows, pad_offsets, sizes


def check_restore_shape(op: str, restore_shape: Any, num_tokens: int, rows: Tensor) -> None:
    if tuple(restore_shape) != (num_tokens, rows.shape[1]):
        raise ValueError(
            f"{op}: restore_shape is {list(restore_shape)}, but the other arguments make it "
            f"{[num_tokens, rows.shape[1]]}"
        )


def unpermute(
    op: str,
    rows: Tensor,
    map_name: str,
    row_map: Tensor,
    probs: Tensor | None,
    restore_shape: Any,
    pad_offsets: Tensor | None,
) -> Tensor:
    checks.dimensions(op, map_name, row_map, "tokens", "choices")
    if row_map.dtype != torch.int32 or row_map.device != rows.device:
        raise ValueError(
            f"{op}: {map_name} is {checks.describe(row_map)} on {row_map.device}, but must be "
            f"what tokenyard's permutation returned on {rows.device}"
        )
    if restore_shape is not None:
        check_restore_shape(op, restore_shape, row_map.shape[0], rows)
    if probs is not None:
        checks.like(op, "probs", probs, row_map.shape, map_name, row_map)
    if pad_offsets is not None:
        checks.like(op, "pad_offsets", pad_offsets, row_map.shape[1:], map_name, row_map)
    out: Tensor = combine_op(rows, *_row_map(row_map, rows.shape[0], pad_offsets), probs, None)
    return out


def sort_chunks(
    op: str, rows: Tensor, probs: Tensor | None, sizes: Tensor, order_name: str, order: Tensor
) -> tuple[Tensor, Any]:
    """Sizes and an order on the host are checked. On a GPU, that would mean waiting for it."""
    checks.dimensions(op, "split_sizes", sizes, "chunks")
    checks.dimensions(op, order_name, order, "chunks")
    if sizes.shape != order.shape:
        raise ValueError(f"{op}: {order_name} has {len(order)} places for {len(sizes)} chunks")
    if probs is not None:
        checks.like(op, "probs", probs, rows.shape[:1], "the rows", rows)
    if not torch.compiler.is_compiling():
        if sizes.is_cpu and (
            sum(listed := sizes.tolist()) != len(rows) or min(listed, default=0) < 0
        ):
            raise ValueError(f"{op}: split_sizes is {listed}, but must cut up {len(rows)} rows")
        if order.is_cpu and sorted(listed := order.tolist()) != list(range(len(order))):
            raise ValueError(f"{op}: {order_name} is {listed}, but must name each chunk once")
    # The caller may reuse pinned memory at once, so only pageable memory is sent without a wait.
    tables = (
        t.to(rows.device, non_blocking=rows.is_cuda and not t.is_pinned()) for t in (sizes, order)
    )
    return move(rows, probs, *_plan_from_chunks(*tables, rows.shape[0]))
