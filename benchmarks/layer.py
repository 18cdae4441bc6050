"""The whole expert layer, beside its peers and the least that it could take."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.peers import flashinfer, layers
from benchmarks.workloads import SETS, Comparison, Contender, Workload


class Layer(NamedTuple):
    run: Callable[..., Tensor]
    """Takes x, ids, routing weights, and then the parameters."""
    parameters: Sequence[Tensor] = ()


class Inputs:
    """Tokens and routings, and the two ways to run a layer on them."""

    def __init__(self, load: Workload) -> None:
        self.x = load.random_sets(load.tokens)
        self.weights, ids = zip(*(load.routing() for _ in range(SETS)), strict=True)
        self.ids = [own.int() for own in ids]
        # A large layer's gradients would fill the memory of a longer graph.
        self.calls = SETS if load.tokens < 1024 else 2

    def forward(self, layer: Layer) -> Contender:
        return torch.no_grad()(
            lambda i: layer.run(self.x[i], self.ids[i], self.weights[i], *layer.parameters)
        )

    def both_passes(self, layer: Layer) -> Contender:
        """Gives the gradients of the tokens, the routing weights and the parameters."""

        def run(i: int) -> Sequence[Tensor]:
            inputs = self.x[i], self.weights[i], *layer.parameters
            x, *rest = leaves = [t.detach().requires_grad_() for t in inputs]
            return torch.autograd.grad(layer.run(x, self.ids[i], *rest), leaves, self.x[i])

        return run


def random_experts(load: Workload) -> list[Tensor]:
    shapes = (2 * load.width, load.hidden), (load.hidden, load.width)
    return [torch.empty(load.experts, *s, dtype=load.dtype).normal_(std=0.02) for s in shapes]


def transformers_layer(load: Workload, backend: str) -> Callable[..., Tensor]:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=load.hidden, moe_intermediate_size=load.width, num_experts=load.experts
    )
    config._experts_implementation = backend
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)

    def run(x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        parameters = {"gate_up_proj": w_up, "down_proj": w_down}
        out: Tensor = torch.func.functional_call(module, parameters, (x, ids.long(), weights))
        return out

    return run


def trainable_layers(load: Workload, experts: list[Tensor]) -> dict[str, Layer]:
    found = {"tokenyard": Layer(tokenyard.expert_mlp, experts)}
    if peers.find("SonicMoE's layer", layers.sonic):
        found["SonicMoE"] = Layer(layers.sonic_layer, [layers.interleaved(experts[0]), experts[1]])
    if liger := peers.find("Liger", peers.liger):
        fused = liger.LigerFusedMoEFunction
        found["Liger"] = Layer(
            lambda x, ids, w, up, down: fused.apply(x, up, down, ids, w), experts
        )
    if peers.find("transformers", partial(importlib.import_module, "transformers"), False):
        # batched_mm copies the weights for every slot, which only a few tokens can afford.
        is_small = load.tokens <= (32 if experts[0].is_cuda else 1)
        for backend in ["grouped_mm"] + ["batched_mm"] * is_small:
            found[f"transformers {backend}"] = Layer(transformers_layer(load, backend), experts)
    return found


def bare_gemms(load: Workload, inputs: Inputs, experts: list[Tensor]) -> list[dict[str, Contender]]:
    """PyTorch's grouped GEMMs alone, on rows that are already sorted: forward, and both passes."""
    if load.dtype != torch.bfloat16 or load.hidden % 8 != 0 or load.width % 8 != 0:
        return [{}, {}]
    ends = [tokenyard.plan(own, load.experts).offsets[1:] for own in inputs.ids]
    count = load.tokens * load.k
    rows, grads = (
        [torch.randn(count, w.shape[d], dtype=load.dtype) for w in experts] for d in (2, 1)
    )

    def products(i: int, tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(tensors[:2], tensors[2:], strict=True)
        return [torch.nn.functional.grouped_mm(a, w.mT, offs=ends[i]) for a, w in pairs]

    def both_passes(i: int) -> Sequence[Tensor]:
        leaves = [t.detach().requires_grad_() for t in rows + experts]
        return torch.autograd.grad(products(i, leaves), leaves, grads)

    return [{"GEMMs alone": lambda i: products(i, rows + experts)}, {"GEMMs alone": both_passes}]


def cpu_floors(load: Workload, inputs: Inputs, experts: list[Tensor]) -> list[dict[str, Contender]]:
    """Forward, reading as many weights as were chosen, and one dense GEMM of as many operations."""
    chosen = [len(ids.unique()) for ids in inputs.ids]
    rows = torch.randn(load.tokens * load.k, load.hidden, dtype=load.dtype)
    dense = torch.randn(3 * load.width, load.hidden, dtype=load.dtype)

    def read(i: int) -> list[Tensor]:
        return [
            w.view(torch.uint8)[: chosen[i]].flatten().view(torch.float32).sum() for w in experts
        ]

    return [{"reading the weights": read, "dense GEMM": lambda i: rows @ dense.T}, {}]


def comparisons(load: Workload) -> Iterator[Comparison]:
    inputs, experts = Inputs(load), random_experts(load)
    found = trainable_layers(load, experts)
    floors = (bare_gemms if experts[0].is_cuda else cpu_floors)(load, inputs, experts)
    waiting = {name for name in found if name.startswith(("transformers", "Liger"))}
    forward = {name: inputs.forward(layer) for name, layer in found.items()}
    if peers.find("triton_kernels", layers.triton_kernels):
        forward["triton_kernels"] = inputs.forward(Layer(layers.TritonKernelsLayer(*experts)))
    # Its tuning leaves out the narrow tiles that small batches would want.
    if load.tokens * load.k >= 128 * load.experts and peers.find("FlashInfer", flashinfer.modules):
        peer = flashinfer.FlashInferLayer(experts[0], experts[1], inputs.ids)
        forward["FlashInfer"] = inputs.forward(Layer(peer))
    yield Comparison("layer", forward, floors=floors[0], graph_calls=inputs.calls, waiting=waiting)
    yield Comparison(
        "layer, both passes",
        {name: inputs.both_passes(layer) for name, layer in found.items()},
        floors=floors[1],
        graph_calls=inputs.calls,
        waiting=waiting,
        readers={"SonicMoE": lambda grads: [*grads[:2], layers.in_halves(grads[2]), grads[3]]},
    )
