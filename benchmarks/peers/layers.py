"""The whole expert layers of SonicMoE and of OpenAI's triton_kernels, given ids and weights.

Both want gates and ups by turns, so they get a copy of `w_up` in that order.
"""

import importlib
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import tokenyard


def interleaved(w_up: Tensor) -> Tensor:
    return torch.unflatten(w_up, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def in_halves(w_up: Tensor) -> Tensor:
    return torch.unflatten(w_up, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


@cache
def sonic() -> Any:
    """Unlike its plan and its combine, its GEMMs need the whole package and the CuTe DSL."""
    return importlib.import_module("sonicmoe.functional")


def sonic_layer(x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The steps that follow the router in its own top-k layer."""
    steps, (tokens, k), experts = sonic(), ids.shape, len(w_up)
    sizes = experts, experts + 1, *[tokens * k] * 3
    counts, offsets, *orders = (ids.new_empty(size) for size in sizes)
    steps.TC_topk_router_metadata_triton(ids, experts, counts, offsets, *orders)
    routing = *orders, None, False, steps.ActivationType.SWIGLU
    is_inference = not torch.is_grad_enabled()
    rows = steps._UpProjection.apply(
        x, w_up.permute(1, 2, 0), None, offsets, tokens * k, k, *routing, is_inference, False
    )
    out: Tensor = steps._DownProjection.apply(
        *rows, w_down.permute(1, 2, 0), None, weights, offsets, tokens, k, *routing
    )
    return out


@cache
def triton_kernels() -> SimpleNamespace:
    """The version with `matmul_ogs` and `routing`, which vLLM 0.24 holds in `third_party`."""
    names = "matmul_ogs", "routing", "swiglu", "tensor", "tensor_details.layout"
    found = {
        name.split(".")[-1]: importlib.import_module(f"triton_kernels.{name}") for name in names
    }
    return SimpleNamespace(**found)


class TritonKernelsLayer:
    """Forward only. Its own routing needs k to be a power of two and starts from logits, so it is
    given tokenyard's plan, which is quicker."""

    def __init__(self, w_up: Tensor, w_down: Tensor) -> None:
        self._peer = triton_kernels()
        # Its activation adds 1 to the ups, which this bias takes off again.
        self._bias = torch.zeros(w_up.shape[:2], device=w_up.device)
        self._bias[:, 1::2] = -1
        self._up, self._down = self._operand(w_up, True), self._operand(w_down, False)

    def _operand(self, weight: Tensor, is_up: bool) -> tuple[Any, Any]:
        """The weight in the peer's layout, and its precision config."""
        ordered = interleaved if is_up else torch.Tensor.detach
        if not isinstance(weight, tokenyard.QuantizedWeight):
            return ordered(weight).mT, None
        tensors, layouts = self._peer.tensor, self._peer.layout
        codes = tensors.wrap_torch_tensor(ordered(weight.codes).mT, dtype=tensors.FP4)
        scales = tensors.wrap_torch_tensor(ordered(weight.scales).mT)
        layout, options = layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = tensors.convert_layout(codes, layout, **options)
        layout, options = layouts.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        scales = tensors.convert_layout(scales, layout, **options)
        return codes, self._peer.matmul_ogs.PrecisionConfig(weight_scale=scales)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ogs, routing, experts = self._peer.matmul_ogs, self._peer.routing, len(self._bias)
        (up, up_config), (down, down_config) = self._up, self._down
        plan = tokenyard.plan(ids, experts)
        order = plan.sources, plan.rows.flatten()
        tiles = routing.compute_expt_data(plan.counts, experts, ids.numel())
        gates = weights.flatten().index_select(0, plan.sources)
        data = routing.RoutingData(gates, plan.counts, experts, ids.shape[1], tiles)
        function = ogs.FnSpecs("swiglu", self._peer.swiglu.swiglu_fn, ("alpha", "limit"))
        flags = importlib.import_module("triton_kernels.matmul_ogs_details.opt_flags")
        flags.reset_opt_flags_constraints()
        flags.update_opt_flags_constraints({} if up_config is None else {"split_k": 1})
        rows = ogs.matmul_ogs(
            x,
            up,
            self._bias,
            data,
            gather_indx=routing.GatherIndx(*order),
            precision_config=up_config,
            fused_activation=ogs.FusedActivation(function, (1.0, 1e4), 2),
        )
        out: Tensor = ogs.matmul_ogs(
            rows,
            down,
            None,
            data,
            scatter_indx=routing.ScatterIndx(*order[::-1]),
            precision_config=down_config,
            gammas=gates,
        )
        return out
