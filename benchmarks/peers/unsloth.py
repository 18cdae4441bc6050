"""This is Unsloth's expert layer with LoRA, on either of its two back ends."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

BACK_ENDS = {
    "Unsloth": "forward_native_grouped_mm",
    "Unsloth's Triton": "forward_triton_grouped_gemm",
}


@cache
def module() -> Any:
    return importlib.import_module("unsloth_zoo.temporary_patches.moe_utils")


def lora_layer(back_end: str, w_up: Tensor, w_down: Tensor) -> Callable[..., Tensor]:
    """The weights are unpacked. That is its best case, since its QLoRA dequantises them first."""
    experts: Any = torch.nn.Module()
    experts.num_experts, experts.hidden_dim, experts.intermediate_dim = w_down.shape
    experts.act_fn = torch.nn.SiLU()
    experts.gate_up_proj = torch.nn.Parameter(w_up, requires_grad=False)
    experts.down_proj = torch.nn.Parameter(w_down, requires_grad=False)

    def run(x: Tensor, ids: Tensor, weights: Tensor, *factors: Tensor) -> Any:
        for name, (a, b) in ("gate_up_proj", factors[:2]), ("down_proj", factors[2:]):
            setattr(experts, module().moe_lora_stash_name(name), (a.mT, b.mT, 1.0))
        return getattr(module(), BACK_ENDS[back_end])(experts, x, ids.long(), weights.to(x.dtype))

    return run
