"""Packed experts on several ranks, against one process. Each `check_` runs on every rank."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.fsdp import fully_shard

import tokenyard as ty
from checkpoints import adapted, int4_pair, load, packed_in
from helpers import FORMATS, assert_all_equal, assert_close, parts
from test_mesh import assert_same_gradients, backward, batches, build, mesh_of, shard
from test_mesh import only_back_ends_of_fsdp as only_back_ends_of_fsdp
from tiny_models import forward


def packed_blocks(format, seed=0):
    model = build()
    for block in model:
        for name in "w_up", "w_down":
            weight = ty.quantize(getattr(block.moe, name).detach() * (1 + seed), format)
            setattr(block.moe, name, torch.nn.Parameter(weight, False))
    return model


def check_blocks(format, wrapper):
    plain = packed_blocks(format)
    if wrapper == "ddp":  # Every rank must end up with the first one's weights.
        ours = torch.nn.parallel.DistributedDataParallel(packed_blocks(format, dist.get_rank()))
    else:
        ours = shard(packed_blocks(format), wrapper)
    backward(ours, [batches()[dist.get_rank()]])
    backward(plain, batches())
    assert_same_gradients(ours, plain)


@pytest.mark.parametrize("wrapper", ["ddp", "dp ep", "ep"])
def test_blocks_with_packed_experts_train_as_in_one_process(run, wrapper):
    for format in FORMATS:
        run(check_blocks, format, wrapper)


def check_checkpoint(folder):
    dcp.save(shard(packed_blocks("int4")).state_dict(), checkpoint_id=folder)
    expected = packed_blocks("int4")
    for model in packed_blocks("int4", 1), shard(packed_blocks("int4", 1), "ep"):
        dcp.load(model.state_dict(), checkpoint_id=folder)
        weight = model[1].moe.w_down
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        assert_all_equal(parts(whole), parts(expected[1].moe.w_down))


def test_a_distributed_checkpoint_holds_packed_experts(run, tmp_path):
    run(check_checkpoint, tmp_path)


def check_qlora(folder, wrapper):
    device, size = torch.get_default_device(), dist.get_world_size()
    with torch.device("cpu"):
        ours, plain = (adapted(load(folder)).to(device) for _ in range(2))
    if wrapper == "ddp":
        ours = torch.nn.parallel.DistributedDataParallel(ours)
    else:
        for module in *ours.get_base_model().model.layers, ours:
            fully_shard(module, mesh=mesh_of("dp"))
        for name, weight in plain.named_parameters():
            if isinstance(weight, ty.QuantizedWeight):
                own = weight.chunk(size)[dist.get_rank()]
                assert_all_equal(parts(ours.get_parameter(name).to_local()), parts(own))
    ids = torch.arange(3, 3 + 9 * size).view(size, 9)
    for _ in range(2):
        for model, batch in (ours, ids[dist.get_rank()][None]), (plain, ids):
            model(input_ids=batch, labels=batch).loss.backward()
    assert_same_gradients(ours, plain, 1e-3)


@pytest.mark.parametrize(
    "name, experts, wrapper",
    [("qwen3_moe", 8, "ddp"), ("gpt_oss", 8, "fsdp"), ("qwen3_moe", 7, "fsdp")],
)
def test_qlora_trains_as_in_one_process(run, tmp_path, name, experts, wrapper):
    if experts % 2 and not hasattr(
        torch.distributed.fsdp._fully_shard._fsdp_param, "AllGatherInput"
    ):
        pytest.skip("this FSDP2 cannot gather uneven shards of a tensor subclass")
    int4_pair(tmp_path, name, num_local_experts=experts, num_experts=experts)
    run(check_qlora, tmp_path / "packed", wrapper, sizes=(1, 2))


def check_expert_parallel(folder, out, options):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    split = transformers.distributed.DistributedConfig(tp_size=2, enable_expert_parallel=True)
    ours, expected = load(folder, distributed_config=split, **options), load(folder, **options)
    for name, weight in expected.named_parameters():
        if isinstance(weight, ty.QuantizedWeight):
            own = weight.chunk(2)[dist.get_rank()]
            assert_all_equal(parts(ours.get_parameter(name).to_local()), parts(own))
    assert_close(forward(ours), forward(expected), 2e-4)
    ours.save_pretrained(out)
    dist.barrier()
    assert len(packed_in(loaded := load(out))) == 4
    assert torch.equal(forward(loaded), forward(expected))


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers wants a GPU for each rank")
@pytest.mark.parametrize("base, options", [("packed", {}), ("plain", dict(quantize="int4"))])
def test_transformers_splits_packed_experts_over_ranks(run, tmp_path, base, options):
    int4_pair(tmp_path)
    run(check_expert_parallel, tmp_path / base, tmp_path / "out", options, sizes=(2,))
