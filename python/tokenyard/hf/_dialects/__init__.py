"""Each module here reads and writes one family of packed checkpoints."""

from tokenyard._formats.formats import FORMATS, FormatName
from tokenyard.hf._dialects.auto_round import AutoRound
from tokenyard.hf._dialects.awq import Awq
from tokenyard.hf._dialects.compressed_tensors import CompressedTensors
from tokenyard.hf._dialects.dialect import Config, Dialect, Scheme, lacking, word
from tokenyard.hf._dialects.fp8 import Fp8
from tokenyard.hf._dialects.gptq import Gptq
from tokenyard.hf._dialects.modelopt import ModelOpt
from tokenyard.hf._dialects.mxfp4 import Mxfp4

_DIALECTS: dict[str, type[Dialect]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
# transformers raises for a configuration without `quant_method`, and only warns of one that it does
# not know. So a checkpoint that it would misread has its method here. That is packed format 2.
_OWN_METHOD = "tokenyard_quant_method"


def dialect_of(config: Config) -> Dialect:
    config = dict(config)
    if _OWN_METHOD in config:
        config["quant_method"] = config.pop(_OWN_METHOD)
    method = word(config.get("quant_method")).replace("_", "-").removeprefix("intel/")
    is_modelopt = not method and ("quant_algo" in config or "quantization" in config)
    if is_modelopt or method.startswith("modelopt"):
        return ModelOpt(config)
    if method not in _DIALECTS:
        raise lacking(f"the quant_method {config.get('quant_method')!r}")
    return _DIALECTS[method](config)


def hidden_from_others(config: Config) -> Config:
    return {
        _OWN_METHOD if name == "quant_method" else name: value for name, value in config.items()
    }


def new_layout(format: FormatName, is_gpt_oss: bool) -> tuple[Dialect, Scheme]:
    """Gives the dialect and the scheme in which weights from `quantize` are saved."""
    is_int, block = format.startswith("int"), FORMATS[format].block
    scheme = Scheme(format, block, FORMATS[format].has_zeros, is_int)
    if format == "fp8":
        config = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[*block])
        return Fp8(config), scheme
    if format == "mxfp4" and is_gpt_oss:
        return Mxfp4(dict(quant_method="mxfp4")), scheme
    if format == "nvfp4":  # transformers would ignore compressed-tensors' global scales.
        return ModelOpt(dict(quant_algo="W4A16_NVFP4", group_size=block[1])), scheme
    weights = dict(
        type="int" if is_int else "float",
        num_bits=8 // FORMATS[format].per_byte,
        symmetric=not scheme.has_zeros,
        strategy="group",
        group_size=block[1],
    )
    compressed = dict(
        quant_method="compressed-tensors",
        format="pack-quantized" if is_int else "mxfp4-pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": dict(targets=["Linear"], weights=weights)},
    )
    return CompressedTensors(compressed), scheme


def is_hidden(config: Config) -> bool:
    return _OWN_METHOD in config
