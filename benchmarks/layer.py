"""The whole expert layer, beside Liger's and transformers'."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.workloads import SETS, Comparison, Workload

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def layers(load: Workload) -> tuple[dict[str, Layer], list[Tensor]]:
    """Ways to run one set of experts, and its two weights."""
    shapes = (2 * load.width, load.hidden), (load.hidden, load.width)
    w_up, w_down = (
        torch.nn.Parameter(torch.empty(load.experts, *shape, dtype=load.dtype).normal_(std=0.02))
        for shape in shapes
    )
    found: dict[str, Layer] = {
        "tokenyard": lambda x, ids, w: tokenyard.expert_mlp(x, ids, w, w_up, w_down)
    }
    if liger := peers.find("Liger", peers.liger):
        fused = liger.LigerFusedMoEFunction
        found["Liger"] = lambda x, ids, w: fused.apply(x, w_up, w_down, ids.int(), w)
    if not peers.find("transformers", partial(importlib.import_module, "transformers"), False):
        return found, [w_up, w_down]

    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    # batched_mm copies the weights for every slot, which only a few tokens can afford.
    for backend in ["grouped_mm"] + (["batched_mm"] if load.tokens <= 32 else []):
        config = Qwen3MoeConfig(
            hidden_size=load.hidden, moe_intermediate_size=load.width, num_experts=load.experts
        )
        config._experts_implementation = backend
        with torch.device("meta"):
            module = Qwen3MoeExperts(config)
        module.gate_up_proj, module.down_proj = w_up, w_down
        found[f"transformers {backend}"] = module
    return found, [w_up, w_down]


def comparisons(load: Workload) -> Iterator[Comparison]:
    contenders, parameters = layers(load)
    x, routes = load.random_sets(load.tokens), [load.routing() for _ in range(SETS)]

    @torch.no_grad()
    def forward(layer: Layer, i: int) -> Tensor:
        return layer(x[i], routes[i][1], routes[i][0])

    def both_passes(layer: Layer, i: int) -> list[Tensor]:
        tokens, weights = x[i].detach().requires_grad_(), routes[i][0].detach().requires_grad_()
        out = layer(tokens, routes[i][1], weights)
        return list(torch.autograd.grad(out, [tokens, weights, *parameters], x[i]))

    for name, run in ("layer", forward), ("layer, both passes", both_passes):
        yield Comparison(
            name, {key: partial(run, layer) for key, layer in contenders.items()}, in_graph=False
        )
