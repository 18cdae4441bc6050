"""The router, and plans that drop by weight or come from a mask."""

from collections.abc import Iterator

from torch import Tensor

import tokenyard
from benchmarks.movement import eager_and_compiled
from benchmarks.workloads import Comparison, Workload


def softmax_and_topk(logits: Tensor, k: int) -> Tensor:
    weights = logits.softmax(-1).topk(k).values
    return weights / weights.sum(-1, keepdim=True)


def comparisons(load: Workload) -> Iterator[Comparison]:
    logits, slots = load.logits(), load.tokens * load.k
    yield Comparison(
        "route",
        {"tokenyard": lambda i: tokenyard.route(logits, load.k, renormalize=True)[0]}
        | eager_and_compiled(softmax_and_topk, lambda i: (logits, load.k)),
    )
    weights, ids = load.routing()
    capacity = slots // load.experts
    yield Comparison(
        "plan by priority",
        {
            "tokenyard": lambda i: tokenyard.plan(
                ids, load.experts, capacity=capacity, priority=weights
            )
        },
    )
    mask = load.dense(ids, ids >= 0)
    yield Comparison(
        "plan_from_mask", {"tokenyard": lambda i: tokenyard.plan_from_mask(mask, slots)}
    )
    plan, rows = tokenyard.plan_from_mask(mask, slots), load.random_sets(slots)
    yield Comparison(
        "combine, mask plan",
        {"tokenyard": lambda i: tokenyard.combine(rows[i], plan, logits)},
        (slots + load.tokens) * rows[0][0].nbytes,
    )
