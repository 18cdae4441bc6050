"""A packed model is an ordinary one to PEFT and accelerate. A dense one is the reference."""

import copy

import accelerate
import peft
import pytest
import torch

from checkpoints import adapted, config_of, eager, int4_pair, load, lora_config, packed_in
from helpers import DEVICES, assert_close
from tiny_models import forward

each_layout = pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])


def assert_agree(ours, theirs):
    assert_close(forward(ours), forward(theirs), 2e-4)


@each_layout
def test_an_adapter_trained_on_packed_experts_loads_without_tokenyard(tmp_path, name):
    ours, stock = int4_pair(tmp_path, name)
    ours = adapted(ours, lora_config(target_modules=["q_proj"]))
    forward(ours).square().mean().backward()
    torch.optim.SGD(ours.parameters(), 0.1).step()
    ours.save_pretrained(tmp_path / "adapter")
    assert_agree(ours, peft.PeftModel.from_pretrained(stock, tmp_path / "adapter"))


@pytest.mark.parametrize("where", DEVICES)
@each_layout
def test_unmerging_brings_the_packed_weights_back(tmp_path, name, where):
    ours, stock = (adapted(model) for model in int4_pair(tmp_path, name))
    expected = forward(ours.to(where))
    ours.cpu().merge_adapter()
    assert not packed_in(ours)
    assert_agree(ours.to(where), stock.to(where))
    ours.unmerge_adapter()
    assert len(packed_in(ours)) == 4 and torch.equal(forward(ours), expected)


def test_a_merge_that_is_refused_leaves_the_weight_packed(tmp_path):
    ours = adapted(int4_pair(tmp_path)[0])
    for name, weight in ours.named_parameters():
        if "lora_B" in name:
            weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs"):
        ours.merge_adapter(safe_merge=True)
    assert len(packed_in(ours)) == 4


@each_layout
@pytest.mark.parametrize("how", ["merge", "dequantize"])
def test_an_unpacked_model_saves_as_a_plain_one_and_is_packed_again(tmp_path, name, how):
    ours, stock = int4_pair(tmp_path, name)
    if how == "merge":
        ours, stock = adapted(ours).merge_and_unload(), adapted(stock)
    else:
        ours = ours.dequantize()
    ours.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert_agree(eager(tmp_path / "out"), stock)
    assert len(packed_in(load(tmp_path / "out", quantize="nvfp4"))) == 4


@each_layout
def test_weights_that_no_adapter_was_merged_into_stay_packed(tmp_path, name):
    config = lora_config(target_parameters=["layers.1.mlp.experts.down_proj"])
    ours, stock = (adapted(model, copy.copy(config)) for model in int4_pair(tmp_path, name))
    ours.merge_and_unload().save_pretrained(tmp_path / "out")
    assert_agree(loaded := load(tmp_path / "out"), stock)
    assert len(packed_in(loaded)) == 3


@pytest.mark.parametrize("base, home", [("packed", "packed"), ("packed", "own"), ("dense", "own")])
def test_load_applies_an_adapter_once(tmp_path, base, home):
    stock = adapted(int4_pair(tmp_path)[1])
    adapted(load(tmp_path / base)).save_pretrained(tmp_path / home)
    assert_agree(loaded := load(tmp_path / home), stock)
    assert len(packed_in(loaded)) == 4 * (base == "packed")


def test_the_usual_helpers_know_that_it_is_packed(tmp_path):
    ours, stock = int4_pair(tmp_path)
    saving = sum(w.dequantize().nbytes - w.nbytes for w in packed_in(ours))
    assert saving > 0 and ours.get_memory_footprint() == stock.get_memory_footprint() - saving
    prepared = peft.prepare_model_for_kbit_training(ours.bfloat16())
    assert prepared.is_gradient_checkpointing and len(packed_in(prepared)) == 4
    forward(adapted(prepared).train()).sum().backward()


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerate_saves_and_restores_a_run(tmp_path, safe_serialization):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(adapted(int4_pair(tmp_path)[0]))
    expected = forward(model)
    accelerator.save_state(tmp_path / "state", safe_serialization)
    for weight in model.parameters():
        getattr(weight, "codes", weight.data).zero_()
    accelerator.load_state(tmp_path / "state")
    assert torch.equal(forward(model), expected)


@pytest.mark.parametrize("where", DEVICES)
@each_layout
def test_accelerate_offloads_it_to_the_cpu(tmp_path, name, where):
    ours, ids = adapted(int4_pair(tmp_path, name)[0]), torch.arange(9, device=where)[None]
    expected = ours.to(where)(input_ids=ids).logits
    accelerate.cpu_offload(ours, torch.device(where))
    assert all(weight.is_meta for weight in packed_in(ours))
    assert torch.equal(ours(input_ids=ids).logits, expected)


def test_other_modules_may_lie_on_disk(tmp_path):
    stock, disk = int4_pair(tmp_path)[1], dict(offload_folder=tmp_path / "disk")
    ours = load(tmp_path / "packed", device_map={"model": "cpu", "lm_head": "disk"}, **disk)
    assert_agree(ours, stock)
    ours.save_pretrained(tmp_path / "out")
    assert_agree(load(tmp_path / "out"), stock)
    with pytest.raises(ValueError, match="is packed, and so cannot be offloaded to disk"):
        load(tmp_path / "packed", device_map={"model": "disk", "lm_head": "cpu"}, **disk)


@pytest.mark.gpu
@each_layout
def test_data_parallel_copies_it(tmp_path, name):
    """Naming one GPU twice makes two replicas."""
    model = adapted(int4_pair(tmp_path, name)[0]).cuda()
    leaves, ids = [p for p in model.parameters() if p.requires_grad], torch.arange(18).view(2, 9)
    gradients = [
        torch.autograd.grad(one(input_ids=ids.cuda(), return_dict=False)[0].square().sum(), leaves)
        for one in (torch.nn.DataParallel(model, [0, 0]), model)
    ]
    for got, expected in zip(*gradients, strict=True):
        assert_close(got, expected, 2e-4)
