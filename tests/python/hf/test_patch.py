"""hf.patch, with PEFT's own code as the reference."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from peft.tuners.lora.layer import ParamWrapper

import tiny_models
import tokenyard as ty
from checkpoints import adapted, dense_model, load, lora_config
from helpers import DEVICES, assert_close
from tiny_models import forward
from tokenyard.hf import _forward


def results(model):
    out = forward(model)
    leaves = [p for p in model.parameters() if p.requires_grad]
    return out, *torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)


def assert_agree(ours, theirs):
    """Ours may form no adapted weight."""
    with mock.patch.object(ParamWrapper, "_activate_lora", side_effect=AssertionError):
        got = results(ours)
    for a, b in zip(got, results(theirs), strict=True):
        assert_close(a, b, 2e-4)


def pair(name, *configs, **sizes):
    ours, theirs = (
        adapted(tiny_models.build(name, **sizes), *copy.deepcopy(configs)) for _ in range(2)
    )
    keys = list(ours.state_dict())
    for _ in range(2):
        assert set(ty.hf.patch(ours).values()) == {"fused"}
    assert list(ours.state_dict()) == keys
    return ours, theirs


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("width", [16, 24, 32], ids=["square up", "oblong", "square down"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_adapters_run_in_factors(name, width, where):
    ours, theirs = pair(name, lora_config(), moe_intermediate_size=width, intermediate_size=width)
    assert_agree(ours.to(where), theirs.to(where))


def test_one_target_beside_ordinary_adapters_and_checkpointing():
    ours, theirs = pair(
        "mixtral",
        lora_config(
            target_parameters=["experts.down_proj"], target_modules=["q_proj"], use_rslora=True
        ),
    )
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_agree(ours.train(), theirs)


def test_switching_disabling_and_merging_behave_as_in_peft():
    try:
        models = pair("qwen3_moe", lora_config(), lora_config(r=3))
    except ValueError as error:
        pytest.skip(f"this PEFT takes one such adapter: {error}")
    for active in "other0", ["default", "other0"], "default":
        for model in models:
            model.base_model.set_adapter(active)
        assert_agree(*models)
    ours, expected = models[0], forward(models[1])
    with ours.disable_adapter():
        assert_close(forward(ours), forward(tiny_models.build("qwen3_moe")), 1e-4)
    for step in ours.merge_adapter, ours.unmerge_adapter:
        step()
        assert_close(forward(ours), expected, 1e-4)
    assert_close(forward(ours.merge_and_unload()), expected, 1e-4)


def test_adapters_are_added_and_loaded_after_patch(tmp_path):
    models = pair("qwen3_moe", lora_config())
    models[1].save_pretrained(tmp_path)
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("added", lora_config(r=3))
        model.load_adapter(tmp_path, "loaded")
    for active in "added", "loaded":
        for model in models:
            model.set_adapter(active)
        assert_agree(*models)


def test_experts_in_modules_to_save_train_in_full_unless_they_are_packed(tmp_path):
    saving = lora_config(
        target_parameters=None, target_modules=["q_proj"], modules_to_save=["experts"]
    )
    ours, theirs = pair("qwen3_moe", saving)
    with mock.patch.object(_forward, "run", wraps=_forward.run) as fused:
        assert_agree(ours, theirs)
    assert fused.called
    dense_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="modules_to_save cannot train packed experts"):
        adapted(load(tmp_path, quantize="int4"), saving)


def test_a_thread_may_call_the_model_while_another_is_inside_its_experts():
    ours, others = pair("qwen3_moe", lora_config())[0].eval(), []
    expected = forward(ours)

    def call_meanwhile(*arguments):
        hook.remove()
        others.append(pool.submit(forward, ours).result())

    with ThreadPoolExecutor(1) as pool:
        experts = next(m for m in ours.modules() if type(m).__name__ == "Qwen3MoeExperts")
        hook = experts.register_forward_pre_hook(call_meanwhile)
        assert torch.equal(forward(ours), expected) and torch.equal(others[0], expected)


def test_what_cannot_be_taken_in_factors_runs_pefts_code_and_is_reported():
    sizes = dict(num_experts=1, num_experts_per_tok=1)
    ours, theirs = (
        adapted(tiny_models.build("qwen3_moe", **sizes), lora_config()) for _ in range(2)
    )
    assert set(ty.hf.patch(ours).values()) == {"unfused: PEFT adapts a single expert as a matrix"}
    assert_close(forward(ours), forward(theirs), 1e-4)


SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=24, num_hidden_layers=2)


@pytest.mark.parametrize("k", [1, 2])
def test_llama_4_is_taken_over(k):
    heads = dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16)
    experts = dict(num_local_experts=4, num_experts_per_tok=k, intermediate_size_mlp=24)
    model = transformers.Llama4ForCausalLM(
        transformers.Llama4TextConfig(**SIZES, **heads, **experts, initializer_range=0.3)
    )
    for theirs in copy.deepcopy(model), adapted(model, lora_config()):
        ours = copy.deepcopy(theirs)
        assert list(ty.hf.patch(ours).values()) == ["fused"] * 2
        assert_agree(ours, theirs)


def test_blocks_that_are_left_alone_are_reported():
    heads = dict(num_key_value_heads=2, kv_channels=8, num_local_experts=4)
    model = transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**SIZES, **heads))
    expected, report = forward(model), ty.hf.patch(model)
    assert report and all(state.startswith("untouched: ") for state in report.values())
    assert torch.equal(forward(model), expected)
    with pytest.raises(TypeError, match="model is of type str"):
        ty.hf.patch("a name")
