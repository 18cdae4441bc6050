"""The layer on packed weights, beside its peers and the same layer on their unpacked values."""

from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

from torch import Tensor

import tokenyard
from benchmarks import peers
from benchmarks.layer import Inputs, Layer, random_experts
from benchmarks.peers import layers, vllm
from benchmarks.workloads import Comparison, Workload
from tokenyard import QuantizedWeight
from tokenyard._formats.formats import FormatName

GPTQ = "symmetric int4"
"""Its groups have 128 inputs, as in GPTQ's checkpoints. That is Marlin's best case."""
DEEP_GEMM_TOKENS = 128
"""vLLM gives DeepGEMM no smaller batch."""


def pack(weight: Tensor, format: Any) -> QuantizedWeight:
    if format != GPTQ:
        return tokenyard.quantize(weight, format)
    packed = tokenyard.quantize(weight, "int4", block=(1, 128))
    return QuantizedWeight("int4", packed.codes, packed.scales, block=packed.block)


def rivals(load: Workload, format: str, packed: list[QuantizedWeight]) -> dict[str, Layer]:
    """These have only a forward pass."""
    found = {}
    if format == "mxfp4" and peers.find("triton_kernels", layers.triton_kernels):
        found["triton_kernels"] = Layer(layers.TritonKernelsLayer(*packed))
    fits = load.hidden % 256 == 0 and load.width % 128 == 0
    if fits and format in ("fp8", "mxfp4", GPTQ) and peers.find("vLLM", vllm.modules):
        found["Marlin"] = Layer(vllm.marlin(*packed))
        if format == "fp8":
            found["vLLM's Triton"] = Layer(vllm.triton_fp8(*packed))
        if format == "fp8" and load.tokens >= DEEP_GEMM_TOKENS:
            found["DeepGEMM"] = Layer(vllm.deep_gemm(*packed))
    return found


def comparisons(load: Workload) -> Iterator[Comparison]:
    inputs, experts = Inputs(load), random_experts(load)
    for format in *get_args(FormatName), GPTQ:
        packed = [pack(weight, format) for weight in experts]
        unpacked = [weight.dequantize() for weight in packed]
        found = {
            name: Layer(partial(tokenyard.expert_mlp, w_up=w_up, w_down=w_down))
            for name, (w_up, w_down) in (("tokenyard", packed), ("unpacked", unpacked))
        }
        options: dict[str, Any] = dict(graph_calls=inputs.calls)
        if format == "fp8":
            w_up, w_down = packed
            in_fp8 = partial(tokenyard.expert_mlp, w_up=w_up, w_down=w_down, allow_fp8=True)
            found["allow_fp8"], options["tolerance"] = Layer(in_fp8), 0.1
        everyone = found | rivals(load, format, packed)
        forward = {name: inputs.forward(layer) for name, layer in everyone.items()}
        yield Comparison(format, forward, **options)
        both = {name: inputs.both_passes(layer) for name, layer in found.items()}
        yield Comparison(f"{format}, both passes", both, **options)
