"""A model with `expert_memory` is the same model as one without."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import tokenyard as ty
from checkpoints import adapted, dense_model, load, lora_config, saved
from helpers import DEVICES, assert_all_equal, assert_close
from tiny_models import forward

each_device = pytest.mark.parametrize("where", DEVICES)
each_packing = pytest.mark.parametrize("quantize", [None, "int4"])


def pair(folder, name="qwen3_moe", quantize="int4", where="cpu"):
    """The cache holds two and a half of the first model's four layers."""
    if name == "llama4":
        sizes = dict(hidden_size=64, intermediate_size=64, intermediate_size_mlp=64, head_dim=16)
        sizes |= dict(num_attention_heads=2, num_key_value_heads=2, num_local_experts=8)
        config = transformers.Llama4TextConfig(**sizes, num_hidden_layers=4, vocab_size=64)
        transformers.Llama4ForCausalLM(config).save_pretrained(folder / "plain")
    else:
        dense_model(name, num_hidden_layers=4).save_pretrained(folder / "plain")
    options = dict(quantize=quantize, device_map=where)
    size = "170KB" if quantize else 10**6
    return load(folder / "plain", expert_memory=size, **options), load(folder / "plain", **options)


def offloaded_in(model):
    return [weight for weight in model.parameters() if type(weight).__name__ == "OffloadedWeight"]


@each_device
@each_packing
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4"])
def test_it_generates_and_saves_the_same(tmp_path, name, quantize, where):
    models, prompt = pair(tmp_path, name, quantize, where), torch.arange(3, 60, device=where)[None]
    assert len(offloaded_in(models[0])) == 8 and models[0].device == models[1].device
    assert torch.equal(*(forward(model) for model in models))
    assert torch.equal(
        *(model.generate(prompt, max_new_tokens=5, do_sample=False) for model in models)
    )
    for index, model in enumerate(models):
        model.save_pretrained(tmp_path / str(index))
    torch.testing.assert_close(saved(tmp_path / "0"), saved(tmp_path / "1"), rtol=0, atol=0)


@each_device
@each_packing
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_trainer_trains_resumes_and_merges_it(tmp_path, name, quantize, where):
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(64, (16, 40)).tolist()]
    settings = dict(max_steps=4, save_steps=2, learning_rate=0.01, per_device_train_batch_size=2)
    settings |= dict(gradient_checkpointing=True, report_to="none", use_cpu=where == "cpu")
    results = []
    for model, checkpoint in zip(
        pair(tmp_path, name, quantize, where)[::-1], (None, "checkpoint-2"), strict=True
    ):
        model, arguments = adapted(model), transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        logits = forward(model.eval())
        model.merge_adapter(), model.unmerge_adapter()
        results.append([logits, forward(model.merge_and_unload())])
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected, 1e-4)


@each_device
@each_packing
def test_it_is_copied_pickled_and_reloaded(tmp_path, quantize, where):
    model, resident = pair(tmp_path, "gpt_oss", quantize, where)
    model.load_state_dict(resident.state_dict())
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)).to(where), model.to(where)
    assert [len(offloaded_in(other)) for other in others] == [8, 0, 8]
    assert_all_equal(map(forward, others), [forward(resident)] * 3)


def test_it_takes_a_packed_checkpoint_and_its_adapter(tmp_path):
    resident = pair(tmp_path)[1]
    resident.save_pretrained(tmp_path / "packed")
    adapted(resident, lora_config()).save_pretrained(tmp_path / "packed")
    resident = load(tmp_path / "packed")
    model = load(tmp_path / "packed", expert_memory="1MiB", device_map="cpu")
    assert len(offloaded_in(model)) == 8 and torch.equal(forward(model), forward(resident))


def test_dropping_the_model_frees_the_cache(tmp_path):
    model = adapted(pair(tmp_path)[0])
    forward(model).sum().backward()
    cache = weakref.ref(offloaded_in(model)[0]._home().cache)
    del model
    gc.collect()
    assert cache() is None


@each_packing
def test_what_cannot_work_is_refused(tmp_path, monkeypatch, quantize):
    dense_model().save_pretrained(tmp_path)
    options = dict(quantize=quantize, expert_memory="1MiB", device_map="cpu")
    with pytest.raises(ValueError, match="a layer needs"):
        ty.hf.load(tmp_path, **options | dict(expert_memory="9KB"))
    with pytest.raises(ValueError, match="one device for each process"):
        ty.hf.load(tmp_path, **options | dict(device_map={"model": "cpu", "lm_head": "disk"}))
    monkeypatch.setattr("tokenyard._cache.host._available_bytes", lambda: 4096)
    with pytest.raises(MemoryError, match=r"hf.load: the weights need \d+ bytes of host memory"):
        ty.hf.load(tmp_path, **options)
