"""The layer on packed weights, through the stream kernel and through the GEMM."""

from functools import partial

import pytest
import torch

import tokenyard as ty
from helpers import (
    FORMATS,
    assert_all_equal,
    assert_layer_close,
    assert_matches,
    every_code,
    random_ids,
)
from test_layer import problem
from tokenyard import Activation, QuantizedWeight, reference

BF16 = torch.bfloat16
ONES = {"fp8": 0x38, "mxfp4": 0x22, "int4": 0x99}  # the bytes whose codes mean 1


def ones(format, outputs, inputs, experts=1):
    codes = torch.full((experts, outputs, inputs // (1 if format == "fp8" else 2)), ONES[format])
    return codes.byte().view(torch.float8_e4m3fn if format == "fp8" else torch.uint8)


def products(x, weight, expert=0):
    """x times the expert's weight, from the GEMM and from the stream kernel. There, an identity
    matrix and its negative stand for the other product and undo the ReLU."""
    experts, _, inputs = weight.shape
    ids, eye = torch.full((len(x), 1), expert), torch.eye(inputs, dtype=x.dtype)
    yield ty.grouped_linear(x, weight, ty.plan(ids, experts))
    assert (x >= 0).all() and weight.shape[1] <= inputs
    rows = (0, 0, 0, inputs - weight.shape[1])
    grid = -(-inputs // weight.block[0]) - weight.scales.shape[1]
    padded = QuantizedWeight(
        weight.format,
        torch.nn.functional.pad(weight.codes.view(torch.uint8), rows).view(weight.codes.dtype),
        *(
            None if t is None else torch.nn.functional.pad(t, (0, 0, 0, grid))
            for t in (weight.scales, weight.zeros)
        ),
        block=weight.block,
        row_scales=weight.row_scales,
    )
    relu, up = Activation("relu", "ungated"), eye.expand(experts, -1, -1)
    streamed = [ty.expert_mlp(row[None], ids[:1], torch.ones(1, 1), up, padded, relu) for row in x]
    yield torch.cat(streamed)[:, : weight.shape[1]]


def test_a_short_last_tile_reads_no_scale_beyond_the_end(device):
    memory = torch.full((8 * 90 + 64,), 255, dtype=torch.uint8)
    weight = QuantizedWeight(
        "mxfp4", ones("mxfp4", 8, 2880), memory[:720].fill_(127).view(1, 8, 90)
    )
    assert all((y == 2880).all() for y in products(torch.ones(1, 2880, dtype=BF16), weight))


def test_the_block_is_not_guessed_from_a_short_last_one(device):
    weight = QuantizedWeight("fp8", ones("fp8", 8, 2880), torch.arange(1.0, 24).view(1, 1, 23))
    x = torch.eye(2880, dtype=BF16)[[127, 2815, 2816]]
    assert all(y[:, 0].tolist() == [1, 22, 23] for y in products(x, weight))


@pytest.mark.parametrize(("zero", "expected"), [(0, 96), (8, -160), (15, -384), (None, -160)])
def test_an_int4_zero_is_taken_as_it_is_stored(device, zero, expected):
    codes, scales = torch.full((1, 8, 16), 0x33, dtype=torch.uint8), torch.ones(1, 8, 1)
    weight = QuantizedWeight(
        "int4", codes, scales, None if zero is None else (zero * scales).byte()
    )
    assert all((y == expected).all() for y in products(torch.ones(1, 32, dtype=BF16), weight))


@pytest.mark.parametrize("expert", [0, 1])
def test_each_expert_row_and_group_has_its_own_scale(device, expert):
    exponents = torch.arange(48).view(2, 2, 12)
    weight = QuantizedWeight("mxfp4", ones("mxfp4", 2, 384, 2), (100 + exponents).byte())
    for y in products(torch.eye(384, dtype=BF16)[5::32].contiguous(), weight, expert):
        assert torch.equal(y.T.float(), 2.0 ** (exponents[expert] - 27))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_kernels_decode_every_code_as_dequantize_does(device, format, dtype):
    weight = every_code(format, 64, 64)
    for y in products(torch.eye(weight.shape[2], dtype=dtype), weight):
        assert torch.equal(y.T, weight.dequantize(dtype)[0])


@pytest.mark.parametrize(
    ("format", "block"),
    [
        *((format, None) for format in FORMATS),
        *(("int4", block) for block in [(1, 96), (3, 16), (1, 2), (5, 14), (2, 5000)]),
        *(("fp8", block) for block in [(3, 96), (1, 16), (5, 7)]),
        ("int8", (1, 1)),
    ],
)
def test_odd_rows_and_blocks_have_their_exact_values(device, format, block):
    for hidden, width in (4222, 34), (94, 158):
        shapes = (2, 2 * width, hidden), (2, hidden, width)
        packed = [ty.quantize(torch.randn(s) / s[2] ** 0.5, format, block=block) for s in shapes]
        dense = [reference.dequantize(weight, torch.float32) for weight in packed]
        assert_all_equal([weight.dequantize(torch.float32) for weight in packed], dense)
        for tokens in 3, 40:
            x, routing = (
                torch.randn(tokens, hidden),
                (random_ids(tokens, 2, 1), torch.rand(tokens, 1)),
            )
            expected = reference.expert_mlp(x.double(), *routing, *(w.double() for w in dense))
            assert_layer_close(ty.expert_mlp(x, *routing, *packed), expected)


@pytest.mark.parametrize("size", [2.0**-100, 2.0**110])
@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_tiny_and_huge_tokens_keep_their_bits(device, format, size):
    weight = every_code(format, 64, 64)
    for y in products(size * torch.eye(64, dtype=BF16), weight):
        assert torch.equal(y.T, size * weight.dequantize(BF16)[0])


@pytest.mark.parametrize("tokens", [1, 300])
def test_gates_and_ups_keep_their_own_scales(device, tokens):
    w_up = QuantizedWeight(
        "fp8", ones("fp8", 128, 64), torch.tensor([[[2.0], [8.0]]]), block=(64, 64)
    )
    x, ids = torch.eye(64, dtype=BF16)[[3] * tokens], torch.zeros(tokens, 1, dtype=torch.int32)
    y = ty.expert_mlp(
        x, ids, torch.ones(tokens, 1), w_up, torch.eye(64, dtype=BF16)[None], Activation("relu")
    )
    assert (y == 16).all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_widths_that_fill_no_tile_leave_nothing_unwritten(device, tokens):
    w_up, w_down = (
        QuantizedWeight(
            "mxfp4", ones("mxfp4", rows, cols), torch.full((1, rows, cols // 32), byte).byte()
        )
        for rows, cols, byte in ((2880, 2880, 127), (2880, 1440, 122))
    )
    x, ids = torch.eye(2880, dtype=BF16)[:tokens], torch.zeros(tokens, 1, dtype=torch.int32)
    torch.compiler.reset()
    for run in ty.expert_mlp, torch.compile(ty.expert_mlp, fullgraph=True, backend="aot_eager"):
        y = run(x, ids, torch.ones(tokens, 1), w_up, w_down, Activation("relu"))
        assert y.shape == (tokens, 2880) and (y == 45).all()


def packed_problem(format, tokens, dtype=BF16, block=None, **sizes):
    ids, (x, weights, w_up, w_down, *rest) = problem(tokens, dtype, **sizes)
    stacks = [ty.quantize(w, format, block=block) for w in (w_up, w_down)]
    for stack in stacks if format == "nvfp4" else ():  # The values stay exact in bfloat16.
        stack.row_scales *= torch.randint(1, 5, stack.shape[:2]) / 2
    return ids, stacks, [x, weights, *rest]


def layer(module, routing, stacks, activation=None):
    def run(x, weights, b_up, b_down, add):
        own = (
            [reference.dequantize(w, w.dtype).double() for w in stacks]
            if module is reference
            else stacks
        )
        extras = dict(b_up=b_up, b_down=b_down, add=add)
        return module.expert_mlp(x, routing, weights, *own, activation or Activation(), **extras)

    return run


@pytest.mark.parametrize("tokens", [0, 2, 15, 40, 500])
@pytest.mark.parametrize(
    ("format", "block", "dtype", "hidden", "width", "layout"),
    [
        ("fp8", None, BF16, 320, 192, "halves"),
        ("fp8", (1, 4000), torch.float16, 96, 1056, "interleaved"),
        ("fp8", (5, 7), torch.float32, 50, 21, "halves"),
        ("mxfp4", None, BF16, 4192, 96, "interleaved"),
        ("mxfp4", None, torch.float16, 70, 38, "halves"),
        ("int4", None, BF16, 224, 160, "ungated"),
        ("int4", (1, 128), torch.float16, 320, 128, "halves"),
        ("int4", (1, 64), torch.float32, 128, 64, "halves"),
        ("nvfp4", None, BF16, 4192, 96, "interleaved"),
        ("nvfp4", None, torch.float16, 224, 160, "halves"),
        ("nvfp4", None, torch.float32, 70, 48, "ungated"),
        ("int8", None, BF16, 320, 192, "halves"),
        ("int8", (1, 4000), torch.float16, 96, 160, "interleaved"),
    ],
)
def test_it_is_the_unpacked_layer(device, tokens, format, block, dtype, hidden, width, layout):
    sizes = dict(hidden=hidden, width=width, gated=layout != "ungated")
    ids, stacks, tensors = packed_problem(format, tokens, dtype, block, **sizes)
    ours, twin = (
        layer(module, ids, stacks, Activation(layout=layout)) for module in (ty, reference)
    )
    assert_matches(ours, twin, *tensors, compare=partial(assert_layer_close, dtype=dtype))
    assert_layer_close(ours(*tensors), twin(*(t.double() for t in tensors)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_has_the_same_bits_in_a_batch_large_enough_to_be_unpacked(device, format):
    ids, stacks, tensors = packed_problem(format, 9000, hidden=128, width=64, experts=21)
    a, b = torch.randn(21, 4, 128, dtype=BF16), torch.randn(21, 128, 4, dtype=BF16) / 16

    def results(count):
        x, weights = (t[:count].detach().requires_grad_() for t in tensors[:2])
        extras = dict(b_up=tensors[2], b_down=tensors[3], lora_up=ty.LoRA(a, b))
        y = ty.expert_mlp(x, ty.plan(ids[:count], 21), weights, *stacks, **extras)
        return [t[:7] for t in (y, *torch.autograd.grad(y, (x, weights), x.detach()))]

    assert_all_equal(results(9000), results(7))


def test_it_compiles_and_takes_the_dtype_of_autocast(device):
    ids, stacks, tensors = packed_problem("int4", 70, torch.float32)
    run, x = layer(ty, ids, stacks), tensors[0].requires_grad_()
    torch.compiler.reset()
    outputs = [f(*tensors) for f in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))]
    assert_all_equal(*([y, *torch.autograd.grad(y.sum(), x)] for y in outputs))
    with torch.autocast(device, BF16):
        narrow = run(*tensors)
    assert narrow.dtype == torch.float32 and not torch.equal(narrow, outputs[0])
    assert_layer_close(narrow, outputs[0].double(), BF16)


def test_misuse_is_named():
    x, ids, weights = torch.randn(3, 32), random_ids(3, 4, 2), torch.rand(3, 2)
    w_up, w_down = (ty.quantize(torch.randn(4, rows, 32), "int4") for rows in (64, 32))
    with pytest.raises(ValueError, match="w_down is a transposed QuantizedWeight"):
        ty.expert_mlp(x, ids, weights, w_up, w_down.mT)
    with pytest.raises(ValueError, match="w_up is packed, so the dtype must be"):
        ty.expert_mlp(x.double(), ids, weights, w_up, w_down)
    with pytest.raises(ValueError, match="w_down"):
        ty.expert_mlp(x, ids, weights, w_up, w_up)
