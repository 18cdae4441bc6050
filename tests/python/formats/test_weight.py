"""QuantizedWeight as a tensor, what its codes mean, and quantize."""

import copy
import io

import pytest
import torch

import tokenyard as ty
from helpers import FLOATS, FORMATS, assert_all_equal, parts
from tokenyard import QuantizedWeight, reference

BYTES = torch.arange(256, dtype=torch.uint8)


def assert_same_values(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_fp8_code_means_what_it_does_to_torch(device, dtype):
    codes = BYTES.to(device).view(torch.float8_e4m3fn).repeat(1, 256, 1)
    exponents = BYTES.to(device).view(torch.float8_e8m0fnu).view(1, 256, 1)
    for scales in exponents, torch.randn(1, 256, 1), torch.randn(1, 256, 1).half():
        got = QuantizedWeight("fp8", codes, scales, block=(1, 256)).dequantize(dtype)
        assert_same_values(got, (codes.float() * scales.float()).to(dtype))


def test_every_mxfp4_code_and_scale_means_what_it_does_to_torchao(device):
    kernels = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    with torch.device("cpu"):
        values = kernels.f4_unpacked_to_f32(kernels.unpack_uint4(BYTES))
    expected = values * BYTES.view(torch.float8_e8m0fnu).float()[:, None]
    scales = BYTES.to(device).view(1, 256, 1).expand(1, 256, 16)
    weight = QuantizedWeight("mxfp4", BYTES.to(device).repeat(1, 256, 1), scales)
    assert_same_values(weight.dequantize(torch.float32)[0], expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_nvfp4_code_and_scale_means_what_it_does_to_torchao(device, dtype):
    kernels = pytest.importorskip("torchao.prototype.mx_formats.kernels")
    with torch.device("cpu"):
        values, row_scales = (
            kernels.f4_unpacked_to_f32(kernels.unpack_uint4(BYTES)),
            torch.rand(1, 256),
        )
        scales = torch.stack([BYTES.roll(i) for i in range(32)], 1).view(torch.float8_e4m3fn)
    expected = values * (scales.float() * row_scales.T).repeat_interleave(16, 1)
    weight = QuantizedWeight("nvfp4", BYTES.repeat(1, 256, 1), scales[None], row_scales=row_scales)
    assert_same_values(weight.to(device).dequantize(dtype)[0], expected.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_int8_code_means_what_it_does_to_torch(device, dtype):
    codes = BYTES.to(device).view(torch.int8).repeat(1, 9, 1)
    for scales in (torch.randn(1, 9, 1).to(own) for own in FLOATS):
        got = QuantizedWeight("int8", codes, scales, block=(1, 256)).dequantize(dtype)
        assert_same_values(got, (codes.float() * scales.float()).to(dtype))


def test_every_int4_code_and_zero_means_what_it_does_to_compressed_tensors(device):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    with torch.device("cpu"):
        codes, scales = BYTES.repeat(16, 1), torch.randn(16, 16)
        zeros = torch.arange(16, dtype=torch.uint8)[:, None].repeat(1, 16)
        signed = helpers.unpack_from_int32(codes.view(torch.int32), 4, torch.Size([16, 512]))
        scheme = QuantizationArgs(num_bits=4, symmetric=False, group_size=32)
        expected = dequantize(signed, scales, zeros.to(torch.int8) - 8, scheme)
    weight = QuantizedWeight("int4", codes[None], scales[None], zeros[None]).to(device)
    assert_same_values(weight.dequantize(torch.float32)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("format", "block"),
    [*((f, None) for f in FORMATS), ("fp8", (1, 330)), ("fp8", (7, 50)), ("int4", (1, 128))],
)
def test_quantize_gives_the_references_bytes(device, format, block, dtype):
    weight = (torch.randn(3, 140, 330) * torch.logspace(-6, 3, 140)[:, None]).to(dtype)
    weight[1, :130], weight[2, 5] = 0, weight[2, 5].abs()
    ours, twin = (module.quantize(weight, format, block=block) for module in (ty, reference))
    assert_all_equal(parts(ours), parts(twin))
    assert_all_equal(
        parts(ty.quantize(weight.mT.contiguous().mT, format, block=block)), parts(ours)
    )
    assert torch.equal(ours.dequantize(), reference.dequantize(ours, dtype))


@pytest.mark.parametrize(
    ("format", "error"),
    [("fp8", 0.028), ("mxfp4", 0.115), ("int4", 0.083), ("nvfp4", 0.095), ("int8", 0.0065)],
)
def test_the_error_on_normal_values_is_as_documented(format, error):
    weight = torch.randn(2, 256, 512)
    measured = (ty.quantize(weight, format).dequantize() - weight).norm() / weight.norm()
    assert measured == pytest.approx(error, rel=0.07)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_quantize_names_the_expert_that_is_not_finite(device, format, value):
    weight = torch.randn(3, 4, 64)
    weight[2, 1, 40] = value
    with pytest.raises(ValueError, match="expert 2 of weight holds NaN or infinity"):
        ty.quantize(weight, format)


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_a_parameter_that_moves_copies_and_saves(device, format):
    def holder(seed):
        torch.manual_seed(seed)
        weight = ty.quantize(torch.randn(4, 8, 64, device="cpu"), format)
        return torch.nn.ParameterDict({"w": torch.nn.Parameter(weight, requires_grad=False)})

    expected, file = parts(holder(0)["w"].to(device)), io.BytesIO()
    moved = holder(0).to(device, torch.float16)
    assert (moved["w"].dtype, moved["w"].codes.device.type) == (torch.float16, device)
    torch.save(moved.state_dict(), file)
    loaded = holder(1).to(device)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for module in moved, copy.deepcopy(moved), loaded:
        assert_all_equal(parts(module["w"]), expected)
    assert torch.equal(moved["w"][1:3].mT.dequantize(), moved["w"].dequantize()[1:3].mT)


@pytest.mark.parametrize("made_inside", [False, True])
def test_it_moves_and_has_views_under_inference_mode(device, made_inside):
    with torch.inference_mode(made_inside):
        weight = ty.quantize(torch.randn(4, 8, 64, device="cpu"), "int4")
        module = torch.nn.ParameterDict({"w": torch.nn.Parameter(weight, requires_grad=False)})
    expected = weight.dequantize().to(device)[1:3].mT
    with torch.inference_mode():
        moved = module.to(device).to(device)["w"]
        for view in moved[1:3].mT, moved.detach().transpose(1, 2).narrow(0, 1, 2):
            assert torch.equal(view.dequantize(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format", FORMATS)
def test_the_largest_values_stay_finite(device, format, dtype):
    weight = (torch.finfo(dtype).max * (2 * torch.rand(2, 40, 64) - 1)).to(dtype)
    weight[:, ::2, 0] = torch.finfo(dtype).max
    packed = ty.quantize(weight, format)
    gap = 0.34 if format == "nvfp4" else 0.26  # This lies between the two largest codes.
    assert (packed.dequantize().double() - weight).abs().max() <= gap * torch.finfo(dtype).max
    assert_all_equal(parts(packed), parts(reference.quantize(weight, format)))


def test_sharing_and_assigning_data_reach_its_parts():
    weight, other = (ty.quantize(torch.randn(2, 8, 32), name) for name in ("int4", "mxfp4"))
    module = torch.nn.ParameterList([torch.nn.Parameter(weight, False)])
    assert not weight.is_shared()
    assert module.share_memory()[0].is_shared() and module[0].zeros.is_shared()
    module[0].data = other
    assert torch.equal(module[0].dequantize(), other.dequantize())
    with pytest.raises(TypeError, match="another kind of tensor's data"):
        weight.data = other.dequantize()


def test_codes_stay_where_they_lie():
    codes = torch.zeros(2, 9, 48, dtype=torch.uint8)[:, :8, :32]
    assert QuantizedWeight("int4", codes, torch.ones(2, 8, 2)).codes.data_ptr() == codes.data_ptr()


def test_nothing_unpacks_it_unawares():
    weight = ty.quantize(torch.randn(2, 8, 32), "int4")
    for use in (
        torch.neg,
        (lambda w: torch.bmm(w, torch.ones(2, 32, 1))),
        (lambda w: w[:, 1:]),
        torch.sum,
        (lambda w: w + 1),
        (lambda w: torch.ones(2, 8, 32) + w),
        (lambda w: w @ torch.ones(32)),
    ):
        with pytest.raises(TypeError, match=r"\.dequantize\(dtype\)"):
            use(weight)


def test_the_advice_fits_the_caller():
    weight = ty.quantize(torch.randn(2, 8, 32), "int4")
    for use, advice in (
        (lambda w: torch.bmm(w, torch.ones(2, 32, 1)), "hf.patch"),
        (lambda w: w[0], "hf.patch"),
        (torch.nn.init.normal_, "It is frozen"),
        (lambda w: w.chunk(2, 1), "only between experts"),
    ):
        with pytest.raises(TypeError, match=advice):
            use(weight)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_pinning_reaches_its_parts(format):
    weight = ty.quantize(torch.randn(4, 8, 64, device="cpu"), format)
    pinned = weight.pin_memory()
    assert pinned.is_pinned() and pinned.scales.is_pinned() and not weight.is_pinned()
    assert_all_equal(parts(pinned.to("cuda", non_blocking=True)), parts(weight.cuda()))


def test_bad_parts_are_named():
    codes, scales = torch.zeros(2, 8, 32, dtype=torch.uint8), torch.ones(2, 8, 2)
    for words, call in {
        "format is 'nf4'": lambda: QuantizedWeight("nf4", codes, scales),
        "row_scales were given, but int4": lambda: QuantizedWeight(
            "int4", codes, scales, row_scales=scales
        ),
        r"row_scales has shape \[2, 8, 2\]": lambda: QuantizedWeight(
            "nvfp4", codes, torch.ones(2, 8, 4).byte(), row_scales=scales
        ),
        "codes has dtype torch.uint8, but fp8": lambda: QuantizedWeight("fp8", codes, scales),
        "scales has dtype torch.float32, but mxfp4": lambda: QuantizedWeight(
            "mxfp4", codes, scales
        ),
        r"scales has shape \[2, 8, 2\]": lambda: QuantizedWeight(
            "int4", codes, scales, block=(1, 64)
        ),
        "zeros holds 16": lambda: QuantizedWeight("int4", codes, scales, (16 * scales).byte()),
        "mxfp4 has none": lambda: QuantizedWeight("mxfp4", codes, scales.byte(), scales.byte()),
        "would split a byte": lambda: ty.quantize(scales, "int4", block=(1, 3)),
        "even number of inputs": lambda: ty.quantize(torch.ones(1, 2, 3), "mxfp4"),
        "packed already": lambda: ty.quantize(ty.quantize(scales, "fp8"), "int4"),
    }.items():
        with pytest.raises((ValueError, TypeError), match=words):
            call()
