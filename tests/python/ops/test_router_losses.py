import pytest
import torch
from torch.nn import functional

import tokenyard as ty
from helpers import FLOATS, TOLERANCE, assert_close, layouts
from tokenyard._ops.router_losses import router_losses

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits, threshold=700).sqrt(),
}


def both_passes(losses, logits):
    logits = logits.detach().requires_grad_()
    balance, z = losses(logits)
    scaled = 256 * balance, 256 * z  # Otherwise, gradients in float16 would be subnormal.
    return balance, z, *(torch.autograd.grad(t, logits, retain_graph=True)[0] for t in scaled)


def plain_losses(logits, demand, is_real, score):
    mask = None if is_real is None else is_real[..., 0]
    shares = functional.normalize(SCORES[score](logits), 1, -1, 0)
    return ty.balance_loss(shares, demand, mask=mask), ty.z_loss(logits, mask=mask)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("shape", [(5,), (3, 7, 33), (1500, 8), (2, 4096)])
def test_match_the_public_losses_in_float64(device, dtype, score, shape):
    logits, demand = (4 * torch.randn(shape)).to(dtype), torch.randint(99, shape[-1:]).int()
    for is_real in None, torch.rand(*shape[:-1], 1) < 0.7:
        rest = demand, is_real, score
        got = both_passes(lambda x, rest=rest: router_losses(x, *rest), logits)
        expected = both_passes(lambda x, rest=rest: plain_losses(x, *rest), logits.double())
        assert got[0].dtype == got[1].dtype == torch.promote_types(dtype, torch.float32)
        for a, b in zip(got, expected, strict=True):
            assert_close(a, b, 4 * TOLERANCE[a.dtype] if a.dtype == torch.float32 else None)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("middle", [-300, -37, 0, 90])
def test_stay_exact_where_float32_scores_would_underflow_or_overflow(device, score, middle):
    logits, demand = middle + torch.randn(9, 6), torch.arange(6).int()
    logits[:, 0] = -middle / 10
    logits[0] = middle + torch.arange(6)
    got = both_passes(lambda x: router_losses(x, demand, None, score), logits)
    expected = both_passes(lambda x: plain_losses(x, demand, None, score), logits.double())
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.parametrize("score", SCORES)
def test_an_expert_that_is_ruled_out_counts_for_nothing(device, score):
    logits, demand = torch.randn(4, 3), torch.tensor([0, 1, 3]).int()
    logits[:, 0] = -torch.inf
    got = both_passes(lambda x: router_losses(x, demand, None, score), logits)
    rest = both_passes(lambda x: router_losses(x, demand[1:], None, score), logits[:, 1:])
    assert_close(got[0], 1.5 * rest[0])
    assert_close(got[3], functional.pad(rest[3], (1, 0)))
    assert not got[2][:, 0].any()


def test_an_infinite_z_loss_that_is_not_used_leaves_the_gradient_finite(device):
    logits = torch.tensor([[torch.inf, 0.0]], requires_grad=True)
    balance, z = router_losses(logits, torch.tensor([3, 1]).int(), None, "sigmoid")
    balance.backward()
    assert z == torch.inf and logits.grad.isfinite().all() and logits.grad[0, 1] < 0


def test_the_layout_of_the_logits_changes_no_bit(device):
    logits, demand = torch.randn(40, 12), torch.arange(12).int()
    expected = both_passes(lambda x: router_losses(x, demand, None, "softmax"), logits)
    for other in layouts(logits):
        got = both_passes(lambda x: router_losses(x, demand, None, "softmax"), other)
        assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_statistics_may_change_in_place_before_the_backward_pass(device, is_compiled):
    layer, x = ty.nn.MoE(16, 8, 4, 2), torch.randn(9, 16)
    (expected,) = torch.autograd.grad(layer(x)[1].balance_loss, layer.router.weight)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    loss, _, demand = run(x)[1]
    demand += 5
    loss *= 2
    assert_close(torch.autograd.grad(loss, layer.router.weight)[0], 2 * expected)
