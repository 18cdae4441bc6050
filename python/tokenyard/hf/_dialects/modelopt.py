"""NVIDIA's ModelOpt publishes NVFP4 and FP8, for the whole model or module by module."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects.dialect import (
    FLOATS,
    OP,
    WHOLE,
    Config,
    Dialect,
    Scheme,
    Stored,
    lacking,
    word,
)

_NVFP4 = Scheme("nvfp4", (1, 16))
_SCHEMES = {
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
    "fp8": Scheme("fp8", (WHOLE, WHOLE)),
    "fp8_per_channel_per_token": Scheme("fp8", (1, WHOLE)),
    "fp8_pb_wo": Scheme("fp8", (128, 128)),
    "mxfp8": Scheme("fp8", (1, 32)),
}


def _scheme_of(settings: Config) -> Scheme:
    algorithm, size = settings.get("quant_algo"), settings.get("group_size")
    if (scheme := _SCHEMES.get(word(algorithm))) is None:
        raise lacking(f"ModelOpt with quant_algo={algorithm!r}")
    if scheme == _NVFP4 and size not in (None, 16):
        raise lacking(f"NVFP4 with group_size={size!r}")
    return scheme


class ModelOpt(Dialect):
    ENDINGS: ClassVar = {"codes": ("",), "scales": ("_scale",), "global scale": ("_scale_2",)}
    DENSE_LISTS = ("ignore", "exclude_modules")

    def __init__(self, config: Config) -> None:
        """hf_quant_config.json has the settings one level down."""
        flat = {name: value for name, value in config.items() if name != "quantization"}
        super().__init__({"quant_method": "modelopt"} | flat | config.get("quantization", {}))
        is_mixed = word(self.config.get("quant_algo")) == "mixed_precision"
        layers = self.config.get("quantized_layers", {}) if is_mixed else {"": self.config}
        self.schemes = {name: _scheme_of(settings) for name, settings in layers.items()}

    def scheme(self, module: str, stored: Stored) -> Scheme:
        """An entry for a block of experts holds for each of them."""
        while module and module not in self.schemes:
            module = module.rpartition(".")[0]
        if module not in self.schemes:
            raise ValueError(f"{OP}: {stored.stem} is packed, but is not among quantized_layers")
        return self.schemes[module]

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        if scheme.format == "fp8":
            return stored.weight(scheme, stored.matrices("codes", torch.float8_e4m3fn))
        codes = stored.matrices("codes", torch.uint8)
        scales = stored.shaped("global scale", (len(codes), 1), *FLOATS).float().to(codes.device)
        return stored.weight(scheme, codes, row_scales=scales.expand(codes.shape[:2]))

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        tensors = {"codes": weight.codes, "scales": weight.scales}
        if weight.row_scales is not None:
            tensors["global scale"] = weight.row_scales[:, 0]
        return tensors

    def with_dense(self, modules: list[str], were_packed: bool) -> Config:
        config, dense = super().with_dense(modules, were_packed), set(modules)
        if layers := config.get("quantized_layers"):
            config["quantized_layers"] = {k: v for k, v in layers.items() if k not in dense}
        return config
