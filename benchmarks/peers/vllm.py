"""These are vLLM's layers for packed weights: Marlin, DeepGEMM and its own Triton kernels.

Each function converts two weights once, and gives a forward pass that takes x, ids and weights.
"""

import importlib
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tokenyard import QuantizedWeight

Forward = Callable[[Tensor, Tensor, Tensor], Any]
_MOE = "model_executor.layers.fused_moe"
_FORMATS = "model_executor.layers.quantization.utils"
_FILES = {
    "ops": "_custom_ops",
    "types": "scalar_type",
    "marlin": f"{_MOE}.experts.marlin_moe",
    "marlin_int4": f"{_FORMATS}.marlin_utils",
    "marlin_fp4": f"{_FORMATS}.marlin_utils_fp4",
    "marlin_fp8": f"{_FORMATS}.marlin_utils_fp8",
    "triton": f"{_MOE}.fused_moe",
    "rounding": f"{_FORMATS}.fp8_utils",
    "movement": f"{_MOE}.deep_gemm_utils",
    "deep_gemm": "utils.deep_gemm",
}


@cache
def modules() -> SimpleNamespace:
    found = {name: importlib.import_module(f"vllm.{file}") for name, file in _FILES.items()}
    return SimpleNamespace(**found)


def _fp8(weight: QuantizedWeight) -> Tensor:
    return weight.codes.view(torch.float8_e4m3fn)


def _symmetric_int4_for_marlin(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    vllm, (experts, outputs, inputs) = modules(), weight.shape
    words, scales = weight.codes.view(torch.int32).mT.contiguous(), weight.scales.mT.contiguous()
    return (
        vllm.ops.gptq_marlin_moe_repack(words, words.new_empty(experts, 0), inputs, outputs, 4),
        vllm.marlin_int4.marlin_moe_permute_scales(scales, inputs, outputs, weight.block[1]),
    )


def marlin(up: QuantizedWeight, down: QuantizedWeight) -> Forward:
    """It takes FP8, MXFP4 and int4 without zeros."""
    vllm, (experts, hidden, width) = modules(), down.shape
    types = vllm.types.scalar_types
    layer = SimpleNamespace(
        num_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=width,
        weight_block_size=list(up.block),
        w13_weight=up.codes,
        orig_dtype=up.dtype,
        params_dtype=up.dtype,
    )
    if up.format == "fp8":
        kind, prepare = types.float8_e4m3fn, vllm.marlin_fp8.prepare_fp8_moe_layer_for_marlin
        tensors = prepare(layer, _fp8(up), _fp8(down), up.scales, down.scales)
    elif up.format == "mxfp4":
        kind, prepare = types.float4_e2m1f, vllm.marlin_fp4.prepare_moe_mxfp4_layer_for_marlin
        tensors = prepare(layer, up.codes, down.codes, up.scales, down.scales, None, None)
    else:
        codes, scales = zip(*map(_symmetric_int4_for_marlin, (up, down)), strict=True)
        kind, tensors = types.uint4b8, (*codes, *scales)
    workspace = vllm.marlin_int4.marlin_make_workspace_new(up.device, 4)
    return lambda x, ids, weights: vllm.marlin.fused_marlin_moe(
        x, *tensors[:2], None, None, *tensors[2:4], weights, ids, kind.id, workspace=workspace
    )


def triton_fp8(up: QuantizedWeight, down: QuantizedWeight) -> Forward:
    """It has FP8 products, in the tiles that vLLM chooses for the card."""
    options = dict(w1_scale=up.scales, w2_scale=down.scales, block_shape=list(up.block))
    return lambda x, ids, weights: modules().triton.fused_experts_impl(
        x, _fp8(up), _fp8(down), weights, ids, use_fp8_w8a8=True, **options
    )


def deep_gemm(up: QuantizedWeight, down: QuantizedWeight) -> Forward:
    """It has FP8 products, between the same kernels as in vLLM's `DeepGemmExperts`."""
    vllm = modules()

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rounded = vllm.rounding.per_token_group_quant_fp8(x, up.block[1])
        *rows, experts, places, alignment = vllm.movement.deepgemm_moe_permute(
            *rounded, ids, len(up), None, None
        )

        def product(operand: Any, weight: QuantizedWeight) -> Tensor:
            out = x.new_empty(len(experts), weight.shape[1])
            with vllm.deep_gemm.mk_alignment_scope(alignment):
                vllm.deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                    tuple(operand), (_fp8(weight), weight.scales), out, experts
                )
            return out

        activate = vllm.rounding.silu_mul_per_token_group_quant_fp8_colmajor
        outputs = product(activate(product(rows, up), use_ue8m0=False), down)
        y = torch.empty_like(x)
        vllm.movement.deepgemm_unpermute_and_reduce(outputs, ids, weights, places, None, y)
        return y

    return forward
