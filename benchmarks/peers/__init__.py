"""Other projects' kernels. Each loader returns their module, or raises ImportError."""

import contextlib
import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from benchmarks.peers.loading import load

missing: dict[str, str] = {}
"""Each peer that was wanted but could not be loaded, and why."""


def thin_autotuning() -> None:
    """Keeps Liger's and SonicMoE's combine to their widest tiles.

    They unroll a loop over the tiles of a row, so narrow ones take minutes a shape to compile.
    """
    with contextlib.suppress(ImportError):
        kernel = liger()._token_gather_weighted_sum_kernel
        kernel.configs = [c for c in kernel.configs if c.kwargs["BLOCK_H"] >= 512] or kernel.configs
    installed = partial(importlib.import_module, "sonicmoe.functional.reduction_over_k_gather")
    for module in (lambda: sonic()[1]), installed:
        with contextlib.suppress(ImportError):
            kernel = module().token_gather_sum_kernel
            kernel.configs = [c for c in kernel.configs if c.kwargs["BLOCK_H"] >= 1024]


def find(name: str, loader: Callable[[], Any], needs_gpu: bool = True) -> Any:
    """The peer's module, or None."""
    if needs_gpu and torch.get_default_device().type != "cuda":
        return None
    try:
        return loader()
    except ImportError as error:
        missing[name] = str(error)
        return None


@cache
def megatron() -> Any:
    """Its `moe_utils`."""
    if not hasattr(
        torch.jit, "script"
    ):  # older releases name it on import, and newer torch lacks it
        vars(torch.jit)["script"] = lambda function: function
    return importlib.import_module("megatron.core.transformer.moe.moe_utils")


@cache
def transformer_engine() -> Any:
    """Its `moe_*` functions. The mask map is Triton and works; the index map is compiled."""
    at, unused = "transformer_engine.pytorch", type("Unused", (), {})
    return load(
        f"{at}.permutation",
        {
            "transformer_engine_torch": {},
            f"{at}.constants": {"TE_DType": {}},
            f"{at}.quantized_tensor": {
                "QuantizedTensor": unused,
                "_quantized_tensor_passthrough_ops": set(),
            },
            f"{at}.tensor.float8_tensor": {"Float8Tensor": unused},
            f"{at}.tensor.float8_blockwise_tensor": {"Float8BlockwiseQTensor": unused},
            f"{at}.tensor.mxfp8_tensor": {"MXFP8Tensor": unused},
        },
    )


@cache
def liger() -> Any:
    return load("liger_kernel.ops.fused_moe")


@cache
def sonic() -> tuple[Any, Any]:
    """Its plan and its combine."""

    def powers_of_two(low: int, high: int) -> list[int]:
        return [2**n for n in range(low.bit_length() - 1, high.bit_length())]

    stand_ins = {"sonicmoe.utils": {"get_powers_of_2": powers_of_two}}
    at = "sonicmoe.functional"
    return load(f"{at}.triton_kernels"), load(f"{at}.reduction_over_k_gather", stand_ins)
