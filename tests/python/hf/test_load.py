"""hf.load on checkpoints that are written here as their publishers write them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tokenyard as ty
from helpers import DATA, DEVICES, FORMATS, assert_all_equal, assert_close, parts
from tiny_models import experts_modules, forward

F32 = torch.float32
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[32, 32])


def compressed(format, **weights):
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups)


def save_dense(folder, is_gpt_oss=False, width=64, layers=2):
    sizes = dict(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    config = (
        transformers.GptOssConfig(**sizes, num_local_experts=3)
        if is_gpt_oss
        else transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=width, num_experts=3)
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def eager(folder):
    options = dict(experts_implementation="eager", dtype=F32)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def stacks(model):
    return [w for m in experts_modules(model) for w in (m.gate_up_proj, m.down_proj)]


def set_quantization(folder, quantization):
    file = folder / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization})
    )


# Each of these packs one matrix. It gives what that then stands for, and its tensors by suffix.


def block_fp8(matrix, scale_dtype=F32):
    packed = ty.quantize(matrix[None], "fp8", block=(32, 32))
    scales = packed.scales if scale_dtype == F32 else packed.scales.to(torch.float8_e8m0fnu)
    stored = scales.view(torch.uint8) if scale_dtype == torch.uint8 else scales
    weight = ty.QuantizedWeight("fp8", packed.codes, scales, block=(32, 32))
    return weight, {"": packed.codes[0], "_scale_inv": stored[0]}


def whole_fp8(matrix):
    weight = ty.quantize(matrix[None], "fp8", block=matrix.shape)
    return weight, {"": weight.codes[0], "_scale_inv": weight.scales.view(())}


def channel_fp8(matrix):
    weight = ty.quantize(matrix[None], "fp8", block=(1, matrix.shape[1]))
    return weight, {"": weight.codes[0], "_scale": weight.scales[0]}


def fp4(matrix, scale_dtype):
    weight = ty.quantize(matrix[None], "mxfp4")
    scales = weight.scales[0].view(torch.float8_e8m0fnu).to(scale_dtype)
    return weight, {"": weight.codes[0].view(torch.int8), "_scale_inv": scales}


def int4(matrix, is_symmetric):
    """A symmetric checkpoint may hold zeros, which mean nothing."""
    packed = ty.quantize(matrix[None], "int4")
    nibbles = packed.zeros[0].mT
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).flatten().view(torch.int32)
    words = words.view(len(nibbles), -1).mT
    tensors = {
        "_packed": packed.codes[0].view(torch.int32),
        "_scale": packed.scales[0],
        "_zero_point": words,
        "_shape": torch.tensor(matrix.shape),
    }
    return ty.QuantizedWeight(
        "int4", packed.codes, packed.scales
    ) if is_symmetric else packed, tensors


INT4 = dict(num_bits=4, type="int", strategy="group", group_size=32)
SCHEMES = {
    "fp8": (FP8, block_fp8),
    "fp8 with e8m0": (FP8, lambda m: block_fp8(m, torch.float8_e8m0fnu)),
    "fp8 with e8m0 as bytes": (FP8, lambda m: block_fp8(m, torch.uint8)),
    "fp8 by matrix": (FP8 | dict(weight_block_size=None), whole_fp8),
    "fp8 by channel": (
        compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
        channel_fp8,
    ),
    "fp4": (FP8 | dict(expert_dtype="fp4"), lambda m: fp4(m, torch.float8_e8m0fnu)),
    "fp4 with float scales": (FP8 | dict(expert_dtype="fp4"), lambda m: fp4(m, F32)),
    "int4": (compressed("pack-quantized", **INT4, symmetric=True), lambda m: int4(m, True)),
    "int4 with zeros": (
        compressed("pack-quantized", **INT4, symmetric=False),
        lambda m: int4(m, False),
    ),
}


def publish(folder, scheme, width=64, is_packed=lambda key: "layers.1." in key):
    """Writes three shards, and returns a dense model of the same values."""
    quantization, pack = SCHEMES[scheme]
    dense, packed = save_dense(folder / "dense", width=width), folder / "packed"
    values, stored = load_file(dense / "model.safetensors"), {}
    for key, value in values.items():
        tensors = {"": value}
        if key.endswith("_proj.weight") and is_packed(key):
            weight, tensors = pack(value)
            values[key] = weight.dequantize(F32)[0]
        stored |= {key + suffix: t.contiguous() for suffix, t in tensors.items()}
    save_file(values, dense / "model.safetensors", {"format": "pt"})
    shutil.copytree(dense, packed, ignore=shutil.ignore_patterns("*.safetensors"))
    homes = {key: f"part-{i % 3}.safetensors" for i, key in enumerate(stored)}
    for shard in set(homes.values()):
        save_file(
            {k: t for k, t in stored.items() if homes[k] == shard}, packed / shard, {"format": "pt"}
        )
    (packed / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": homes})
    )
    set_quantization(packed, quantization)
    return eager(dense)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("scheme", "width"), [*((name, 64) for name in SCHEMES), ("fp8", 40)])
def test_packed_layers_stay_packed_and_are_saved_again(tmp_path, scheme, width, where):
    expected = forward(publish(tmp_path, scheme, width))
    model = ty.hf.load(tmp_path / "packed", dtype=F32, device_map=where)
    assert [isinstance(w, ty.QuantizedWeight) for w in stacks(model)] == [False, False, True, True]
    assert_close(forward(model).cpu(), expected, 1e-5)
    model.save_pretrained(tmp_path / "again")
    again = ty.hf.load(tmp_path / "again", dtype=F32, device_map=where)
    assert torch.equal(forward(again), forward(model))
    assert all(
        torch.equal(parts(a)[0], parts(b)[0])
        for a, b in zip(stacks(again)[2:], stacks(model)[2:], strict=True)
    )


@pytest.mark.parametrize("is_gpt_oss", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_dense_experts_are_packed_while_loading_and_saved_so(tmp_path, format, is_gpt_oss):
    expected = eager(save_dense(tmp_path / "dense", is_gpt_oss))
    for weight in stacks(expected):
        stored = weight.data.mT if is_gpt_oss else weight.data
        stored.copy_(ty.quantize(stored, format).dequantize())
    model = ty.hf.load(tmp_path / "dense", quantize=format, dtype=F32)
    assert {w.format for w in stacks(model)} == {format}
    assert_close(forward(model), forward(expected), 1e-5)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(forward(ty.hf.load(tmp_path / "again", dtype=F32)), forward(model))
    grads = [
        torch.autograd.grad(forward(m).square().sum(), m.model.embed_tokens.weight)
        for m in (model, expected)
    ]
    assert_close(grads[0][0], grads[1][0], 1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_checkpoint_of_format_1_loads_and_means_the_same(format):
    folder = DATA / "packed_format_1"
    model = ty.hf.load(folder / format, dtype=F32)
    assert {w.format for w in stacks(model)} == {format}
    assert_close(forward(model), load_file(folder / "logits.safetensors")[format], 1e-5)


def test_a_pickled_weight_of_format_1_loads_and_means_the_same():
    for weight, values in torch.load(DATA / "packed_format_1" / "weights.pt"):
        assert_all_equal([weight.dequantize()], [values])


@pytest.mark.parametrize("width", [64, 40])
def test_transformers_fp8_experts_run_on_their_codes(tmp_path, width):
    from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear

    ty.hf.register()
    dense, model = (eager(save_dense(tmp_path, width=width)) for _ in range(2))
    quantization = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    skipped = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    replace_with_fp8_linear(model, skipped, quantization, pre_quantized=True)
    model.config._experts_implementation = "tokenyard"
    theirs, ours = (m.model.layers[0].mlp.experts for m in (dense, model))
    assert isinstance(ours, FP8Experts)
    for name, count in ("gate_up_proj", 2), ("down_proj", 1):
        halves = [
            ty.quantize(w, "fp8", block=(32, 32)) for w in getattr(theirs, name).chunk(count, 1)
        ]
        getattr(theirs, name).data = torch.cat([half.dequantize() for half in halves], 1)
        for suffix, part in ("", "codes"), ("_scale_inv", "scales"):
            joined = torch.cat([getattr(half, part) for half in halves], 1)
            setattr(ours, name + suffix, torch.nn.Parameter(joined, requires_grad=False))
    inputs = torch.randn(9, 64), torch.randint(3, (9, 2)), torch.rand(9, 2)
    assert_close(ours(*inputs), theirs(*inputs), 1e-5)


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        (dict(quant_method="gptq", bits=4), "'gptq'"),
        (dict(quant_method="awq", bits=4), "'awq'"),
        (dict(quant_method="modelopt", quant_algo="NVFP4"), "NVFP4"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16), "nvfp4"),
        (compressed("pack-quantized", **INT4 | dict(num_bits=8)), "int8"),
    ],
)
def test_other_methods_are_refused_by_name_before_a_weight_is_read(tmp_path, quantization, words):
    set_quantization(save_dense(tmp_path), quantization)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=words):
        ty.hf.load(tmp_path)


def test_misuse_is_named(tmp_path):
    publish(tmp_path, "fp8", is_packed=lambda key: ".experts.1." not in key)
    for words, options in {
        "GGUF": dict(gguf_file="model.gguf"),
        "format is 'int3'": dict(quantize="int3"),
        "is fp8 already": dict(quantize="int4"),
        "must be 'tokenyard'": dict(experts_implementation="eager"),
        r"experts\.1\..* is not packed, but other experts": {},
    }.items():
        with pytest.raises(ValueError, match=words):
            ty.hf.load(tmp_path / "packed", **options)
    values = load_file(tmp_path / "dense" / "model.safetensors")
    values["model.layers.1.mlp.experts.2.up_proj.weight"][0, 0] = torch.nan
    save_file(values, tmp_path / "dense" / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"layers\.1\..*expert 2 of weight holds NaN"):
        ty.hf.load(tmp_path / "dense", quantize="int4")
