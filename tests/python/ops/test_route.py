import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from helpers import DEVICES, FLOATS, assert_all_equal, assert_close, assert_matches, layouts

SCORES = ["softmax", "sigmoid", "sqrtsoftplus"]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("experts", "k", "options"),
    [
        (8, 2, {"renormalize": True}),
        (60, 4, {}),
        (512, 64, {"renormalize": True, "bias": True}),
        (4096, 3, {"scale": 2.5}),
        (160, 6, {"groups": 8, "top_groups": 3, "group_top": 1}),
        (256, 8, {"bias": True, "groups": 8, "top_groups": 4, "renormalize": True}),
    ],
)
def test_values_and_gradients(device, score, experts, k, options):
    logits = torch.randn(3, 11, experts)
    bias = 0.1 * torch.randn(experts) if "bias" in options else None
    options = {**options, "score": score, "bias": bias}
    assert torch.equal(
        ty.route(logits, k, **options)[1], ty.reference.route(logits.double(), k, **options)[1]
    )
    assert_matches(
        lambda x: ty.route(x, k, **options)[0],
        lambda x: ty.reference.route(x, k, **options)[0],
        logits,
    )


@pytest.mark.parametrize("where", DEVICES)
@given(experts=st.integers(1, 300), k=st.integers(1, 64), seed=st.integers(0, 999))
def test_ties_and_non_finite_logits_have_one_order(where, experts, k, seed):
    torch.manual_seed(seed)
    values = torch.tensor([torch.nan, -torch.inf, -1, -0.0, 0, 2, torch.inf])
    logits = values[torch.randint(1 + seed % 7, (5, experts))]
    k = min(k, experts)
    for values, count in (logits, k), (logits[:, :8], min(k, 4)):
        ids = ty.route(values.to(where), count, renormalize=seed % 2 == 0)[1]
        assert torch.equal(ids.cpu(), ty.reference.route(values, count)[1])


@pytest.mark.parametrize("score", SCORES)
def test_a_nan_disturbs_no_other_token(device, score):
    logits, options = torch.randn(9, 64), {"score": score, "groups": 4, "top_groups": 2}
    clean = ty.route(logits, 6, **options)
    logits[0], logits[1, ::3], logits[2, 5] = torch.nan, torch.inf, torch.nan
    weights, ids = ty.route(logits, 6, **options)
    assert all(len(set(row) & set(range(64))) == 6 for row in ids.tolist())
    assert_all_equal([weights[3:], ids[3:]], [t[3:] for t in clean])


@pytest.mark.parametrize("score", SCORES[1:])
def test_scores_are_accurate_far_from_zero(device, score):
    logits = torch.linspace(-80, 80, 999)[:, None].requires_grad_()
    weights = ty.route(logits, 1, score=score)[0]
    exact = ty.reference.route(logits.double(), 1, score=score)[0]
    torch.testing.assert_close(weights.double(), exact, rtol=1e-6, atol=0)
    extreme = torch.tensor([[-200.0], [200.0]], requires_grad=True)
    ty.route(extreme, 1, score=score, renormalize=True)[0].sum().backward()
    assert extreme.grad.abs().max() < 1e-9


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_dtype_and_layout(device, dtype):
    logits = torch.randn(3, 5, 40).to(dtype)
    for view in layouts(logits):
        assert_all_equal(ty.route(view, 4), ty.route(logits.float(), 4))
    assert ty.route(logits[:0], 4)[1].shape == (0, 5, 4)


def test_given_ids(device):
    ids = torch.tensor([[5, 5, 8], [0, -1, 2**32 + 1]])
    assert ty.route(torch.zeros(2, 8), 3, expert_ids=ids)[1].tolist() == [[5, 5, 8], [0, -1, -1]]
    assert_matches(
        lambda x: ty.route(x, 3, expert_ids=ids)[0],
        lambda x: ty.reference.route(x, 3, expert_ids=ids)[0],
        torch.randn(2, 8),
    )


def test_compiles_and_refuses_a_second_derivative():
    def weigh(x):
        return ty.route(x, 2, renormalize=True, scale=1.5)[0]

    logits = torch.randn(7, 8, requires_grad=True)
    compiled = torch.compile(weigh, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(logits), weigh(logits))
    (grad,) = torch.autograd.grad(weigh(logits).square().sum(), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"k": 9}, "k is 9, but only 8 experts are available"),
        ({"k": 0}, "k is 0"),
        ({"groups": 3}, "does not divide"),
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"bias": torch.zeros(7)}, r"bias has shape \[7\]"),
        ({"expert_ids": torch.zeros(2, 3).int()}, r"expert_ids has shape \[2, 3\]"),
        ({"logits": torch.zeros(2, 4097)}, "number of experts is 4097"),
    ],
)
def test_misuse_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        ty.route(**{"logits": torch.zeros(2, 8), "k": 2, **options})


@pytest.mark.parametrize(("experts", "k"), [(4, 2), (8, 3), (32, 8), (128, 8), (600, 40)])
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_its_own_choice_is_weighed_again_with_the_same_bits(device, experts, k, score, renormalize):
    logits = 3 * torch.randn(200, experts)
    for bias in None, torch.randn(experts) / 10:
        options = dict(score=score, renormalize=renormalize, bias=bias)
        weights, ids = ty.route(logits, k, **options)
        assert torch.equal(ty.route(logits, k, expert_ids=ids, **options)[0], weights)
