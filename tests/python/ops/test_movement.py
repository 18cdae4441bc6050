import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from helpers import DEVICES, FLOATS, assert_all_equal, assert_matches, layouts, random_ids
from tokenyard import reference


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "hidden", "k"), [(0, 8, 2), (37, 7, 1), (600, 1032, 2), (70, 264, 9)]
)
def test_values_and_gradients(device, dtype, tokens, hidden, k):
    p = ty.plan(random_ids(tokens, 12, k), 12, capacity=tokens * k // 12, align=4)
    x, rows = torch.randn(tokens, hidden).to(dtype), torch.randn(len(p.sources), hidden).to(dtype)
    w = torch.rand(tokens, k, dtype=torch.promote_types(dtype, torch.float32))
    for call, inputs in [
        (lambda m, x: m.dispatch(x, p), [x]),
        (lambda m, x, w: m.dispatch(x, p, w), [x, w]),
        (lambda m, rows: m.combine(rows, p), [rows]),
        (lambda m, w: m.combine(rows if m is ty else rows.double(), p, w), [w]),
        (lambda m, rows, w, add: m.combine(rows, p, w, add=add), [rows, w, x]),
    ]:
        assert_matches(lambda *a, f=call: f(ty, *a), lambda *a, f=call: f(reference, *a), *inputs)


@pytest.mark.parametrize("where", DEVICES)
@given(
    sizes=st.tuples(st.integers(0, 30), st.integers(0, 5), st.integers(0, 40)),
    capacity=st.none() | st.integers(0, 9),
    seed=st.integers(0, 1000),
)
def test_dispatch_and_combine_are_adjoint(where, sizes, capacity, seed):
    tokens, k, hidden = sizes
    torch.manual_seed(seed)
    p = ty.plan(torch.randint(-1, 6, (tokens, k), device=where), 5, capacity=capacity, align=2)
    shapes = (tokens, hidden), (len(p.sources), hidden), (tokens, k)
    x, rows, w = (torch.randint(-9, 9, shape, device=where).double() for shape in shapes)
    assert (ty.dispatch(x, p, w) * rows).sum() == (x * ty.combine(rows, p, w)).sum()


def test_second_derivatives(device):
    p = ty.plan(random_ids(5, 4, 2), 4, capacity=2)
    x, w = (torch.randn(5, n, dtype=torch.float64, requires_grad=True) for n in (3, 2))
    assert torch.autograd.gradgradcheck(
        lambda x, w: ty.combine(ty.dispatch(x, p, w).sin(), p, w, add=x), (x, w)
    )


def test_any_layout_gives_the_same_bits(device):
    p = ty.plan(torch.randint(6, (3, 5, 2)), 6)
    x, w, rows = torch.randn(3, 5, 64), torch.rand(3, 5, 2), torch.randn(30, 64)
    expected = ty.dispatch(x, p, w), ty.combine(rows, p, w, add=x)
    for a, b, c, slots in zip(*map(layouts, (x, w, rows, p.rows)), strict=True):
        q = p._replace(rows=slots)
        assert_all_equal([ty.dispatch(a, q, b), ty.combine(c, q, b, add=a)], expected)


def test_tokens_may_be_flattened_on_either_side(device):
    ids, x = torch.randint(6, (3, 5, 2)), torch.randn(3, 5, 4)
    flat, nested = ty.plan(ids.view(15, 2), 6), ty.plan(ids, 6)
    for plan, tokens in (flat, x), (nested, x.view(15, 4)):
        assert_matches(
            lambda x, p=plan: ty.combine(ty.dispatch(x, p), p, add=x).view(15, 4),
            lambda x: 3 * x.view(15, 4),
            tokens,
        )
    with pytest.raises(ValueError, match=r"x has shape \[5, 3, 4\], but the plan has \[3, 5\]"):
        ty.dispatch(x.transpose(0, 1), nested)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.complex64])
def test_dispatch_moves_any_dtype(device, dtype):
    p, x = ty.plan(random_ids(9, 4, 2), 4, align=4), torch.randint(2, (9, 3)).to(dtype)
    assert torch.equal(ty.dispatch(x, p), reference.dispatch(x, p))


def test_complex_tokens_get_gradients(device):
    p, x = ty.plan(random_ids(4, 3, 2), 3), torch.randn(4, 3, dtype=torch.complex128)
    assert torch.autograd.gradcheck(lambda x: ty.dispatch(x.conj(), p), x.requires_grad_())


def test_nan_in_padding_or_skipped_weights_reaches_nothing(device):
    p = ty.plan(torch.tensor([[1, -1], [9, 0]]), 2, align=2)
    rows = torch.where(p.sources[:, None] >= 0, 3.0, torch.nan).requires_grad_()
    w = torch.where(p.rows >= 0, 0.5, torch.nan).requires_grad_()
    out = ty.combine(rows, p, w)
    out.sum().backward()
    assert (out.tolist(), w.grad.tolist()) == ([[1.5], [1.5]], [[3, 0], [0, 3]])
    assert rows.grad.flatten().tolist() == [0.5, 0, 0.5, 0, 0, 0]


def test_a_token_does_not_depend_on_its_batch_or_the_threads(device):
    ids, x, w = random_ids(700, 16, 6), torch.randn(700, 1024), torch.rand(700, 6)

    def round_trip(n):
        p = ty.plan(ids[:n], 16)
        return ty.combine(ty.dispatch(x[:n], p), p, w[:n])

    threads, whole = torch.get_num_threads(), round_trip(700)
    try:
        torch.set_num_threads(1 if threads > 1 else 3)
        assert_all_equal([round_trip(1), round_trip(700)], [whole[:1], whole])
    finally:
        torch.set_num_threads(threads)


def test_autocast_changes_no_dtype(device):
    p, x = ty.plan(random_ids(4, 4, 2), 4), torch.randn(4, 8)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(ty.combine(ty.dispatch(x, p), p), 2 * x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p, z: ty.dispatch(z(5, 8), p), r"x has shape \[5, 8\], but the plan has \[4\]"),
        (lambda p, z: ty.dispatch(z(4, 8).int(), p, z(4, 2)), "x has dtype Int"),
        (lambda p, z: ty.dispatch(z(4, 8), tuple(p)), "plan is of type tuple"),
        (lambda p, z: ty.dispatch(z(4, 8), p._replace(rows=p.rows.long())), "plan.rows has dtype"),
        (lambda p, z: ty.combine(z(7, 8), p), r"rows has shape \[7, 8\]"),
        (lambda p, z: ty.combine(z(4, 2, 8), p), "must have 2 dimensions"),
        (lambda p, z: ty.combine(z(8, 8), p, z(2, 4)), r"weights has shape \[2, 4\]"),
        (lambda p, z: ty.combine(z(8, 8), p, 0.5), "weights is of type float"),
        (lambda p, z: ty.combine(z(8, 8), p, add=z(4, 9)), r"add has shape \[4, 9\]"),
    ],
)
def test_misuse_is_named(device, call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(ty.plan(random_ids(4, 4, 2), 4), torch.zeros)
