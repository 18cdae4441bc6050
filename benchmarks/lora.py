"""Rank-16 adapters on a frozen layer: ours, Unsloth's, and merged on each call as PEFT does."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.layer import Inputs, Layer, random_experts
from benchmarks.peers import unsloth
from benchmarks.workloads import Comparison, Workload

RANK = 16


def comparisons(load: Workload) -> Iterator[Comparison]:
    inputs, (w_up, w_down) = Inputs(load), random_experts(load)
    factors = [
        0.02 * torch.randn(load.experts, *shape, dtype=load.dtype)
        for weight in (w_up, w_down)
        for shape in ((RANK, weight.shape[2]), (weight.shape[1], RANK))
    ]

    def in_factors(
        base: list[Tensor], x: Tensor, ids: Tensor, weights: Tensor, *own: Tensor
    ) -> Tensor:
        up, down = tokenyard.LoRA(own[0], own[1]), tokenyard.LoRA(own[2], own[3])
        return tokenyard.expert_mlp(x, ids, weights, base[0], base[1], lora_up=up, lora_down=down)

    def merged(x: Tensor, ids: Tensor, weights: Tensor, *own: Tensor) -> Tensor:
        return tokenyard.expert_mlp(
            x, ids, weights, w_up + own[1] @ own[0], w_down + own[3] @ own[2]
        )

    found = {
        "tokenyard": Layer(partial(in_factors, [w_up, w_down]), factors),
        "merged": Layer(merged, factors),
    }
    if peers.find("Unsloth", unsloth.module):
        for name in unsloth.BACK_ENDS:
            found[name] = Layer(unsloth.lora_layer(name, w_up, w_down), factors)
    in_int4 = Layer(
        partial(in_factors, [tokenyard.quantize(w, "int4") for w in (w_up, w_down)]), factors
    )
    frozen = Layer(partial(tokenyard.expert_mlp, w_up=w_up, w_down=w_down))
    for operation, way in ("LoRA", inputs.forward), ("LoRA, both passes", inputs.both_passes):
        contenders = {name: way(layer) for name, layer in found.items()}
        floors = {"no adapters": way(frozen), "on int4": way(in_int4)}
        yield Comparison(operation, contenders, floors=floors, graph_calls=inputs.calls)
