"""What only a GPU can show: streams, graphs, real sizes, and agreement with the CPU."""

import pytest
import torch

import tokenyard as ty
from helpers import assert_all_equal, assert_matches, random_ids
from tokenyard.compat import colossalai

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def everything(x, ids, w):
    p = ty.plan(ids, 64, align=8)
    rows = ty.dispatch(x, p, w)
    scattered = ty.scatter_combine(rows, p.sources // 4, None, len(x))
    dropped = ty.plan(ids, 64, capacity=len(x) // 16, priority=w)
    masked = ty.plan_from_mask(x[:, :64] > 1, 16 * len(x))
    sparse = ty.combine(ty.dispatch(x, masked), masked, x[:, :64])
    return (
        *p,
        *dropped,
        *masked,
        sparse,
        ty.route(x, 8)[1],
        rows,
        ty.combine(rows, p, w, add=x),
        scattered,
        colossalai.cumsum_sub_one(ids),
    )


def problem(tokens):
    return torch.randn(tokens, 264).bfloat16(), random_ids(tokens, 64, 4), torch.rand(tokens, 4)


@pytest.mark.parametrize("tokens", [8, 5000])
def test_gives_the_same_bits_as_the_cpu_without_a_sync(tokens):
    inputs = problem(tokens)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = everything(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_equal([t.cpu() for t in results], everything(*(t.cpu() for t in inputs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("num_rows", "hidden"), [(3000, 1001), (9000, 264), (70001, 131)])
def test_lopsided_input_gives_the_same_bits_as_the_cpu(dtype, num_rows, hidden):
    def lopsided(rows, gates, idx, ids, logits):
        return (
            ty.scatter_combine(rows, idx * (gates < 0.5), gates, 4000),
            ty.scatter_combine(rows, idx % 30 - 1, None, 4000),
            *ty.plan(ids, 9, capacity=num_rows // 3, priority=rows[:, :4]),
            ty.route(logits, 8, bias=logits[0] * 0, groups=512, top_groups=200, group_top=1)[1],
        )

    ids = torch.randint(-1, 9, (num_rows, 4)) * (torch.rand(num_rows, 4) < 0.4)
    rows, idx = torch.randn(num_rows, hidden, dtype=dtype), torch.randint(4000, (num_rows,))
    inputs = rows, torch.rand(num_rows), idx, ids, torch.randint(9, (50, 1024)).to(dtype)
    assert_all_equal([t.cpu() for t in lopsided(*inputs)], lopsided(*(t.cpu() for t in inputs)))


@pytest.mark.parametrize("tokens", [8, 5000])
def test_replays_in_a_graph(tokens):
    inputs, graph = problem(tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(*inputs)
    for _ in range(3):
        for held, new in zip(inputs, problem(tokens), strict=True):
            held.copy_(new)
        graph.replay()
        assert_all_equal(results, everything(*inputs))


def test_waits_for_its_inputs_on_a_side_stream():
    inputs, stream = problem(5000), torch.cuda.Stream()
    late = [torch.zeros_like(t) for t in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        results = everything(*(a.copy_(b) for a, b in zip(late, inputs, strict=True)))
    stream.synchronize()
    assert_all_equal(results, everything(*inputs))


@pytest.mark.parametrize(
    "shape",
    [
        (8191, 4096, 8, 2),
        (4099, 2880, 512, 10),
        (31, 7168, 256, 8),
        (5000, 5120, 16, 1),
        (3000, 1001, 64, 22),
    ],
)
def test_model_sizes(shape):
    tokens, hidden, experts, k = shape
    ids = random_ids(tokens, experts, k)
    p, x = ty.plan(ids, experts), torch.randn(tokens, hidden).bfloat16()
    assert_all_equal([*p, ty.dispatch(x, p)], [*ty.reference.plan(ids, experts), x[p.sources // k]])
    assert_matches(
        lambda rows, w: ty.combine(rows, p, w),
        lambda rows, w: ty.reference.combine(rows, p, w),
        torch.randn(tokens * k, hidden).bfloat16(),
        torch.rand(tokens, k),
    )


@pytest.mark.parametrize(("tokens", "hidden"), [(5000, 2880), (70000, 528), (9000, 1001)])
def test_scatter_combines_backward_walks_a_large_gradient_in_slices(tokens, hidden):
    idx, grad = torch.randint(-1, tokens, (2 * tokens + 5,)), torch.randn(tokens, hidden).bfloat16()
    rows = grad.new_zeros(len(idx), hidden).requires_grad_()
    ty.scatter_combine(rows, idx, None, tokens).backward(grad)
    assert torch.equal(rows.grad, grad[idx].where(idx[:, None] >= 0, 0))


def test_more_than_2_to_the_31_elements():
    x = (torch.arange(32769) % 251).bfloat16()[:, None].repeat(1, 8192).requires_grad_()
    w = torch.full((32769, 8), 0.125, requires_grad=True)
    p = ty.plan(torch.arange(8).repeat(32769, 1), 8)
    rows = ty.dispatch(x, p)
    out = ty.combine(rows, p, w)
    out.backward(torch.ones_like(out))
    scattered = ty.scatter_combine(rows, p.sources // 8, w.flatten(), 32769)
    assert_all_equal([out, scattered, x.grad], [x, x, torch.ones_like(x)])
    codes, scales = ty.dispatch_fp8(x, p)
    assert torch.equal((codes[-9:].float() * scales[-9:, :1]).round().bfloat16(), rows[-9:])
    assert torch.equal(w.grad, 8192 * x[:, :8].float())


def test_mixed_devices_are_named():
    with pytest.raises(ValueError, match=r"plan\.rows is on cuda:0, but x is on cpu"):
        ty.dispatch(torch.zeros(4, 8).cpu(), ty.plan(random_ids(4, 4, 2), 4))
