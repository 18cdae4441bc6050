"""These write tiny checkpoints as their publishers do, beside dense ones of the same values."""

import json
import shutil

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models
import tokenyard as ty
from tokenyard.hf._dialects import dialect_of
from tokenyard.hf._dialects.dialect import Stored

F32 = torch.float32
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[32, 32])
INT4 = dict(num_bits=4, type="int", strategy="group", group_size=32)


def compressed(format, **weights):
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups)


_GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=False)
_FP4 = dict(type="float", num_bits=4)
DIALECTS = {
    "gptq": _GPTQ,
    "gptq v2": _GPTQ | dict(checkpoint_format="gptq_v2"),
    "gptq 8": _GPTQ | dict(bits=8, sym=True),
    "awq": dict(quant_method="awq", bits=4, group_size=32, version="gemm"),
    "modelopt": dict(quant_method="modelopt", quant_algo="NVFP4"),
    "int4": compressed("pack-quantized", **INT4, symmetric=False),
    "int8 in words": compressed("pack-quantized", **INT4 | dict(num_bits=8)),
    "int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "fp8": compressed("float-quantized", type="float", strategy="block", block_structure=[16, 32]),
    "mxfp4": compressed("mxfp4-pack-quantized", **_FP4, group_size=32),
    "nvfp4": compressed("nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16),
}


def dense_model(name="qwen3_moe", width=64, **changes):
    """Its experts are small enough not to swamp the rest."""
    own = "moe_intermediate_size" if name.startswith(("qwen", "gemma")) else "intermediate_size"
    model = tiny_models.build(name, **{"hidden_size": 64, own: width} | changes)
    for module in tiny_models.experts_modules(model):
        module.gate_up_proj.data /= 8
    return model


def saved(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors, **config):
    """This writes three shards."""
    for file in folder.glob("*.safetensors"):
        file.unlink()
    homes = {key: f"part-{i % 3}.safetensors" for i, key in enumerate(tensors)}
    for shard in set(homes.values()):
        own = {k: t.contiguous().clone() for k, t in tensors.items() if homes[k] == shard}
        save_file(own, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config_of(folder) | config))


def packer(config):
    """test_dialects.py has compared the dialect's writing with its makers'."""
    dialect = dialect_of(config)

    def pack(matrix):
        is_in_words = config.get("format") == "pack-quantized"
        scheme = dialect.scheme("m", Stored("m", {"codes": "_packed" * is_in_words}, {}))
        weight = ty.quantize(matrix[None], scheme.format, block=scheme.block)
        if weight.zeros is not None:
            weight.zeros.clamp_(min=1)
        if weight.row_scales is not None:
            weight.row_scales *= 1 + torch.rand(()) / 8
        like = {"groups": None} if config["quant_method"] == "gptq" else {}
        tensors = dialect.write(scheme, weight, like).items()
        return weight, {dialect.new_ending(scheme, role): t.squeeze(0) for role, t in tensors}

    return pack


def publish(folder, config, pack=None, model=None, is_packed=lambda key: "layers.1." in key):
    """Writes folder/packed, and returns an eager model of the same values from folder/dense.

    pack(matrix) gives a QuantizedWeight, and its tensors by the endings of their keys.
    """
    model, pack = model or dense_model(), pack or packer(config)
    model.save_pretrained(folder / "dense")
    values, stored = saved(folder / "dense"), {}
    for key, value in values.items():
        tensors = {"": value}
        if key.endswith("_proj.weight") and is_packed(key):
            weight, tensors = pack(value)
            values[key] = weight.dequantize(F32)[0]
        for ending, tensor in tensors.items():
            stored[(key.removesuffix(".weight") if ending[:1] == "." else key) + ending] = tensor
    shutil.copytree(folder / "dense", folder / "packed")
    rewrite(folder / "dense", values)
    rewrite(folder / "packed", stored, quantization_config=config)
    return type(model).from_pretrained(folder / "dense", experts_implementation="eager", dtype=F32)


def load(folder, **options):
    return ty.hf.load(folder, **{"dtype": F32} | options)


def packed_in(model):
    return [weight for weight in model.parameters() if isinstance(weight, ty.QuantizedWeight)]


def eager(folder):
    """transformers loads it by itself."""
    options = dict(experts_implementation="eager", dtype=F32)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def int4_pair(folder, name="qwen3_moe", **sizes):
    """Writes folder/packed, and folder/dense with the same values. Returns both models."""
    dense_model(name, **sizes).save_pretrained(folder / "plain")
    load(folder / "plain", quantize="int4").save_pretrained(folder / "packed")
    stock = eager(folder / "plain")
    for module in tiny_models.experts_modules(stock):
        for weight in module.gate_up_proj, module.down_proj:
            stored = weight.data.mT if module.is_transposed else weight.data
            stored.copy_(ty.quantize(stored, "int4").dequantize())
    stock.save_pretrained(folder / "dense")
    return load(folder / "packed"), stock


def lora_config(**options):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    defaults = dict(
        r=2, lora_alpha=5, init_lora_weights=False, target_modules=[], target_parameters=stacks
    )
    return peft.LoraConfig(**defaults | options)


def adapted(model, *configs):
    """The adapters are the same in every model."""
    first, *others = configs or [lora_config()]
    torch.manual_seed(1)
    model = peft.get_peft_model(model, first)
    for index, other in enumerate(others):
        model.add_adapter(f"other{index}", other)
    return model


def save_tokenizer(folder, words):
    """It has a token for each word. The first stands for padding, the end and any other word."""
    numbers = {word: index for index, word in enumerate(words)}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, words[0]))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_word, pad_token=words[0], eos_token=words[0]
    ).save_pretrained(folder)
