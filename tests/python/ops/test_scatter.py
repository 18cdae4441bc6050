import pytest
import torch

import tokenyard as ty
from helpers import FLOATS, assert_matches


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "num_rows", "hidden"),
    [(5, 0, 8), (0, 3, 8), (96, 192, 128), (1, 500, 33), (3000, 9001, 8)],
)
def test_values_and_gradients(device, dtype, tokens, num_rows, hidden):
    idx = torch.randint(-1, tokens + 1, (num_rows,))
    rows, gates = torch.randn(num_rows, hidden).to(dtype), torch.rand(num_rows).to(dtype)
    for inputs in [rows], [rows, gates]:
        assert_matches(
            lambda rows, gates=None: ty.scatter_combine(rows, idx, gates, tokens),
            lambda rows, gates=None: ty.reference.scatter_combine(rows, idx, gates, tokens),
            *inputs,
        )


def test_sums_in_row_order(device):
    rows = torch.tensor([[2.0**24], [1], [1], [1], [1], [2.0**24]])
    out = ty.scatter_combine(rows, torch.tensor([0, 1, 0, 1, 0, 1]), None, 2)
    assert out.flatten().tolist() == [2**24, 2**24 + 2]


def test_second_derivatives(device):
    idx = torch.tensor([2, 0, -1, 2])
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(4, 3), (4,)]]
    assert torch.autograd.gradgradcheck(lambda r, g: ty.scatter_combine(r, idx, g, 3), inputs)


def test_the_module_honours_expert_sorted_rows(device):
    rows, idx = torch.arange(4.0)[:, None], torch.tensor([0, 1, 0, 1], dtype=torch.int32)
    assert ty.nn.ScatterCombine()(rows, idx, torch.ones(4), 2).tolist() == [[2], [4]]


def test_check_allows_only_minus_one(device):
    rows, idx = torch.ones(3, 1), torch.tensor([0, -1, 2])
    assert ty.scatter_combine(rows, idx, None, 3, check=True).tolist() == [[1], [0], [1]]
    with pytest.raises(IndexError, match=r"token_idx\[2\] is 2"):
        ty.scatter_combine(rows, idx, None, 2, check=True)


def test_misuse_is_named(device):
    rows, idx = torch.ones(3, 1), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"gates has shape \[2\], but one per row makes \[3\]"):
        ty.scatter_combine(rows, idx, torch.ones(2), 3)
    with pytest.raises(ValueError, match="token_idx has dtype Float"):
        ty.scatter_combine(rows, idx.float(), None, 3)
    with pytest.raises(ValueError, match="num_tokens is -1"):
        ty.scatter_combine(rows, idx, None, -1)
