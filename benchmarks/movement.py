"""plan, dispatch and combine, beside the usual PyTorch code and the peers' kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import tokenyard
from benchmarks.peers import kernels
from benchmarks.workloads import Comparison, Contender, Workload


def eager_and_compiled(
    function: Callable[..., Any], arguments: Callable[[int], tuple[Any, ...]]
) -> dict[str, Contender]:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    return {
        "eager": lambda i: function(*arguments(i)),
        "torch.compile": lambda i: compiled(*arguments(i)),
    }


def sort_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = ids.flatten()
    sources = slots.argsort(stable=True)
    rows = torch.empty_like(sources).scatter_(
        0, sources, torch.arange(len(slots), device=ids.device)
    )
    return (
        rows.view(ids.shape),
        sources,
        slots.new_zeros(experts).index_add_(0, slots, torch.ones_like(slots)),
    )


def gather_and_sum(rows: Tensor, slot_rows: Tensor, weights: Tensor) -> Tensor:
    return (rows[slot_rows] * weights[..., None].to(rows.dtype)).sum(1)


def combine_gradients(
    grad: Tensor, rows: Tensor, slot_rows: Tensor, sources: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    spread = grad.index_select(0, sources // weights.shape[1])
    grad_rows = spread * weights.flatten()[sources, None].to(grad.dtype)
    return grad_rows, (spread * rows).sum(1, dtype=torch.float32)[slot_rows]


def comparisons(load: Workload) -> Iterator[Comparison]:
    weights, ids = load.routing()
    plan = tokenyard.plan(ids, load.experts)
    slot_rows, sources, tokens = plan.rows.long(), plan.sources.long(), plan.sources // load.k
    x, rows = load.random_sets(load.tokens), load.random_sets(load.tokens * load.k)
    rounded = weights.to(load.dtype)
    one_way = x[0].nbytes + rows[0].nbytes
    backward = torch.ops.tokenyard.combine_backward  # what autograd calls

    cases = [
        Comparison(
            "plan",
            {
                "tokenyard": lambda i: tokenyard.plan(ids, load.experts)[:3],
                "eager": lambda i: sort_slots(ids, load.experts),
            },
        ),
        Comparison(
            "dispatch",
            {"tokenyard": lambda i: tokenyard.dispatch(x[i], plan)}
            | eager_and_compiled(lambda x, at: x.index_select(0, at), lambda i: (x[i], tokens)),
            one_way,
        ),
        Comparison(
            "combine",
            {"tokenyard": lambda i: tokenyard.combine(rows[i], plan, weights)}
            | eager_and_compiled(gather_and_sum, lambda i: (rows[i], slot_rows, weights))
            | {
                "embedding_bag": lambda i: embedding_bag(
                    slot_rows, rows[i], mode="sum", per_sample_weights=rounded
                )
            },
            one_way,
        ),
        Comparison(
            "combine backward",
            {"tokenyard": lambda i: backward(x[i], rows[i], plan.rows, plan.sources, weights, True)}
            | eager_and_compiled(
                combine_gradients, lambda i: (x[i], rows[i], slot_rows, sources, weights)
            ),
            one_way + rows[0].nbytes,
        ),
    ]
    kernels.enter(
        {case.operation: case for case in cases}, kernels.Inputs(load, ids, weights, plan, x, rows)
    )
    yield from cases
