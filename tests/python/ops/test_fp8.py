import re

import pytest
import torch
from torch.nn import functional

import tokenyard as ty
from helpers import FLOATS, ROOT, assert_all_equal, layouts, random_ids
from tokenyard import reference


def codes_and_scales(result):
    return result[0].view(torch.uint8), result[1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("hidden", "block"), [(0, 32), (100, 32), (2880, 128), (4200, 128)])
def test_gives_the_references_codes_and_scales(device, dtype, power_of_two, hidden, block):
    x = (torch.randn(3, 7, hidden) * torch.logspace(-7, 3, 7)[:, None]).to(dtype)
    plan = ty.plan(random_ids(21, 8, 3).view(3, 7, 3), 8, capacity=9)
    options = dict(block=block, power_of_two=power_of_two)
    expected = codes_and_scales(reference.dispatch_fp8(x, plan, **options))
    for tokens in [x, *layouts(x)]:
        rows, scales = ty.dispatch_fp8(tokens, plan, **options)
        assert rows.dtype == torch.float8_e4m3fn and scales.stride() == (1, 72)
        assert_all_equal(codes_and_scales((rows, scales)), expected)


def test_takes_a_mask_plan_and_an_empty_batch(device):
    x, plan = torch.randn(40, 256), ty.plan_from_mask(torch.rand(40, 300) < 0.02, 300)
    got, expected = ty.dispatch_fp8(x, plan), reference.dispatch_fp8(x, plan)
    assert_all_equal(codes_and_scales(got), codes_and_scales(expected))
    rows, scales = ty.dispatch_fp8(x[:0], ty.plan(torch.empty(0, 2).int(), 2, capacity=3))
    assert rows.shape == (6, 256) and not rows.float().any() and (scales > 0).all()


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_only_its_block(device, bad, power_of_two):
    x, plan = torch.randn(4, 96).bfloat16(), ty.plan(torch.zeros(4, 1).int(), 1)

    def restored():
        rows, scales = ty.dispatch_fp8(x, plan, block=32, power_of_two=power_of_two)
        return rows.float() * scales.repeat_interleave(32, 1)

    expected = restored()
    x[1, 40], expected[1, 32:64] = bad, torch.nan
    torch.testing.assert_close(restored(), expected, rtol=0, atol=0, equal_nan=True)


def test_compiles_and_has_no_gradient(device):
    compiled = torch.compile(ty.dispatch_fp8, fullgraph=True, dynamic=True, backend="aot_eager")
    x, plan = torch.randn(9, 200, requires_grad=True), ty.plan(random_ids(9, 4, 2), 4)
    got, expected = compiled(x, plan), ty.dispatch_fp8(x, plan)
    assert not any(t.requires_grad for t in (*got, *expected))
    assert_all_equal(codes_and_scales(got), codes_and_scales(expected))


def test_bad_arguments_are_named(device):
    x, plan = torch.zeros(4, 64), ty.plan(random_ids(4, 4, 2), 4)
    with pytest.raises(ValueError, match="block is 64, but must be one of 32, 128"):
        ty.dispatch_fp8(x, plan, block=64)
    with pytest.raises(ValueError, match="dispatch_fp8: x has dtype Int"):
        ty.dispatch_fp8(x.int(), plan)
    with pytest.raises(ValueError, match=r"x has shape \[3, 64\], but the plan has \[4\] tokens"):
        ty.dispatch_fp8(x[:3], plan)


@pytest.mark.gpu
def test_the_gpu_and_the_cpu_give_the_same_codes_for_every_bfloat16():
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x = torch.cat([x, x[torch.randperm(2**16)], torch.randn(2**20).bfloat16()]).view(-1, 1024)
    ids = random_ids(len(x), 16, 4)
    for block in 32, 128:
        on_cpu = ty.dispatch_fp8(x, ty.plan(ids, 16, align=8), block=block)
        on_gpu = ty.dispatch_fp8(x.cuda(), ty.plan(ids.cuda(), 16, align=8), block=block)
        for a, b in zip(codes_and_scales(on_gpu), codes_and_scales(on_cpu), strict=True):
            torch.testing.assert_close(a.cpu(), b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [128, 1024, 1152, 2816])
def test_the_documented_block_scaled_matmul(gpu, hidden):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("PyTorch has this matmul on Hopper alone")
    x, plan = torch.randn(200, hidden).bfloat16(), ty.plan(random_ids(200, 4, 2), 4, align=16)
    rows, scales = ty.dispatch_fp8(x, plan)
    weight = torch.randn(256, hidden).to(torch.float8_e4m3fn)
    weight_scales = torch.rand(2, hidden // 128) + 0.5
    exact = weight.float() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    page = (ROOT / "docs" / "movement.md").read_text()
    names = dict(locals(), torch=torch, F=functional, expert=1)
    exec(re.search(r"^own = slice.*?(?=^```)", page, re.DOTALL | re.MULTILINE)[0], names)
    expected = ty.dispatch(x, plan)[names["own"]].float() @ exact.T
    assert (names["out"] - expected).norm() < 0.04 * expected.norm()
