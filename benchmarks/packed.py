"""The layer on packed weights, beside the same layer on their unpacked values."""

from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import tokenyard
from benchmarks import peers
from benchmarks.layer import Inputs, Layer, random_experts
from benchmarks.peers import layers
from benchmarks.workloads import Comparison, Workload
from tokenyard._formats.formats import FormatName


def comparisons(load: Workload) -> Iterator[Comparison]:
    inputs, experts = Inputs(load), random_experts(load)
    for format in get_args(FormatName):
        packed = [tokenyard.quantize(weight, format) for weight in experts]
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
        forward = {name: inputs.forward(layer) for name, layer in found.items()}
        if format == "mxfp4" and peers.find("triton_kernels", layers.triton_kernels):
            forward["triton_kernels"] = inputs.forward(Layer(layers.TritonKernelsLayer(*packed)))
        yield Comparison(format, forward, **options)
        both = {name: inputs.both_passes(layer) for name, layer in found.items()}
        yield Comparison(f"{format}, both passes", both, **options)
