"""Enters the peers' plan, dispatch and combine kernels in the movement comparisons."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.workloads import Comparison, Workload
from tokenyard import Plan

Cases = dict[str, Comparison]


class Inputs(NamedTuple):
    load: Workload
    ids: Tensor
    weights: Tensor
    plan: Plan
    x: list[Tensor]
    rows: list[Tensor]


def _transformer_engine(name: str, module: Any, cases: Cases, inputs: Inputs) -> None:
    load, ids, weights, plan, x, rows = inputs
    te, sizes = module.triton_permutation, (load.tokens, load.experts)
    mask, probs = load.dense(ids, ids >= 0), load.dense(ids, weights)
    table, shape = te.make_row_id_map(mask, *sizes), rows[0].shape

    def as_plan(table: Tensor) -> tuple[Tensor, ...]:
        """Its table starts with each token's rows, in an order of its own, and has nothing else."""
        by_expert = table[:, : load.k].sort().values
        return by_expert.gather(1, ids.argsort().argsort()), plan.sources, plan.counts

    cases["plan"].contenders[name] = lambda i: te.make_row_id_map(mask, *sizes)
    cases["plan"].readers[name] = as_plan
    cases["dispatch"].contenders[name] = lambda i: te.permute_with_mask_map(
        x[i], table, None, None, None, *sizes, *shape, None
    )[0]
    cases["combine"].contenders[name] = lambda i: te.unpermute_with_mask_map(
        rows[i], table, probs, None, None, *sizes, load.hidden
    )[0]
    backward = te.unpermute_with_mask_map_bwd_with_merging_probs
    cases["combine backward"].contenders[name] = lambda i: backward(
        x[i], table, rows[i], probs, None, *sizes, *shape
    )
    cases["combine backward"].readers[name] = lambda grads: (grads[0], grads[1].gather(1, ids))


def _sonic(name: str, modules: Any, cases: Cases, inputs: Inputs) -> None:
    load, ids, weights, plan, x, rows = inputs
    narrow_ids = ids.int()

    def make_plan(i: int) -> tuple[Tensor, ...]:
        counts, offsets = torch.empty_like(plan.counts), torch.empty_like(plan.offsets)
        tokens, sources, slot_rows = (torch.empty_like(plan.sources) for _ in range(3))
        modules[0].TC_topk_router_metadata_triton(
            narrow_ids, load.experts, counts, offsets, tokens, sources, slot_rows
        )
        return slot_rows.view(ids.shape), sources, counts

    def combine(i: int) -> Tensor:
        out, sizes = torch.empty_like(x[i]), (load.tokens, load.k, load.hidden)
        modules[1].token_gather_and_sum_varlen_K_triton(
            rows[i], weights, out, plan.rows, None, *sizes, False
        )
        return out

    cases["plan"].contenders[name], cases["combine"].contenders[name] = make_plan, combine


def _liger(name: str, module: Any, cases: Cases, inputs: Inputs) -> None:
    load, ids, weights, plan, _, rows = inputs
    narrow_ids, sizes = ids.int(), (load.tokens, load.k, load.hidden)
    cases["plan"].contenders[name] = lambda i: module.compute_routing_metadata(
        narrow_ids, load.experts
    )
    cases["plan"].readers[name] = lambda tables: (tables[4].view(ids.shape), tables[3], tables[0])
    cases["plan"].waiting.add(name)
    cases["combine"].contenders[name] = lambda i: module._token_aggregation(
        rows[i], weights, plan.rows, *sizes
    )


def enter(cases: Cases, inputs: Inputs) -> None:
    for name, loader, add in (
        ("TransformerEngine", peers.transformer_engine, _transformer_engine),
        ("SonicMoE", peers.sonic, _sonic),
        ("Liger", peers.liger, _liger),
    ):
        if module := peers.find(name, loader):
            add(name, module, cases, inputs)
