import sys

import pytest
import torch

import tokenyard as ty
from benchmarks.peers.loading import load
from helpers import FLOATS, assert_all_equal, assert_close, assert_matches
from tokenyard import reference
from tokenyard.compat import colossalai

S, E, C = 50, 4, 11


def routing(k):
    """Tokens may choose an expert twice. Dropped routes point at live rows, or anywhere."""
    ids = torch.randint(E, (S, k))
    plan = ty.plan(ids, E, capacity=C, priority="choice")
    dest_idx = torch.where(plan.rows >= 0, plan.rows, torch.randint(-99, 99, (S, k)))
    return ids, plan, (plan.rows >= 0).T.int(), dest_idx.T.int()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("k", "h"), [(1, 16), (2, 272), (5, 9)])
def test_kernels_and_wrappers(device, dtype, k, h):
    ids, plan, *route = routing(k)
    x, rows, logits = (torch.randn(s).to(dtype) for s in [(S, h), (E * C, h), (S, E)])
    assert_matches(
        lambda x: colossalai.MoeDispatch.apply(x, *route, E * C),
        lambda x: reference.dispatch(x, plan),
        x,
    )
    assert_matches(
        lambda rows, logits: colossalai.MoeCombine.apply(rows, logits, *route, E * C),
        lambda rows, logits: reference.combine(rows.view(-1, h), plan, logits.gather(1, ids)),
        rows.view(E, C, h),
        logits,
    )
    summed = colossalai.dispatch_backward(S, E * C, h, rows, route[0].bool(), route[1].long())
    assert_close(summed, reference.combine(rows.double(), plan))
    grads = colossalai.combine_backward(S, E, C, h, x, rows, logits, *route)
    inputs = rows.requires_grad_(), logits.requires_grad_()
    out = colossalai.combine_forward(S, E, C, h, *inputs, *route)
    assert_all_equal(grads, torch.autograd.grad(out, inputs, x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (2050, 3), (70000, 5), (3, 70000)])
def test_cumsum(device, dtype, shape):
    mask = torch.randint(2, shape).to(dtype)
    expected = mask.cumsum(0) - 1
    got = colossalai.moe_cumsum(mask, use_kernel=True), colossalai.moe_cumsum(mask)
    assert_all_equal(got, [expected.int(), expected])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_install_serves_the_real_packages_own_wrappers(device, monkeypatch):
    real = load(
        "colossalai.moe._operation",
        {"colossalai.quantization.fp8": {"all_to_all_single_fp8": None}},
    )
    monkeypatch.setitem(sys.modules, real.__name__, real)
    their_dispatch, their_combine, their_cumsum = real.MoeDispatch, real.MoeCombine, real.moe_cumsum
    colossalai.install()
    for name in "MoeDispatch", "MoeCombine", "moe_cumsum":
        assert getattr(real, name) is getattr(colossalai, name)

    ids, plan, *route = routing(2)
    assert_matches(
        lambda x: their_dispatch.apply(x, *route, E * C),
        lambda x: reference.dispatch(x, plan),
        torch.randn(S, 16).half(),
    )
    assert_matches(
        lambda rows, logits: their_combine.apply(rows, logits, *route, E * C),
        lambda rows, logits: reference.combine(rows, plan, logits.gather(1, ids)),
        torch.randn(E * C, 16).half(),
        torch.rand(S, E),
    )
    assert_all_equal([their_cumsum(ids, use_kernel=True)], [(ids.cumsum(0) - 1).int()])


def test_compiles():
    _, _, *route = routing(2)

    def step(x, logits):
        rows = colossalai.MoeDispatch.apply(x, *route, E * C)
        return colossalai.MoeCombine.apply(rows, logits, *route, E * C)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, step, torch.randn(S, 8), torch.rand(S, E))


def test_sizes_that_disagree_are_named(device):
    _, _, mask, dest_idx = routing(2)
    x = torch.zeros(S, 8)
    with pytest.raises(ValueError, match=r"tokens has shape \[50, 8\], but \[s, h\] is \[50, 16\]"):
        colossalai.dispatch_forward(S, E * C, 16, x, mask, dest_idx)
    with pytest.raises(ValueError, match=r"dest_idx has shape \[1, 50\]"):
        colossalai.dispatch_forward(S, E * C, 8, x, mask, dest_idx[:1])
    with pytest.raises(ValueError, match="multiple of the 4 experts"):
        colossalai.MoeCombine.apply(x, torch.zeros(S, E), mask, dest_idx, S)
    with pytest.raises(TypeError, match=r"mask has dtype torch\.float32"):
        colossalai.cumsum_sub_one(x)
