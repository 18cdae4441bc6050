"""A Megatron-style permutation and its way back, scatter_combine, and FP8 dispatch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.movement import eager_and_compiled
from benchmarks.workloads import Comparison, Contender, Workload
from tokenyard.compat import megatron

BLOCK = 128


def quantise_and_gather(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x.shape[1]
    blocks = torch.nn.functional.pad(x, (0, -hidden % BLOCK)).float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2).clamp(min=1e-4) / 448
    codes = (blocks / scales[..., None]).flatten(1)[:, :hidden].to(torch.float8_e4m3fn)
    return codes.view(torch.uint8).index_select(0, tokens).view(codes.dtype), scales.T[:, tokens].T


def add_by_index(rows: Tensor, tokens: Tensor, gates: Tensor, num_tokens: int) -> Tensor:
    scaled = rows * gates[:, None].to(rows.dtype)
    return rows.new_zeros(num_tokens, rows.shape[1]).index_add_(0, tokens, scaled)


def comparisons(load: Workload) -> Iterator[Comparison]:
    weights, ids = load.routing()
    mask, probs = load.dense(ids, ids >= 0), load.dense(ids, weights).requires_grad_()
    x, slots = [t.requires_grad_() for t in load.random_sets(load.tokens)], ids.numel()

    def with_gradients(i: int, out: Tensor, row_probs: Tensor) -> tuple[Tensor, ...]:
        grads = x[i].detach(), row_probs.detach()
        return out.detach(), *torch.autograd.grad((out, row_probs), (x[i], probs), grads)

    def as_megatron(utils: Any, i: int, fused: bool = False) -> tuple[Tensor, ...]:
        rows, row_probs, indices = utils.permute(x[i], mask, probs, slots, fused)[:3]
        out = utils.unpermute(rows, indices, x[i].shape, routing_map=mask, fused=fused)
        return with_gradients(i, out, row_probs)

    def as_transformer_engine(te: Any, i: int) -> tuple[Tensor, ...]:
        rows, row_probs, table = te.moe_permute_with_probs(x[i], probs, mask, slots)
        return with_gradients(i, te.moe_unpermute(rows, table, None, x[i].shape), row_probs)

    contenders: dict[str, Contender] = {
        "tokenyard": partial(as_megatron, megatron),
        "tokenyard, fused=True": partial(as_megatron, megatron, fused=True),
    }
    if utils := peers.find("Megatron", peers.megatron, needs_gpu=False):
        contenders["Megatron"] = partial(as_megatron, utils)
    if te := peers.find("TransformerEngine", peers.transformer_engine):
        contenders["TransformerEngine"] = partial(as_transformer_engine, te)
    yield Comparison("permute and back, both passes", contenders, in_graph=False, calls=16)

    plan = tokenyard.plan(ids, load.experts)
    tokens = plan.sources.long() // load.k
    rows, gates = load.random_sets(slots), weights.flatten()[plan.sources]
    yield Comparison(
        "scatter_combine",
        {"tokenyard": lambda i: tokenyard.scatter_combine(rows[i], tokens, gates, load.tokens)}
        | eager_and_compiled(add_by_index, lambda i: (rows[i], tokens, gates, load.tokens)),
        x[0].nbytes + rows[0].nbytes,
    )
    yield Comparison(
        "dispatch_fp8",
        {"tokenyard": lambda i: tokenyard.dispatch_fp8(x[i], plan)}
        | eager_and_compiled(quantise_and_gather, lambda i: (x[i].detach(), tokens)),
        x[0].nbytes + sum(t.nbytes for t in tokenyard.dispatch_fp8(x[0], plan)),
    )
