"""`allow_fp8` rounds rows to FP8 on Hopper, and changes nothing elsewhere."""

from functools import partial

import pytest
import torch

import tokenyard as ty
from helpers import assert_all_equal, assert_matches, layouts
from test_packed import packed_problem
from tokenyard import Activation, QuantizedWeight, reference

BF16 = torch.bfloat16
ROWS = (1, 1 << 20)
allowed = partial(ty.expert_mlp, allow_fp8=True)


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability() != (9, 0) or ty.build_info()["gemm"] == "portable":
        pytest.skip("only Hopper's own GEMMs have FP8 products")


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


def error(actual, expected, dim=None):
    return (actual.double() - expected).norm(dim=dim) / expected.norm(dim=dim).clamp(min=1e-30)


def assert_near_twin(actual, expected, limit=0.02):
    """A value that lies near a tie may round either way, so the two never agree exactly."""
    assert error(actual, expected) < limit
    assert abs((actual.double() * expected).sum() / expected.square().sum() - 1) < 0.006
    sizes = expected.norm(dim=-1)
    assert ((actual.double() - expected).norm(dim=-1) <= 0.15 * (sizes + sizes.mean())).all()


def uneven(weight, scales_dtype=torch.float32):
    """Scales that differ widely show one that is taken from the wrong block."""
    scales = weight.scales * 2.0 ** (torch.rand(weight.scales.shape) * 3 - 2)
    return QuantizedWeight("fp8", weight.codes, scales.to(scales_dtype), block=weight.block)


def assert_like_twin(routing, stacks, tensors, activation=None, rank=0):
    shapes = [s for _, n, k in (w.shape for w in stacks) for s in ((rank, k), (n, rank)) if rank]
    factors = [torch.randn(len(stacks[0]), *s).to(tensors[0]) / s[1] ** 0.5 for s in shapes]

    def run(module, x, weights, b_up, b_down, add, *own):
        extras = dict(b_up=b_up, b_down=b_down, add=add, allow_fp8=True)
        if own:
            extras.update(lora_up=ty.LoRA(*own[:2], 0.5), lora_down=ty.LoRA(*own[2:], 0.5))
        return module(x, routing, weights, *stacks, activation or Activation(), **extras)

    assert "down: Hopper FP8 GEMM" in run(ty.explain, *tensors, *factors)
    ours, twin = partial(run, ty.expert_mlp), partial(run, reference.expert_mlp)
    assert_near_twin(ours(*tensors, *factors), twin(*(t.double() for t in tensors + factors)))
    compare = partial(assert_near_twin, limit=0.045)
    assert_matches(ours, twin, *tensors, *factors, compare=compare)


@on_hopper
@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize(
    ("block", "scales_dtype", "dtype", "hidden", "width"),
    [
        ((128, 128), torch.float32, BF16, 512, 256),
        ((128, 128), BF16, torch.float16, 1312, 192),
        ((128, 256), torch.float8_e8m0fnu, BF16, 96, 1216),
        ((128, 128), torch.float16, BF16, 4384, 64),
        (ROWS, BF16, BF16, 416, 352),
        ((8, 1 << 20), torch.float32, torch.float16, 32, 32),
        ((1 << 20, 1 << 20), torch.float32, BF16, 288, 160),
    ],
)
def test_sizes_scales_and_layouts(layout, block, scales_dtype, dtype, hidden, width):
    sizes = dict(hidden=hidden, width=width, gated=layout != "ungated")
    ids, stacks, tensors = packed_problem("fp8", 700, dtype, block, **sizes)
    stacks = [uneven(weight, scales_dtype) for weight in stacks]
    assert_like_twin(ids, stacks, tensors, Activation("silu", layout))


@on_hopper
@pytest.mark.parametrize(
    "activation",
    [Activation("gelu"), Activation("relu2"), Activation(alpha=1.702, limit=7.0, up_offset=1.0)],
)
def test_other_activations(activation):
    assert_like_twin(*packed_problem("fp8", 400, hidden=256, width=192), activation)


@on_hopper
@pytest.mark.parametrize("block", [(128, 128), ROWS])
@pytest.mark.parametrize(("capacity", "rank"), [(None, 3), (7, 16), (200, 72), (200, 0)])
def test_adapters_and_padding(block, capacity, rank):
    ids, stacks, tensors = packed_problem("fp8", 300, BF16, block, hidden=352, width=192)
    plan = ty.plan(ids, 8, capacity=capacity, align=8)
    assert_like_twin(plan, [uneven(weight) for weight in stacks], tensors, rank=rank)


@on_hopper
@pytest.mark.parametrize("block", [(128, 128), ROWS])
def test_every_count_of_rows_and_an_empty_batch(block):
    counts = torch.tensor([*range(0, 135, 5), 16, 128, 129, 257, 641])
    ids = torch.arange(len(counts)).repeat_interleave(counts)[:, None]
    _, stacks, (x, weights, *rest) = packed_problem(
        "fp8", len(ids), BF16, block, experts=len(counts)
    )
    assert_like_twin(ty.plan(ids, len(counts)), stacks, [x, weights[:, :1], *rest])
    none = x[:0].requires_grad_()
    y = allowed(none, ty.plan(ids[:0], len(counts), capacity=4), weights[:0, :1], *stacks)
    assert torch.autograd.grad(y, none, y)[0].shape == (0, 64)


@on_hopper
@pytest.mark.parametrize("block", [(128, 128), ROWS])
def test_a_token_and_its_gradient_depend_on_no_other(block):
    ids, stacks, (x, weights, *_) = packed_problem("fp8", 900, BF16, block, hidden=416, width=192)
    x[3], x[4, 5], x[5], x[6], x[7] = torch.nan, torch.inf, 1e15, 0, 1e-38

    def run(x, kept):
        own = x[kept].requires_grad_() if kept is not ... else x.requires_grad_()
        y = allowed(own, ty.plan(ids[kept], 8), weights[kept], *stacks)
        return y, torch.autograd.grad(y, own, own.detach())[0]

    kept, (y, grad) = torch.randperm(892)[:300] + 8, run(x.clone(), ...)
    assert_all_equal(run(x, kept), [y[kept], grad[kept]])
    assert y[3:5].isnan().all() and y[5:].isfinite().all() and grad[6:].isfinite().all()
    assert not y[6:8].any()
    for other in layouts(x):
        assert_all_equal([t[8:] for t in run(other, ...)], [y[8:], grad[8:]])


@on_hopper
def test_it_compiles_and_replays_in_a_graph():
    ids, stacks, (x, weights, *_) = packed_problem("fp8", 900, hidden=256, width=128)

    def step(layer):
        own = x.detach().requires_grad_()
        y = layer(own, ids, weights, *stacks)
        return y.detach(), torch.autograd.grad(y, own, x)[0]

    assert error(step(allowed)[0], step(ty.expert_mlp)[0].double()) > 0.02
    compiled = torch.compile(lambda *given: allowed(*given), fullgraph=True, backend="aot_eager")
    assert_all_equal(step(compiled), step(allowed))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(allowed)
    x.normal_(), ids.copy_(ids.roll(1, 0)), graph.replay()
    assert_all_equal(results, step(allowed))


@on_hopper
def test_a_module_takes_it():
    block = ty.nn.MoE(256, 128, 4, 2, dtype=BF16, allow_fp8=True)
    for name in "w_up", "w_down":
        setattr(block, name, torch.nn.Parameter(ty.quantize(getattr(block, name), "fp8"), False))
    x = torch.randn(600, 256, dtype=BF16)
    weights, ids = block.route(x)
    assert torch.equal(block(x)[0], allowed(x, ids, weights, block.w_up, block.w_down))
    block.allow_fp8 = False
    assert torch.equal(block(x)[0], ty.expert_mlp(x, ids, weights, block.w_up, block.w_down))


@pytest.mark.parametrize(
    ("format", "block", "dtype", "width"),
    [
        ("int4", None, BF16, 128),
        ("fp8", (1, 32), BF16, 128),
        ("fp8", None, torch.float32, 128),
        ("fp8", None, BF16, 96),
    ],
)
def test_elsewhere_it_changes_nothing_and_explain_says_why(device, format, block, dtype, width):
    ids, stacks, (x, weights, *_) = packed_problem(format, 300, dtype, block, width=width)
    arguments = x, ty.plan(ids, 8), weights, *stacks
    assert torch.equal(allowed(*arguments), ty.expert_mlp(*arguments))
    assert "FP8 products are ruled out" in ty.explain(*arguments, allow_fp8=True)
    assert "FP8 products" not in ty.explain(*arguments)
    with pytest.raises(TypeError, match="allow_fp8 is of type str"):
        ty.expert_mlp(*arguments, allow_fp8="no")


@pytest.mark.parametrize("block", [(128, 128), ROWS])
def test_the_twin_adds_a_few_percent_of_error_to_both_passes(block):
    ids, stacks, (x, weights, *_) = packed_problem(
        "fp8", 60, torch.float32, block, hidden=256, width=192
    )
    x.requires_grad_()
    y, exact = (reference.expert_mlp(x, ids, weights, *stacks, allow_fp8=a) for a in (True, False))
    grads = [torch.autograd.grad(out, x, x.detach().flip(0) / 1e6)[0] for out in (y, exact)]
    assert 0.03 < error(y, exact) < 0.052 and 0.03 < error(*grads) < 0.052
