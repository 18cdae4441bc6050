"""The operators under PyTorch's transforms."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tokenyard as ty
from helpers import assert_all_equal, assert_close, random_ids
from tokenyard._experts.activation import codes
from tokenyard._experts.arguments import Layer, Linear, flat_plan


def detached(arguments):
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]


def samples():
    """Arguments for each operator."""

    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    ids = random_ids(5, 4, 2)
    plan = ty.plan(ids, 4, capacity=3)[:2]
    idx = torch.randint(5, (12,))
    whole = ty.plan(ids, 4, capacity=3)
    up = Linear(leaf(4, 12, 8), leaf(4, 12), ty.LoRA(leaf(4, 2, 8), leaf(4, 12, 2)))
    w_down = leaf(4, 6, 8).mT.detach().requires_grad_()
    down = Linear(w_down, leaf(4, 8), ty.LoRA(leaf(4, 3, 6), leaf(4, 8, 3), 0.5))
    activation = ty.Activation(limit=7.0)
    layer = Layer(leaf(5, 8), leaf(5, 2), up, down, activation, leaf(5, 8), ids)
    planned = layer._replace(add=None, ids=None, plan=whole).flat()
    wanted = [place for place, t in enumerate(planned) if getattr(t, "requires_grad", False)]
    saved = torch.ops.tokenyard.expert_mlp(*detached(planned))[1]
    activate = leaf(12, 6), leaf(5, 2), *plan, *codes(activation)
    linear = leaf(12, 8), *flat_plan(whole), *up._replace(lora=None).flat("weight"), False
    return {
        "activate": activate,
        "activate_backward": (*detached(activate), torch.rand(12, 3)),
        "grouped_linear": linear,
        "expert_mlp": layer.flat(),
        "expert_mlp_inference": (*detached(layer.flat()), torch.bfloat16),
        "expert_mlp_backward": (*detached(planned), torch.rand(5, 8), saved, wanted),
        "plan": (ids, 4, -1, False, None, 3, False),
        "plan_from_mask": (ids > 1, -1, 2, torch.rand(5, 2), 3),
        "route": (
            leaf(5, 8),
            2,
            1,
            True,
            2.5,
            torch.rand(8),
            2,
            1,
            2,
            None,
            torch.float32,
            torch.int64,
        ),
        "route_backward": (torch.rand(5, 2), torch.rand(5, 8), ids, 0, False, 1.0),
        "router_losses": (leaf(5, 4), ids[:, :1] > 0, 1, whole.demand),
        "router_losses_backward": (
            torch.rand(5, 4),
            None,
            2,
            torch.rand(5),
            torch.rand(()),
            torch.rand(()),
        ),
        "dispatch": (leaf(5, 8), *plan, leaf(5, 2)),
        "dispatch_fp8": (torch.rand(5, 40), *plan, 32, True),
        "combine": (leaf(12, 8), *plan, leaf(5, 2), leaf(5, 8)),
        "combine_backward": (leaf(5, 8), leaf(12, 8), *plan, leaf(5, 2), True),
        "scatter_combine": (leaf(12, 8), idx, leaf(12), 5, False),
        "scatter_combine_backward": (leaf(5, 8), idx, leaf(12), leaf(12, 8)),
        "plan_from_destinations": (plan[0].T + 1, plan[0].T, 12),
        "plan_from_chunks": (torch.tensor([2, 0, 3]), torch.tensor([2, 0, 1]), 5),
        "pick_scores": (leaf(5, 4), *plan, 3),
        "place_scores": (leaf(5, 2), *plan, 3, 4, torch.float16),
        "cumsum_sub_one": (ids.int(),),
    }


@pytest.mark.parametrize("name", samples())
def test_opcheck(device, name):
    results = torch.library.opcheck(getattr(torch.ops.tokenyard, name).default, samples()[name])
    assert set(results.values()) == {"SUCCESS"}


class Step(torch.nn.Module):
    def forward(self, x, ids, w):
        p = ty.plan(ids, 8, capacity=x.shape[0] // 2 + 1, align=2)
        rows = ty.dispatch(x, p).sin()
        return ty.combine(rows, p, w) + ty.scatter_combine(rows, p.sources // 2, None, x.shape[0])


def problem(tokens):
    x, w = torch.randn(tokens, 16, requires_grad=True), torch.rand(tokens, 2, requires_grad=True)
    return x, random_ids(tokens, 8, 2), w


def both_passes(step, x, ids, w):
    out = step(x, ids, w)
    return out, *torch.autograd.grad(out.square().sum(), (x, w))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_once_for_all_batch_sizes(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(Step(), fullgraph=True, dynamic=True, backend=backend)
    for tokens in 7, 33, 100:
        inputs = problem(tokens)
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            got = both_passes(compiled, *inputs)
        for a, b in zip(got, both_passes(Step(), *inputs), strict=True):
            assert_close(a, b)


def test_an_exported_program_keeps_its_gradients():
    inputs = problem(9)
    exported = torch.export.export(Step(), tuple(t.detach() for t in inputs)).module()
    assert_all_equal(both_passes(exported, *inputs), both_passes(Step(), *inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x, ids, w = problem(9)
    checkpoint(Step(), x, ids, w, use_reentrant=reentrant).square().sum().backward()
    assert_all_equal([x.grad, w.grad], both_passes(Step(), x, ids, w)[1:])


def test_torch_func_grad():
    x, ids, w = problem(9)
    grads = torch.func.grad(lambda x, w: Step()(x, ids, w).square().sum(), (0, 1))(x, w)
    assert_all_equal(grads, both_passes(Step(), x, ids, w)[1:])


def test_forward_mode_raises_rather_than_give_zeros():
    p, x = ty.plan(random_ids(4, 4, 2), 4), torch.randn(4, 3)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: ty.dispatch(x, p), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ty.dispatch(forward_ad.make_dual(x, x), p)


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        p = ty.plan(torch.empty(3, 5, 2, dtype=torch.int64), 4, align=8)
        assert ty.dispatch(torch.empty(3, 5, 7), p).shape == (64, 7)


def test_running_out_of_memory_is_torchs_error_and_prints_nothing(device, capfd):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        ty.scatter_combine(torch.empty(0, 2**24), torch.empty(0).int(), None, 2**24)
    assert capfd.readouterr().err == ""


def tensor_places(arguments):
    return [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", [n for n, a in samples().items() if len(tensor_places(a)) > 1])
def test_a_meta_tensor_beside_real_ones_is_refused(name):
    arguments = samples()[name]
    for place in tensor_places(arguments):
        mixed = [value.to("meta") if i == place else value for i, value in enumerate(arguments)]
        with pytest.raises(ValueError, match="is on meta"):
            getattr(torch.ops.tokenyard, name).default(*mixed)


def test_vmap_raises():
    p = ty.plan(random_ids(4, 4, 2), 4)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda x: ty.dispatch(x, p))(torch.randn(2, 4, 3))


@pytest.mark.gpu
def test_an_earlier_cuda_error_is_not_taken_for_a_lack_of_memory():
    program = """
import contextlib, torch, tokenyard
rows, idx = torch.ones(1, 4096).cuda(), torch.tensor([9]).cuda()
with contextlib.suppress(RuntimeError):
    rows[idx].cpu()
tokenyard.scatter_combine(rows, idx, None, 4096)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tokenyard: CUDA error: device-side assert" in done.stderr
