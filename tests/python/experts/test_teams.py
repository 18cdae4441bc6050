"""Streaming packed weights for batches in which many slots share an expert."""

import pytest
import torch

import tokenyard as ty
from helpers import FORMATS, assert_all_equal, assert_layer_close, random_ids
from test_packed import layer, packed_problem
from tokenyard import Activation, QuantizedWeight, reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
BF16 = torch.bfloat16
# So many experts fill a GPU with wide teams from one slot each.
MANY = 72


def assert_right(ids, stacks, tensors, activation=None):
    expected = layer(reference, ids, stacks, activation)(*(t.double() for t in tensors))
    assert_layer_close(layer(ty, ids, stacks, activation)(*tensors), expected)


@pytest.mark.parametrize(("experts", "tokens"), [(MANY, 24), (MANY, 900), (8, 60), (5, 160)])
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
    ],
)
def test_sizes_and_layouts(experts, tokens, layout, format, block, dtype, hidden, width):
    sizes = dict(hidden=hidden, width=width, gated=layout != "ungated")
    ids, stacks, tensors = packed_problem(format, tokens, dtype, block, experts=experts, **sizes)
    activation = Activation("silu", layout, alpha=1.702, limit=1.5, up_offset=1.0)
    assert_right(ids, stacks, tensors, activation)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_decoded_as_dequantize_does(format, dtype):
    """The first weight is an identity matrix, so each token picks a column of the second."""
    size = 64
    codes = torch.arange(256).byte().repeat(size * size // (256 if format == "fp8" else 512))
    if format == "fp8":
        codes = codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn)
    scales = torch.randint(-3, 3, (1, size, 2))
    scales = (scales + 127).byte() if format == "mxfp4" else 2.0**scales
    zeros = torch.randint(16, scales.shape).byte() if format == "int4" else None
    w_down = QuantizedWeight(format, codes.view(1, size, -1), scales, zeros, block=(1, 32))
    eye, ids = torch.eye(size, dtype=dtype), torch.zeros(size, 1, dtype=torch.int32)
    w_up = ty.quantize(eye[None], "mxfp4")
    y = ty.expert_mlp(eye, ids, torch.ones(size, 1), w_up, w_down, Activation("relu", "ungated"))
    assert torch.equal(y.T, w_down.dequantize(dtype)[0])


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_depends_on_neither_its_place_nor_its_neighbours(format):
    _, stacks, (x, weights, *_) = packed_problem(format, 700, hidden=416, width=160, experts=MANY)
    ids, kept = random_ids(700, 9, 3), torch.randperm(700)[:500]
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
