"""Models on a device mesh against one process. Each `check_` function runs on every rank."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from helpers import DATA, assert_close
from tokenyard import distributed
from tokenyard.nn import MoE

H = 16


@pytest.fixture(autouse=True)
def only_back_ends_of_fsdp(request):
    if "gloo-cuda" in request.node.name:
        pytest.skip("FSDP2 runs on GPUs over NCCL")


class Block(torch.nn.Module):
    def __init__(self, experts=8, **options):
        super().__init__()
        self.mix = torch.nn.Linear(H, H)
        self.moe = MoE(H, 8, experts, 2, shared_width=8, balance_bias=True, **options)

    def forward(self, x):
        return x + self.moe(self.mix(x))[0]


def build(**options):
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(**options), Block(**options))


@cache
def mesh_of(names="dp ep"):
    """The last dimension has up to two ranks, and the first has the rest."""
    names, size = tuple(names.split()), dist.get_world_size()
    last = min(size, 2)
    shape = (size,) if len(names) == 1 else (size // last, *[1] * (len(names) - 2), last)
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)


def shard(model, names="dp ep", **options):
    for module in *model, model:
        assert distributed.fully_shard(module, mesh=mesh_of(names), **options) is module
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def batches():
    """One for each rank. Rank 1 has no tokens."""
    torch.manual_seed(1)
    return [torch.randn(0 if r == 1 else 5 + 3 * r, H) for r in range(dist.get_world_size())]


def backward(model, inputs):
    (sum(model(x).float().square().sum() for x in inputs) / len(inputs)).backward()


def assert_same_gradients(ours, plain, tolerance=1e-4):
    for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None)
        if b.grad is not None:
            assert_close(whole(a.grad), b.grad, tolerance)


def assert_same_state(ours, plain, tolerance=1e-4):
    got, expected = ours.state_dict(), plain.state_dict()
    assert list(got) == list(expected)
    for key in expected:
        assert_close(whole(got[key]), expected[key], tolerance)


def step(ours, plain, optimizers):
    backward(ours, [batches()[dist.get_rank()]])
    backward(plain, batches())
    norm = distributed.clip_grad_norm_(ours.parameters(), 0.5)
    assert norm > 0.5
    assert_close(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5), 1e-4)
    assert_same_gradients(ours, plain)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options)


def check_training(names, experts, options):
    ours, plain = shard(build(experts=experts), names), build(experts=experts)
    optimizers = adam(ours, **options), adam(plain)
    for _ in range(2):
        step(ours, plain, optimizers)
    assert_same_state(ours, plain)


@pytest.mark.parametrize(
    "names, experts, options",
    [
        ("dp ep", 8, {"fused": True}),
        ("dp ep", 6, {"foreach": True}),  # a rank's three experts do not divide by two
        ("ep", 8, {}),
        ("a b ep", 8, {}),
    ],
)
def test_a_mesh_trains_as_one_process_does(run, names, experts, options):
    run(check_training, names, experts, options)


def check_feature(feature):
    ours, plain, own = build(), build(), [batches()[dist.get_rank()]]
    for index, block in enumerate(ours):
        if feature == "checkpointing":
            ours[index] = checkpoint_wrapper(block)
        elif feature == "compile":
            block.compile(backend="aot_eager")
    for model in (ours, plain) if feature == "frozen" else ():
        for weight in model[0].moe.w_up, model[0].moe.w_down, model[1].moe.w_up:
            weight.requires_grad_(False)
        model[0].mix.requires_grad_(False)
    shard(ours, **{"reshard_after_forward": False} if feature == "kept" else {})
    if feature == "accumulation":
        ours.set_requires_gradient_sync(False)
        backward(ours, own)
        backward(plain, batches())
        ours.set_requires_gradient_sync(True)
    backward(ours, own)
    backward(plain, batches())
    assert_same_gradients(ours, plain)


@pytest.mark.parametrize("feature", ["checkpointing", "accumulation", "frozen", "kept", "compile"])
def test_gradients_are_right_with(run, feature):
    run(check_feature, feature)


def check_divide_factor(names, factor, sets_layers):
    ours, plain = shard(build(), names), build()
    for module in ours.modules() if sets_layers else ours:
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(True)  # which gloo needs
    backward(ours, [batches()[dist.get_rank()]])
    (sum(plain(x).square().sum() for x in batches()) / factor).backward()
    assert_same_gradients(ours, plain)


@pytest.mark.parametrize("names", ["dp ep", "ep"])
@pytest.mark.parametrize("factor, sets_layers", [(1.0, True), (3.0, True), (3.0, False)])
def test_the_experts_follow_fsdps_divide_factor(run, names, factor, sets_layers):
    run(check_divide_factor, names, factor, sets_layers, sizes=(2, 4))


def check_process_groups():
    for names in "ep", "a b ep":
        shard(build(), names)
        count = dist.get_pg_count()
        shard(build(), names)
        assert dist.get_pg_count() == count


def test_more_blocks_make_no_more_process_groups(run):
    run(check_process_groups)


def check_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"router_dtype": torch.float32}
    ours, plain = shard(build(**options), mp_policy=policy), build(**options).bfloat16()
    x = batches()[0]
    assert ours(x).dtype == torch.bfloat16
    backward(ours, [x])
    backward(plain, [x.bfloat16()])
    assert all(p.grad.dtype == torch.float32 for p in ours.parameters())
    assert_same_gradients(ours, plain, 0.05)


def test_a_mixed_precision_policy_reaches_the_experts(run):
    run(check_mixed_precision)


def check_meta_start(names, experts):
    with torch.device("meta"):
        ours = build(experts=experts)
    shard(ours, names).to_empty(device=torch.get_default_device())
    plain = build(experts=experts)
    for model in ours, plain:
        torch.manual_seed(2)
        for block in model:
            block.moe.reset_parameters()
    for a, b in zip(ours, plain, strict=True):
        for key, value in a.moe.state_dict().items():
            assert torch.equal(whole(value), b.moe.state_dict()[key])


@pytest.mark.parametrize("names, experts", [("dp ep", 8), ("dp ep", 6), ("ep", 8)])
def test_a_start_from_meta_gives_the_same_weights_on_any_mesh(run, names, experts):
    run(check_meta_start, names, experts)


def check_checkpoints(folder):
    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def loaded(model):
        optimizer = adam(model)
        dcp.load(found := state(model, optimizer), checkpoint_id=folder / "mesh")
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
        return model, optimizer

    first, plain = shard(build()), build()
    optimizers = adam(first), adam(plain)
    step(first, plain, optimizers)
    dcp.save(state(first, optimizers[0]), checkpoint_id=folder / "mesh")
    assert_same_state(loaded(build())[0], plain)
    second, optimizer = loaded(shard(build(), "ep"))
    step(second, plain, (optimizer, optimizers[1]))
    assert_same_state(second, plain)

    grouped, third = build(group=mesh_of("ep")), shard(build())
    grouped.load_state_dict(plain.state_dict())
    dcp.save({"model": grouped}, checkpoint_id=folder / "group")
    dcp.load({"model": third}, checkpoint_id=folder / "group")
    assert_same_state(third, plain)


def test_checkpoints_move_between_meshes_groups_and_one_process(run, tmp_path):
    run(check_checkpoints, tmp_path)


def check_released_checkpoint():
    stored = torch.load(DATA / "moe_format_1.pt", map_location=torch.get_default_device())
    model = torch.nn.Sequential(MoE(8, 4, 4, 2, shared_width=4, balance_bias=True))
    distributed.fully_shard(model, mesh=mesh_of())
    dcp.load({"model": model}, checkpoint_id=DATA / "moe_group_0.1.0")
    assert_close(model(stored["x"])[0], stored["y"], 1e-5)


def test_a_checkpoint_that_the_first_release_wrote_with_a_group_loads(run):
    run(check_released_checkpoint)


def check_misuse():
    tied = build()
    tied[1].moe.w_up = tied[0].moe.w_up
    for model, options, error, text in [
        (build(), {"mesh": dist.group.WORLD}, TypeError, "mesh .* a DeviceMesh"),
        (build(), {"expert_dim": "experts"}, ValueError, "expert_dim is 'experts'"),
        (build(), {"expert_dim": "dp"}, ValueError, "must be the last"),
        (build(), {"colour": 1}, TypeError, "colour"),
        (build(experts=7), {}, ValueError, "0.moe has 7 experts"),
        (build(group=dist.group.WORLD), {}, ValueError, "0.moe already has a group"),
        (build()[0].moe, {}, ValueError, "Pass the block"),
        (tied, {}, ValueError, "1.moe.w_up is already sharded, tied"),
    ]:
        with pytest.raises(error, match=text):
            distributed.fully_shard(model, **{"mesh": mesh_of(), **options})
        assert all(type(p) is torch.nn.Parameter for p in model.parameters())
    with pytest.raises(ValueError, match="a mesh of 2 dimensions"):
        build(group=mesh_of())


def test_misuse_is_refused_before_anything_changes(run):
    run(check_misuse, sizes=(2, 4))


def check_whole_matrices():
    ours = shard(build())
    backward(ours, [batches()[dist.get_rank()]])
    for weight in ours[0].moe.w_up, ours[0].moe.w_down:
        assert weight.grad.to_local().shape == (8 // dist.get_world_size(), *weight.shape[1:])


def test_each_rank_holds_whole_matrices_for_muon_if_the_experts_divide_by_the_mesh(run):
    run(check_whole_matrices)
