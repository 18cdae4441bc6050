import pytest
import torch

import tokenyard as ty
from helpers import assert_matches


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


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"demand has shape \[3\], but must be \[4\]"):
        ty.balance_loss(torch.ones(2, 4), torch.ones(3))
    with pytest.raises(ValueError, match=r"mask has shape \[2, 4\]"):
        ty.z_loss(torch.ones(2, 4), mask=torch.ones(2, 4))
