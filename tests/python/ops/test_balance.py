import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tokenyard as ty
from helpers import assert_close, assert_matches


def test_losses_ignore_masked_tokens_even_if_they_hold_nan(device):
    real, demand = torch.rand(4, 16) < 0.6, torch.arange(8, dtype=torch.int32)
    values = torch.rand(4, 16, 8).where(real[..., None], torch.nan)
    assert_matches(
        lambda s: ty.balance_loss(s, demand, mask=real),
        lambda s: 8 * (s[real].mean(0) * demand / 28).sum(),
        values,
    )
    assert_matches(
        lambda x: ty.z_loss(x, mask=real), lambda x: x[real].logsumexp(1).square().mean(), values
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_losses_are_zero_without_tokens_or_demand(device, tokens):
    x, nobody = torch.rand(tokens, 4, requires_grad=True), torch.zeros(tokens, dtype=torch.bool)
    loss = ty.z_loss(x, mask=nobody) + ty.balance_loss(x, torch.ones(4), mask=nobody)
    loss = loss + ty.balance_loss(x, torch.zeros(4, dtype=torch.int32))
    loss.backward()
    assert loss == 0 and not x.grad.any()


def test_the_bias_sees_small_differences_in_large_counts(device):
    bias = torch.nn.Parameter(torch.zeros(3))
    assert ty.update_bias_(bias, 2**30 + torch.arange(3).int(), 0.5).tolist() == [0.5, 0, -0.5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bias_that_would_lose_its_steps_is_refused(dtype):
    with pytest.raises(ValueError, match=r"update_bias_: bias has dtype .* float32"):
        ty.update_bias_(torch.ones(2, dtype=dtype), torch.tensor([0, 9]), 0.001)


LOSSES = {
    "balance": lambda logits: ty.balance_loss(logits.softmax(-1), torch.arange(4)),
    "z": ty.z_loss,
    "weighted": lambda logits: 0.1 * torch.stack([ty.z_loss(logits), ty.z_loss(-logits)]).sum(),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_reentrant_checkpointing_keeps_a_losss_gradient_or_raises(name, is_compiled):
    logits, kept = torch.randn(5, 4, requires_grad=True), []
    (expected,) = torch.autograd.grad(LOSSES[name](logits), logits)
    loss_of = torch.compile(LOSSES[name], backend="eager") if is_compiled else LOSSES[name]
    with torch.no_grad():
        assert not loss_of(logits).requires_grad
    checkpoint(loss_of, logits, use_reentrant=True).backward()
    assert_close(logits.grad, expected)

    def leak(logits):
        kept.append(loss_of(logits))
        return 2 * logits

    out = checkpoint(leak, logits, use_reentrant=True)
    assert_close(kept[0].detach(), LOSSES[name](logits))
    assert not kept[0].detach().requires_grad
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (out.sum() + kept[0]).backward()


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"demand has shape \[3\], but must be \[4\]"):
        ty.balance_loss(torch.ones(2, 4), torch.ones(3))
    with pytest.raises(ValueError, match=r"mask has shape \[2, 4\]"):
        ty.z_loss(torch.ones(2, 4), mask=torch.ones(2, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loss_compiles_to_one_graph_without_gradients(mode):
    logits = torch.randn(5, 4)
    with mode():
        assert_close(
            torch.compile(ty.z_loss, fullgraph=True, backend="eager")(logits), ty.z_loss(logits)
        )
