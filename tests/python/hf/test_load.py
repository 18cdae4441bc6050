"""hf.load on checkpoints that are written here as their publishers write them."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tokenyard as ty
from checkpoints import (
    DIALECTS,
    F32,
    FP8,
    INT4,
    compressed,
    config_of,
    dense_model,
    load,
    packed_in,
    packer,
    publish,
    rewrite,
    saved,
)
from helpers import DATA, DEVICES, FORMATS, assert_all_equal, assert_close
from tiny_models import experts_modules, forward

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


SCHEMES = {
    **{name: (config, None) for name, config in DIALECTS.items()},
    "blocks": (FP8, block_fp8),
    "e8m0": (FP8, lambda m: block_fp8(m, torch.float8_e8m0fnu)),
    "e8m0 as bytes": (FP8, lambda m: block_fp8(m, torch.uint8)),
    "by matrix": (FP8 | dict(weight_block_size=None), whole_fp8),
    "by channel": (compressed("float-quantized", type="float", strategy="channel"), channel_fp8),
    "fp4": (FP8 | dict(expert_dtype="fp4"), lambda m: fp4(m, torch.float8_e8m0fnu)),
    "fp4 with float scales": (FP8 | dict(expert_dtype="fp4"), lambda m: fp4(m, F32)),
}


def assert_round_trip(folder, expected, **options):
    """It gives the expected result, and its experts are saved as they came."""
    model = load(folder / "packed", **options)
    assert packed_in(model)
    assert_close(forward(model).cpu(), forward(expected), 1e-5)
    model.save_pretrained(folder / "again")
    assert torch.equal(forward(load(folder / "again", **options)), forward(model))
    before, after = (
        {key: t for key, t in saved(folder / name).items() if ".experts." in key}
        for name in ("packed", "again")
    )
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert after[key].dtype == tensor.dtype and torch.equal(
            after[key].double(), tensor.double()
        )
    return model


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("scheme", "width"), [*((name, 64) for name in SCHEMES), ("blocks", 40)])
def test_packed_layers_stay_packed_and_are_saved_again(tmp_path, scheme, width, where):
    expected = publish(tmp_path, *SCHEMES[scheme], dense_model(width=width))
    assert len(packed_in(assert_round_trip(tmp_path, expected, device_map=where))) == 2


def test_each_module_has_its_own_scheme(tmp_path):
    narrow = compressed("pack-quantized", **INT4 | dict(group_size=16, symmetric=False))
    configs = {"self_attn": DIALECTS["fp8"], "up_proj": narrow, "": DIALECTS["int4"]}
    groups = {
        name: own["config_groups"]["group_0"]
        | dict(format=own["format"])
        | ({"targets": [f"re:.*{name}"]} if name else {})
        for name, own in configs.items()
    }
    packers = []

    def is_packed(key):
        packers.append(packer(next(own for name, own in configs.items() if name in key)))
        return True

    config = narrow | dict(format="mixed-precision", config_groups=groups)
    expected = publish(tmp_path, config, lambda m: packers[-1](m), is_packed=is_packed)
    assert packed_in(assert_round_trip(tmp_path, expected))[0].block == (1, 16)


@pytest.mark.parametrize(("dialect", "file"), [("modelopt", "hf_quant"), ("gptq", "quantize")])
def test_the_settings_may_have_a_file_of_their_own(tmp_path, dialect, file):
    expected, settings = publish(tmp_path, DIALECTS[dialect]), dict(DIALECTS[dialect])
    del settings["quant_method"]
    rewrite(tmp_path / "packed", saved(tmp_path / "packed"), quantization_config=None)
    settings = {"quantization": settings} if dialect == "modelopt" else settings
    (tmp_path / "packed" / f"{file}_config.json").write_text(json.dumps(settings))
    assert_round_trip(tmp_path, expected)


def test_unused_scales_are_carried_and_layers_that_are_not_built_are_left_out(tmp_path):
    expected, stored = publish(tmp_path, FP8, block_fp8), saved(tmp_path / "packed")
    for key in [key for key in stored if key.endswith("_scale_inv")]:
        stored[key.replace("weight_scale_inv", "input_scale")] = torch.rand(())
    stored["model.layers.2.mlp.eh_proj.weight"] = stored["visual.weight"] = torch.rand(3, 3)
    rewrite(tmp_path / "packed", stored, model_type="kimi_k2")
    assert_round_trip(tmp_path, expected)
    dense = config_of(tmp_path / "again")["quantization_config"]["modules_to_not_convert"]
    assert {"model.layers.1.mlp.gate", "model.layers.1.self_attn.q_proj"} <= set(dense)


def llama4():
    sizes = dict(hidden_size=64, intermediate_size=32, intermediate_size_mlp=32, head_dim=16)
    counts = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    config = transformers.Llama4TextConfig(**sizes, **counts, vocab_size=64, pad_token_id=0)
    return transformers.Llama4ForCausalLM(config).eval()


def stacks_of(model):
    """Gives each as `[E, out, in]`, by its name."""
    return {
        name: weight.data.mT if getattr(owner, "is_transposed", True) else weight.data
        for name, weight in model.named_parameters()
        if (found := re.fullmatch(r"(.*\.experts)\.\w+_proj", name))
        and (owner := model.get_submodule(found[1]))
    }


@pytest.mark.parametrize("is_by_expert", [False, True])
@pytest.mark.parametrize("name", ["gemma4", "llama4"])
def test_fused_stacks_may_be_stored_transposed_or_expert_by_expert(tmp_path, name, is_by_expert):
    """gate_up_proj is square, so only down_proj shows which way round they lie."""
    model = llama4() if name == "llama4" else dense_model(name, 32)
    model.save_pretrained(tmp_path / "packed")
    stored = saved(tmp_path / "packed")
    for key, stack in stacks_of(model).items():
        weight = ty.quantize(stack, "fp8", block=(32, 32))
        stack.copy_(weight.dequantize())
        parts = ["down_proj"] if "down" in key else ["gate_proj", "up_proj"]
        del stored[key]
        for ending, tensor in ("", weight.codes), ("_scale_inv", weight.scales):
            if not is_by_expert:
                stored[key + ending] = tensor.mT
            for expert, matrix in enumerate(tensor if is_by_expert else ()):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    stored[f"{key.rpartition('.')[0]}.{expert}.{part}.weight{ending}"] = rows
    rewrite(tmp_path / "packed", stored, quantization_config=FP8)
    assert_round_trip(tmp_path, model)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "granitemoe", "llama4"])
@pytest.mark.parametrize("format", FORMATS)
def test_dense_experts_are_packed_while_loading_and_saved_so(tmp_path, format, name):
    expected = llama4() if name == "llama4" else dense_model(name)
    expected.save_pretrained(tmp_path / "dense")
    for stack in stacks_of(expected).values():
        stack.copy_(ty.quantize(stack, format).dequantize())
    model = load(tmp_path / "dense", quantize=format)
    assert {w.format for w in packed_in(model)} == {format}
    assert_close(forward(model), forward(expected), 1e-5)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(forward(load(tmp_path / "again")), forward(model))
    grads = [
        torch.autograd.grad(forward(m).square().sum(), m.model.embed_tokens.weight)
        for m in (model, expected)
    ]
    assert_close(grads[0][0], grads[1][0], 1e-4)


def test_a_packed_checkpoint_is_packed_again_in_another_format(tmp_path):
    publish(tmp_path, FP8, block_fp8)
    expected, model = (load(tmp_path / name, quantize="int4") for name in ("dense", "packed"))
    model.save_pretrained(tmp_path / "again")
    assert_all_equal([forward(model), forward(load(tmp_path / "again"))], [forward(expected)] * 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would fetch a kernel")
@pytest.mark.parametrize(
    ("name", "width"), [("qwen3_moe", 128), ("qwen3_moe", 96), ("gpt_oss", 128)]
)
@pytest.mark.parametrize("format", FORMATS)
def test_transformers_reads_what_we_save_rightly_or_raises(tmp_path, format, name, width):
    pytest.importorskip("compressed_tensors")
    dense_model(name, width, hidden_size=128).bfloat16().save_pretrained(tmp_path / "dense")
    (ours := ty.hf.load(tmp_path / "dense", quantize=format)).save_pretrained(tmp_path / "packed")
    is_read = format == "mxfp4" or ((name, width) == ("qwen3_moe", 128) and format[-1] == "8")
    if not is_read:
        with pytest.raises((RuntimeError, ValueError)):
            type(ours).from_pretrained(tmp_path / "packed")
        return
    stock = type(ours).from_pretrained(tmp_path / "packed")
    for theirs, own in zip(stacks_of(stock).values(), stacks_of(ours).values(), strict=True):
        assert_close(theirs, own.dequantize(F32))


@pytest.mark.parametrize(
    "folder", sorted(p.parent for p in DATA.glob("packed_format_*/*/config.json")), ids=str
)
def test_a_checkpoint_of_an_older_format_loads_and_means_the_same(tmp_path, folder):
    expected = load_file(folder.parent / "logits.safetensors")[folder.name]
    (model := load(folder)).save_pretrained(tmp_path)
    for own in model, load(tmp_path):
        assert packed_in(own)
        assert_close(forward(own), expected, 1e-5)


def test_a_pickled_weight_of_format_1_loads_and_means_the_same():
    for weight, values in torch.load(DATA / "packed_format_1" / "weights.pt"):
        assert_all_equal([weight.dequantize()], [values])


def test_a_model_that_release_0_2_pickled_can_still_be_saved(tmp_path):
    folder = DATA / "packed_format_1"
    model = ty.hf.load(folder / "mixtral_mxfp4")
    model.hf_quantizer = torch.load(folder / "quantizer.pt", weights_only=False)
    torch.save(model, tmp_path / "model.pt")
    torch.load(tmp_path / "model.pt", weights_only=False).save_pretrained(tmp_path)
    before, after = saved(folder / "mixtral_mxfp4"), saved(tmp_path)
    assert_all_equal([after[key] for key in before], list(before.values()))


@pytest.mark.parametrize("width", [64, 40])
def test_transformers_fp8_experts_run_on_their_codes(width):
    from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear

    ty.hf.register()
    dense, model = (dense_model(width=width) for _ in range(2))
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


def test_allow_fp8_reaches_every_block_until_it_is_changed(tmp_path, monkeypatch):
    publish(tmp_path, FP8, block_fp8)
    model, seen = load(tmp_path / "packed", allow_fp8=True), []
    monkeypatch.setattr(
        "tokenyard.hf._forward.run", lambda layer: seen.append(layer.allow_fp8) or layer.x
    )
    for value in None, False:
        ty.hf.patch(model, allow_fp8=value)
        forward(model)
    assert seen == [True, True, False, False] and len(experts_modules(model)) == 2


def test_misuse_is_named(tmp_path):
    publish(tmp_path, FP8, block_fp8, is_packed=lambda key: ".experts.1." not in key)
    for words, options in {
        "GGUF": dict(gguf_file="model.gguf"),
        "format is 'int3'": dict(quantize="int3"),
        "must be 'tokenyard'": dict(experts_implementation="eager"),
        r"experts\.1\..* is not packed, but other experts": {},
    }.items():
        with pytest.raises(ValueError, match=words):
            ty.hf.load(tmp_path / "packed", **options)
    values = saved(tmp_path / "dense")
    values["model.layers.1.mlp.experts.2.up_proj.weight"][0, 0] = torch.nan
    rewrite(tmp_path / "dense", values)
    with pytest.raises(ValueError, match=r"layers\.1\..*expert 2 of weight holds NaN"):
        ty.hf.load(tmp_path / "dense", quantize="int4")


def test_a_weight_that_no_longer_fits_its_scheme_is_not_saved(tmp_path):
    publish(tmp_path, FP8, block_fp8)
    experts = (model := load(tmp_path / "packed")).model.layers[1].mlp.experts
    finer = ty.quantize(experts.down_proj.dequantize(), "fp8", block=(1, 32))
    experts.down_proj = torch.nn.Parameter(finer, False)
    with pytest.raises(ValueError, match=r"down_proj is now .* does not fit the scheme"):
        model.save_pretrained(tmp_path / "again")
