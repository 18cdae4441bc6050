"""A GPU's kernels for packed weights: teams in the stream kernel, and the GEMMs."""

from functools import partial

import pytest
import torch

import tokenyard as ty
from helpers import (
    EIGHT_BITS,
    FORMATS,
    any_codes,
    assert_all_equal,
    assert_layer_close,
    assert_matches,
    every_code,
    random_ids,
)
from test_packed import layer, packed_problem
from tokenyard import Activation, QuantizedWeight, reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
BF16 = torch.bfloat16
MANY = 72
compare = partial(assert_layer_close, dtype=BF16)


def gemm():
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    return "Hopper packed" if is_hopper and ty.build_info()["gemm"] != "portable" else "portable"


def assert_right(ids, stacks, tensors, activation=None):
    expected = layer(reference, ids, stacks, activation)(*(t.double() for t in tensors))
    assert_layer_close(layer(ty, ids, stacks, activation)(*tensors), expected)


@pytest.mark.parametrize(("experts", "tokens"), [(8, 40), (MANY, 160), (MANY, 900), (5, 700)])
@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize(
    ("format", "block", "dtype", "hidden", "width"),
    [
        ("fp8", None, BF16, 1312, 160),
        ("fp8", (1, 32), torch.float16, 32, 416),
        ("mxfp4", None, BF16, 96, 1184),
        ("mxfp4", None, torch.float16, 768, 256),
        ("int4", None, BF16, 288, 32),
        ("int4", (1, 128), torch.float16, 896, 384),
        ("nvfp4", None, BF16, 1312, 160),
        ("nvfp4", None, torch.float16, 96, 416),
        ("int8", None, BF16, 288, 1184),
        ("int8", (1, 4096), torch.float16, 768, 32),
    ],
)
def test_sizes_and_layouts(experts, tokens, layout, format, block, dtype, hidden, width):
    sizes = dict(hidden=hidden, width=width, gated=layout != "ungated")
    ids, stacks, tensors = packed_problem(format, tokens, dtype, block, experts=experts, **sizes)
    activation = Activation("silu", layout, alpha=1.702, up_offset=1.0)
    kernel = {40: "team stream", 160: "packed stream"}.get(tokens, gemm())
    if tokens == 160 and gemm() != "portable":
        kernel = "wide-team stream"
    assert f"down: {kernel}" in ty.explain(tensors[0], ids, tensors[1], *stacks, activation)
    assert_right(ids, stacks, tensors, activation)
    ours, twin = (layer(module, ids, stacks, activation) for module in (ty, reference))
    assert_matches(ours, twin, *tensors, compare=partial(assert_layer_close, dtype=dtype))


@pytest.mark.each_gemm
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["halves", "interleaved"])
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(2500, 1056, 544), (9000, 64, 32)])
def test_the_portable_gemm_has_the_bits_of_unpacked_weights(format, layout, tokens, hidden, width):
    """Each multiprocessor takes several tiles, and the second shape's are shorter than the ring."""
    if gemm() != "portable":
        pytest.skip("Hopper's packed GEMM adds in another order")
    ids, stacks, tensors = packed_problem(format, tokens, hidden=hidden, width=width, experts=MANY)
    plan, activation = ty.plan(ids, MANY), Activation("silu", layout)
    leaves, results = [t.requires_grad_() for t in tensors], []
    for own in stacks, [weight.dequantize(BF16) for weight in stacks]:
        y = layer(ty, plan, own, activation)(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, leaves[0])])
    assert_all_equal(*results)


@pytest.mark.parametrize("rank", [3, 16, 72])
@pytest.mark.parametrize("capacity", [None, 7, 200])
@pytest.mark.parametrize(
    "formats",
    [
        ("int4", "fp8"),
        ("fp8", "mxfp4"),
        (None, "int4"),
        ("mxfp4", None),
        ("nvfp4", "int8"),
        ("int8", "nvfp4"),
    ],
)
def test_mixed_formats_with_adapters_and_padding(formats, capacity, rank):
    ids, stacks, (x, weights, *_) = packed_problem("fp8", 300, hidden=352, width=160)
    pairs = zip((w.dequantize(BF16) for w in stacks), formats, strict=True)
    stacks = [ty.quantize(w, format) if format else w for w, format in pairs]
    exact = [(w.dequantize(BF16) if isinstance(w, QuantizedWeight) else w).double() for w in stacks]
    shapes = (rank, 352), (320, rank), (rank, 160), (352, rank)
    factors = [torch.randn(8, *shape, dtype=BF16) / shape[1] ** 0.5 for shape in shapes]
    plan = ty.plan(ids, 8, capacity=capacity, align=8)

    def run(module, own, x, weights, *factors):
        adapters = dict(lora_up=ty.LoRA(*factors[:2], 0.5), lora_down=ty.LoRA(*factors[2:], 0.5))
        return module.expert_mlp(x, plan, weights, *own, **adapters)

    ours, twin = partial(run, ty, stacks), partial(run, reference, exact)
    assert_matches(ours, twin, x, weights, *factors, compare=compare)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("scales_dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4", "int8"])
def test_both_passes_read_the_values_of_dequantize_for_any_scale(format, scales_dtype, dtype):
    """Expert 0 has ordinary scales. The others have extreme ones, in some stages or in all."""
    size, shape = 544, (4, 544, 17)
    octets = torch.randint(256, (4, size, size // (1 if format in EIGHT_BITS else 2))).byte()
    codes = any_codes(format, octets)
    is_narrow = torch.float16 in (dtype, BF16 if format == "mxfp4" else scales_dtype)
    room = {"fp8": 10, "mxfp4": 3, "int4": 4, "int8": 8}[format]
    low, high = (-26, 16 - room) if is_narrow else (-127, 128 - room)
    exponents, extremes = torch.randint(-8, 0, shape), torch.randint(low, high + 1, shape)
    exponents[1], exponents[2, 300:, 9:] = extremes[1], extremes[2, 300:, 9:]
    exponents[3, -1, -1], exponents[3, 0, 0] = high, low
    scales = (2.0**exponents * (torch.rand(shape) * 2 - 1)).to(scales_dtype)
    scales = (exponents + 127).byte() if format == "mxfp4" else scales
    zeros = torch.randint(16, shape).byte() if format == "int4" else None
    weight = QuantizedWeight(format, codes, scales, zeros, block=(1, 32))
    plan = ty.plan(torch.arange(4).repeat_interleave(size)[:, None], 4)
    eye = torch.eye(size, dtype=dtype).repeat(4, 1).requires_grad_()
    y, values = ty.grouped_linear(eye, weight, plan), weight.dequantize(dtype)
    assert values.isfinite().all() and torch.equal(y.view(4, size, size).mT, values)
    assert torch.equal(torch.autograd.grad(y, eye, eye)[0].view(4, size, size), values)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_both_passes_read_every_scale_of_nvfp4(dtype):
    weight, plan = every_code("nvfp4", 544, 544), ty.plan(torch.zeros(544, 1).int(), 1)
    eye = torch.eye(544, dtype=dtype).requires_grad_()
    y, values = ty.grouped_linear(eye, weight, plan), weight.dequantize(dtype)[0]
    assert torch.equal(y.T, values) and torch.equal(torch.autograd.grad(y, eye, eye)[0], values)


@pytest.mark.parametrize("format", FORMATS)
def test_every_count_of_rows_and_an_empty_batch_with_a_capacity(format):
    counts = torch.tensor([*range(0, 135, 5), 16, 128, 129, 257, 641])
    ids = torch.arange(len(counts)).repeat_interleave(counts)[:, None]
    _, stacks, (x, weights, *rest) = packed_problem(format, len(ids), experts=len(counts))
    plan = ty.plan(ids, len(counts))
    ours, twin = (layer(module, plan, stacks) for module in (ty, reference))
    assert_matches(ours, twin, x, weights[:, :1], *rest, compare=compare)
    empty = ty.plan(ids[:0], len(counts), capacity=4)
    assert ty.expert_mlp(x[:0], empty, weights[:0, :1], *stacks).shape == (0, 64)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_team_kernel_reads_the_values_of_dequantize(format, dtype):
    """The first weight is an identity matrix, so each token picks a column of the second."""
    size = 64
    w_down = every_code(format, size, size)
    eye, ids = torch.eye(size, dtype=dtype), torch.zeros(size, 1, dtype=torch.int32)
    w_up = ty.quantize(eye[None], "mxfp4")
    rest = ids[:16], torch.ones(16, 1), w_up, w_down, Activation("relu", "ungated")
    assert "team stream" in ty.explain(eye[:16], *rest)
    y = torch.cat([ty.expert_mlp(rows, *rest) for rows in eye.split(16)])
    assert torch.equal(y.T, w_down.dequantize(dtype)[0])


@pytest.mark.parametrize("formats", [("int4", "fp8"), ("fp8", "mxfp4"), ("int8", "nvfp4")])
def test_teams_take_mixed_formats(formats):
    ids, stacks, tensors = packed_problem("fp8", 400, hidden=352, width=160, experts=MANY)
    pairs = zip(stacks, formats, strict=True)
    assert_right(ids, [ty.quantize(w.dequantize(BF16), format) for w, format in pairs], tensors)


@pytest.mark.parametrize("format", FORMATS)
def test_large_experts_take_wide_teams_for_a_few_slots(format):
    if gemm() == "portable":
        pytest.skip("only Hopper has wide teams")
    ids, stacks, tensors = packed_problem(format, 5, hidden=2592, width=2464, experts=16)
    assert "wide-team stream" in ty.explain(tensors[0], ids, tensors[1], *stacks)
    assert_right(ids, stacks, tensors)
    assert_right(torch.full_like(ids, -1), stacks, tensors)


@pytest.mark.parametrize("tokens", [400, 1000])
@pytest.mark.parametrize("format", FORMATS)
def test_a_token_depends_on_neither_its_place_nor_its_neighbours(format, tokens):
    _, stacks, (x, weights, *_) = packed_problem(
        format, tokens, hidden=416, width=160, experts=MANY
    )
    ids, kept = random_ids(tokens, 9, 3), torch.randperm(tokens)[110:]
    x[::7] = torch.nan
    whole = ty.expert_mlp(x, ids, weights, *stacks)
    part = ty.expert_mlp(x[kept], ids[kept], weights[kept], *stacks)
    assert torch.equal(whole.isnan().any(1), x.isnan().any(1))
    assert torch.equal(whole[kept].nan_to_num(), part.nan_to_num())


def test_tokens_at_odd_addresses_and_a_batch_that_is_all_skipped():
    ids, stacks, (x, *rest) = packed_problem("int4", 100, hidden=160, width=96, experts=MANY)
    shifted = torch.nn.functional.pad(x, (1, 2))[:, 1:-2]
    run = layer(ty, ids, stacks)
    assert_all_equal([run(shifted, *rest)], [run(x, *rest)])
    assert_all_equal([layer(ty, ids * 0 - 1, stacks)(x, *rest)], [rest[-1]])


def test_replays_in_a_graph_with_other_ids():
    ids, stacks, tensors = packed_problem("mxfp4", 300, hidden=512, width=256, experts=MANY)
    run, graph = layer(ty, ids, stacks), torch.cuda.CUDAGraph()
    run(*tensors)
    with torch.cuda.graph(graph):
        outputs = [run(*tensors) for _ in range(3)]
    for experts in MANY, 3, 20:
        ids.copy_(random_ids(300, experts, 3))
        graph.replay()
        assert_all_equal(outputs, [run(*tensors)] * 3)
    assert_right(ids, stacks, tensors)
