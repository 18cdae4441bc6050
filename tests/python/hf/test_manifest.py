"""A damaged checkpoint is refused by the key at fault, before a weight is read."""

import re
import shutil

import pytest
import torch

from checkpoints import DIALECTS, load, publish, rewrite, saved
from helpers import assert_close
from tiny_models import forward
from tokenyard.hf._files import Files

EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.fixture
def no_weight_is_read(monkeypatch):
    read = Files.tensor

    def only_small(files, key):
        assert key.endswith(("_shape", "g_idx", "global_scale", "scale_2", ".bias")), key
        return read(files, key)

    return lambda: monkeypatch.setattr(Files, "tensor", only_small)


def damages(stored):
    """Gives changes of the tensors, in which None removes one, and what the error must name."""
    for module in EXPERT, "model.layers.1.self_attn.q_proj":
        own = {key: tensor for key, tensor in stored.items() if key.startswith(module)}
        name = module.removesuffix(".up_proj")
        for key, tensor in own.items():
            if not key.endswith(("_shape", "g_idx")):
                yield {key: None}, module
            yield {key: tensor.view(torch.uint8).short() if tensor.dim() else tensor.int()}, module
            if tensor.numel() > 2:
                yield {key: torch.cat([tensor, tensor])}, module
        yield dict.fromkeys(own), name
        yield {f"{module}.weight_offset": torch.zeros(3)}, f"{module}.weight_offset"
        yield {f"{module}.bias": torch.ones(64)}, f"{module}.bias"
    own = {key: tensor for key, tensor in stored.items() if key.startswith(EXPERT)}
    yield dict.fromkeys(own) | {k.replace(".3.", ".8."): t for k, t in own.items()}, "experts.8"
    yield {"model.norm.weight": None}, "model.norm.weight"
    yield {"lm_head.weight": torch.zeros(64, 3)}, "lm_head.weight"


@pytest.mark.parametrize("dialect", ["gptq", "awq", "modelopt", "int4", "fp8", "nvfp4"])
def test_each_damage_is_named(tmp_path, dialect, no_weight_is_read):
    publish(tmp_path, DIALECTS[dialect])
    stored = saved(tmp_path / "packed")
    no_weight_is_read()
    for changes, name in damages(stored):
        rewrite(tmp_path / "packed", {k: t for k, t in (stored | changes).items() if t is not None})
        with pytest.raises(ValueError, match=re.escape(name)):
            load(tmp_path / "packed")


def test_reordered_groups_and_codes_without_settings_are_refused(tmp_path, no_weight_is_read):
    publish(tmp_path, DIALECTS["gptq"])
    stored = saved(tmp_path / "packed")
    no_weight_is_read()
    rewrite(tmp_path / "packed", stored | {f"{EXPERT}.g_idx": stored[f"{EXPERT}.g_idx"].flip(0)})
    with pytest.raises(ValueError, match=f"desc_act.*{EXPERT}.g_idx"):
        load(tmp_path / "packed")
    rewrite(tmp_path / "packed", stored, quantization_config=None)
    for format in None, "int4":
        with pytest.raises(ValueError, match=r"qweight is packed, but .* no quantization_config"):
            load(tmp_path / "packed", quantize=format)


@pytest.mark.parametrize(
    ("dialect", "word", "reason"), [("gptq", -1, "0 to some"), ("gptq 8", 0, "symmetric")]
)
def test_zero_points_that_loaders_would_disagree_on_are_refused(tmp_path, dialect, word, reason):
    publish(tmp_path, DIALECTS[dialect])
    stored = saved(tmp_path / "packed")
    stored[f"{EXPERT}.qzeros"][0, 0] = word
    rewrite(tmp_path / "packed", stored)
    with pytest.raises(ValueError, match=f"{EXPERT}.qzeros .*{reason}"):
        load(tmp_path / "packed")


def test_differences_that_change_no_value_load(tmp_path):
    expected, stored = publish(tmp_path, DIALECTS["gptq"]), saved(tmp_path / "packed")
    stored[f"{EXPERT}.scales"] = stored[f"{EXPERT}.scales"].double()
    stored[f"{EXPERT}.bias"] = torch.zeros(64)
    config = DIALECTS["gptq"] | dict(quant_method="GPTQ", desc_act=True, damp_percent=0.1)
    rewrite(tmp_path / "packed", stored, quantization_config=config)
    assert_close(forward(load(tmp_path / "packed")), forward(expected), 1e-5)


def test_it_reads_the_files_that_transformers_would(tmp_path):
    """One file goes before an index of shards."""
    expected = publish(tmp_path, DIALECTS["int4"])
    load(tmp_path / "packed").save_pretrained(tmp_path / "again", variant="small")
    shutil.copy(
        tmp_path / "dense" / "model.safetensors.index.json",
        tmp_path / "again" / "model.safetensors.index.small.json",
    )
    assert_close(forward(load(tmp_path / "again", variant="small")), forward(expected), 1e-5)
