from bisect import bisect
from pathlib import Path

import pytest
import torch

import tokenyard as ty

ROOT = Path(__file__).parents[2]
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node",
)
DATA = Path(__file__).parent / "data"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FORMATS = ["fp8", "mxfp4", "int4", "nvfp4", "int8"]
EIGHT_BITS = ["fp8", "int8"]
# One rounding, relative to the largest value.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 4e-6, torch.float16: 6e-4, torch.bfloat16: 4.5e-3}
# The roundings on the way through two GEMMs, relative to the result's norm.
LAYER_TOLERANCE = {
    torch.float64: 1e-13,
    torch.float32: 3e-6,
    torch.float16: 9e-4,
    torch.bfloat16: 7e-3,
}


def random_ids(tokens, experts, k):
    """Distinct experts for each token, some of them much busier than others."""
    return (torch.randn(tokens, experts) + torch.randn(experts)).topk(k).indices


def streams(*arguments, **options):
    return "stream" in ty.explain(*arguments, **options)


def most_streamed_tokens(x, ids, weights, *experts):
    def runs_gemms(count):
        return not streams(x[:count], ids[:count], weights[:count], *experts)

    return bisect(range(len(x) + 1), False, key=runs_gemms) - 1


def assert_close(actual, expected, tolerance=None):
    scale = expected.detach().abs().max().item() if expected.numel() else 0
    limit = scale * (tolerance or TOLERANCE[actual.dtype])
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=limit)


def assert_layer_close(actual, expected, dtype=None):
    """A few roundings over the whole and no line far off: a scale of 1.01 or a bad tile fails."""
    limit = LAYER_TOLERANCE[dtype or actual.dtype]
    assert actual.shape == expected.shape
    errors, sizes = (actual.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert errors.norm() <= limit * sizes.norm(), f"off by {errors.norm() / sizes.norm():.2e}"
    assert (errors <= 8 * limit * (sizes + sizes.mean())).all(), "one line is far off"


def assert_all_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_matches(ours, twin, *tensors, compare=assert_close):
    """Compares a result and its gradients with those of `twin` in float64."""
    inputs = [t.detach().requires_grad_() for t in tensors]
    exact = [t.detach().double().requires_grad_() for t in tensors]
    out, expected = ours(*inputs), twin(*exact)
    compare(out, expected)
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, inputs, grad)
    expected_grads = torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True)
    for a, b, source in zip(grads, expected_grads, inputs, strict=True):
        assert a.dtype == source.dtype
        compare(a, b)


def layouts(tensor):
    """The same values with gaps between rows, an odd base address, and reversed strides."""
    flipped = list(range(tensor.dim()))[::-1]
    return [
        torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]],
        torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape),
        tensor.permute(flipped).contiguous().permute(flipped),
    ]


def parts(weight):
    """A QuantizedWeight's tensors, as bytes."""
    tensors = weight.codes, weight.scales, weight.zeros, weight.row_scales
    return [t.contiguous().view(torch.uint8) for t in tensors if t is not None]


def any_codes(format, octets):
    """Bytes as a format's codes, of which none is NaN."""
    if format == "fp8":
        return octets.where(octets % 128 != 127, 0).view(torch.float8_e4m3fn)
    return octets.view(torch.int8) if format == "int8" else octets


def every_code(format, outputs, inputs):
    """A weight that has each code, with scales that keep every value exact in 16 bits."""
    count = outputs * inputs // (1 if format in EIGHT_BITS else 2)
    codes = any_codes(format, (torch.arange(count) * 77 % 256).byte().view(1, outputs, -1))
    block = 1, 16 if format == "nvfp4" else 32
    exponents = torch.randint(-3, 3, (1, outputs, inputs // block[1]))
    scales = (exponents + 127).byte() if format == "mxfp4" else 2.0**exponents
    zeros = torch.randint(16, scales.shape).byte() if format == "int4" else None
    if format != "nvfp4":
        return ty.QuantizedWeight(format, codes, scales, zeros, block=block)
    scales = any_codes("fp8", torch.randint(256, scales.shape).byte())
    row_scales = 2.0 ** torch.randint(-3, 3, (1, outputs))
    return ty.QuantizedWeight(format, codes, scales, row_scales=row_scales)
