"""Writes tests/python/data/makers.safetensors: random packed matrices, and the values that each
dialect's makers decode from them. It needs auto-round, nvidia-modelopt and compressed-tensors."""

from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import decompress_module
from compressed_tensors.quantization import QuantizationScheme, QuantizationStatus
from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor

OUTPUTS, INPUTS, GROUP = 32, 64, 32
GROUPS = INPUTS // GROUP
Tensors = dict[str, Tensor]


def octets(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def words(rows: int, cols: int) -> Tensor:
    return octets(rows, 4 * cols).view(torch.int32)


def scales(*shape: int) -> Tensor:
    """Their products with any code are exact in float16."""
    return torch.randint(1, 8, shape) / 64


def gptq(bits: int, is_v1: bool) -> Tensors:
    layer = (qlinear_torch_zp if is_v1 else qlinear_torch).QuantLinear(
        bits, GROUP, INPUTS, OUTPUTS, False
    )
    layer.qweight, layer.scales = words(*layer.qweight.shape), scales(GROUPS, OUTPUTS).half()
    zeros = octets(GROUPS, OUTPUTS * bits // 8)
    layer.qzeros = (zeros & 0xEB if bits == 4 else zeros.fill_(128 - is_v1)).view(torch.int32)
    stored = {f".{name}": getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    return stored | {"values": layer(torch.eye(INPUTS)).T}


def awq() -> Tensors:
    parts = words(INPUTS, OUTPUTS // 8), words(GROUPS, OUTPUTS // 8), scales(GROUPS, OUTPUTS).half()
    stored = dict(zip((".qweight", ".qzeros", ".scales"), parts, strict=True))
    return stored | {"values": dequantize_gemm(*parts, 4, GROUP).T}


def nvfp4_scales() -> Tensor:
    return (400 * torch.rand(OUTPUTS, INPUTS // 16)).to(torch.float8_e4m3fn)


def modelopt() -> Tensors:
    codes, own, whole = octets(OUTPUTS, INPUTS // 2), nvfp4_scales(), torch.rand(()) / 1000
    weight = NVFP4QTensor(torch.Size([OUTPUTS, INPUTS]), torch.float32, codes)
    values = weight.dequantize(scale=own, double_scale=whole, block_sizes={-1: 16})
    return {".weight": codes, ".weight_scale": own, ".weight_scale_2": whole, "values": values}


def compressed(format: str, weights: dict[str, object], **parts: Tensor) -> Tensors:
    module = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    del module.weight
    for name, part in parts.items():
        module.register_parameter(name, torch.nn.Parameter(part, requires_grad=False))
    vars(module).update(
        quantization_scheme=QuantizationScheme(targets=["Linear"], weights=weights, format=format),
        quantization_status=QuantizationStatus.COMPRESSED,
    )
    decompress_module(module)
    return {f".{name}": part for name, part in parts.items()} | {"values": module.weight.data}


def main() -> None:
    torch.manual_seed(0)
    grouped = dict(strategy="group", group_size=GROUP)
    shape, fp4 = torch.tensor([OUTPUTS, INPUTS]), dict(type="float", num_bits=4)
    cases = {
        "gptq": gptq(4, True),
        "gptq v2": gptq(4, False),
        "gptq 8": gptq(8, True),
        "awq": awq(),
        "modelopt": modelopt(),
        "int4": compressed(
            "pack-quantized",
            grouped | dict(num_bits=4, symmetric=False),
            weight_packed=words(OUTPUTS, INPUTS // 8),
            weight_scale=scales(OUTPUTS, GROUPS),
            weight_zero_point=words(OUTPUTS // 8, GROUPS),
            weight_shape=shape,
        ),
        "int8 in words": compressed(
            "pack-quantized",
            grouped | dict(num_bits=8),
            weight_packed=words(OUTPUTS, INPUTS // 4),
            weight_scale=scales(OUTPUTS, GROUPS),
            weight_shape=shape,
        ),
        "int8": compressed(
            "int-quantized",
            dict(num_bits=8, strategy="channel"),
            weight=octets(OUTPUTS, INPUTS).view(torch.int8),
            weight_scale=scales(OUTPUTS, 1),
        ),
        "fp8": compressed(
            "float-quantized",
            dict(type="float", num_bits=8, strategy="block", block_structure=[16, 32]),
            weight=(64 * torch.randn(OUTPUTS, INPUTS)).to(torch.float8_e4m3fn),
            weight_scale=scales(2, 2),
        ),
        "mxfp4": compressed(
            "mxfp4-pack-quantized",
            grouped | fp4 | dict(scale_dtype=torch.uint8),
            weight_packed=octets(OUTPUTS, INPUTS // 2),
            weight_scale=octets(OUTPUTS, GROUPS) % 8 + 120,
        ),
        "nvfp4": compressed(
            "nvfp4-pack-quantized",
            fp4 | dict(strategy="tensor_group", group_size=16),
            weight_packed=octets(OUTPUTS, INPUTS // 2),
            weight_scale=nvfp4_scales(),
            weight_global_scale=1000 + 999 * torch.rand(1),
        ),
    }
    tensors = {
        f"{case}/{key}": t.contiguous().clone()
        for case, own in cases.items()
        for key, t in own.items()
    }
    save_file(tensors, Path(__file__).parents[1] / "tests/python/data/makers.safetensors")


if __name__ == "__main__":
    main()
