"""The whole expert layer, beside Liger's and transformers'."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.workloads import SETS, Comparison, Contender, Workload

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


def bare_gemms(load: Workload, ids: list[Tensor], parameters: list[Tensor]) -> list[Contender]:
    """PyTorch's grouped GEMMs alone, on rows that are already sorted: forward, and both passes."""
    ends = [tokenyard.plan(own, load.experts).offsets[1:] for own in ids]
    count = load.tokens * load.k
    rows = [torch.randn(count, w.shape[2], dtype=load.dtype).requires_grad_() for w in parameters]
    grads = [torch.randn(count, w.shape[1], dtype=load.dtype) for w in parameters]

    def products(i: int) -> list[Tensor]:
        pairs = zip(rows, parameters, strict=True)
        return [torch.nn.functional.grouped_mm(a, w.mT, offs=ends[i]) for a, w in pairs]

    return [
        torch.no_grad()(products),
        lambda i: torch.autograd.grad(products(i), rows + parameters, grads),
    ]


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

    floors: list[dict[str, Contender]] = [{}, {}]
    if x[0].is_cuda and load.hidden % 8 == load.width % 8 == 0:
        bare = bare_gemms(load, [ids for _, ids in routes], parameters)
        floors = [{"GEMMs alone": run} for run in bare]
    passes = {"layer": forward, "layer, both passes": both_passes}
    for (name, run), floor in zip(passes.items(), floors, strict=True):
        runs: dict[str, Contender] = {key: partial(run, layer) for key, layer in contenders.items()}
        yield Comparison(name, runs, floors=floor, in_graph=False)
