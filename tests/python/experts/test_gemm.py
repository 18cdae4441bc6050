"""What a grouped GEMM tends to get wrong: ragged edges, empty experts, NaN and rounding."""

import functools
import os
import resource
import subprocess
import sys

import pytest
import torch
from torch.utils import checkpoint

import tokenyard as ty
from helpers import (
    ROOT,
    assert_all_equal,
    assert_layer_close,
    assert_matches,
    random_ids,
)
from test_layer import assert_right, layer, problem
from tokenyard import reference

HALVES = [torch.bfloat16, torch.float16]


def ids_with_counts(counts):
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[:, None]


def ones_problem(counts, size_k, width):
    """Expert e's matrix is all (e % 7 + 1) / 64, so every result is exact."""
    ids = ids_with_counts(counts)
    values = (torch.arange(len(counts)) % 7 + 1) / 64
    weight = values[:, None, None].repeat(1, width, size_k).bfloat16().requires_grad_()
    rows = torch.ones(len(ids), size_k, dtype=torch.bfloat16, requires_grad=True)
    return rows, weight, ty.plan(ids, len(counts)), values[ids]


@pytest.mark.parametrize(
    ("counts", "size_k", "width"),
    [
        ([1, 127, 129, 63, 65, 3], 64, 64),
        ([320, 64, 192], 1152, 1152),
        ([64, 320], 192, 640),
        ([0, 7, 0, 0, 1, 0], 256, 256),
        ([1], 64, 64),
        ([8, 16, 32], 64, 64),
    ],
    ids=["ragged", "odd tiles", "odd tiles across", "empty experts", "one row", "few tiles"],
)
@pytest.mark.each_gemm
def test_each_row_meets_its_own_expert(device, counts, size_k, width):
    rows, weight, plan, values = ones_problem(counts, size_k, width)
    out = ty.grouped_linear(rows, weight, plan)
    out.backward(torch.ones_like(out))
    assert (out == values * size_k).all() and (rows.grad == values * width).all()
    assert (weight.grad == torch.tensor(counts)[:, None, None]).all()


def test_a_weights_gradient_takes_in_no_other_experts_rows(device):
    rows, weight, plan, _ = ones_problem([3, 5, 3], 64, 64)
    rows.data[:3] = rows.data[8:] = torch.nan
    out = ty.grouped_linear(rows, weight, plan)
    out.backward(rows.detach())
    assert (out[3:8] == 2).all() and (rows.grad[3:8] == 2).all() and (weight.grad[1] == 5).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.each_gemm
def test_nan_stays_with_its_own_expert_and_out_of_skipped_slots(device, dtype, capacity):
    _, tensors = problem(150, dtype)
    ids = torch.tensor([1, 2, 3, -1, 2]).repeat(30)[:, None].expand(-1, 3)
    clean = ids[:, 0] == 2
    for tensor in tensors[:2]:
        tensor[~clean] = torch.nan
    for tensor in tensors[2:6]:
        tensor[torch.arange(8) != 2] = torch.nan
    leaves = [t.requires_grad_() for t in tensors[:6]]
    out = layer(ty, ty.plan(ids, 8, capacity=capacity))(*leaves)
    grads = torch.autograd.grad(out, leaves, leaves[0].detach())
    assert all(t[clean].isfinite().all() and not t[3::5].any() for t in (out, *grads[:2]))
    assert all(t[2].isfinite().all() and not t[4:].any() and not t[0].any() for t in grads[2:])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_with_a_plan_a_token_has_the_same_bits_in_any_batch_and_mode(device, dtype):
    ids, (x, weights, *experts, _) = problem(700, dtype, 328, 136)

    def run(count):
        return layer(ty, ty.plan(ids[:count], 8))(x[:count], weights[:count], *experts)

    x.requires_grad_()
    trained = run(700)
    with torch.no_grad():
        assert all(torch.equal(run(count), trained[:count]) for count in (1, 40, 700))


@pytest.mark.gpu
@pytest.mark.each_gemm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("hidden", "width"), [(1021, 520), (1024, 515), (1023, 516), (75, 3)])
def test_rows_that_are_no_multiple_of_16_bytes_are_padded(gpu, dtype, hidden, width):
    ids, (*tensors, _) = problem(300, dtype, hidden, width)
    if dtype == torch.bfloat16:
        assert "pad the rows" in ty.explain(tensors[0], ids, *tensors[1:4])
    flipped = [t.mT.contiguous().mT if t.dim() == 3 else t for t in tensors]
    for each in tensors, flipped:
        assert_matches(layer(ty, ids), layer(ty.reference, ids), *each, compare=assert_layer_close)
    few = ty.plan(ids, 8, capacity=9)
    assert_matches(layer(ty, few), layer(ty.reference, few), *tensors, compare=assert_layer_close)


def test_the_thread_count_changes_no_bit():
    ids, tensors = problem(300, torch.bfloat16, 200, 136)
    leaves, results, before = [t.requires_grad_() for t in tensors], [], torch.get_num_threads()
    for threads in 1, 3:
        torch.set_num_threads(threads)
        out = layer(ty, ids)(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, out)])
    torch.set_num_threads(before)
    assert_all_equal(*results)


@pytest.mark.parametrize("tokens", [1, 64])
def test_float16_is_weighted_before_it_is_rounded(device, tokens):
    """The expert's result is 2^17, and so is the activation's gradient."""
    w_up = torch.cat([torch.full((1, 8, 8), 4.0), torch.ones(1, 8, 8)], 1).half()
    x, ids = torch.ones(tokens, 8).half(), torch.zeros(tokens, 1).int()
    rest = w_up, torch.full((1, 8, 8), 64.0).half()
    assert (ty.expert_mlp(x, ids, torch.full((tokens, 1), 2**-4), *rest) == 2**13).all()
    out = ty.expert_mlp(x.requires_grad_(), ids, torch.full((tokens, 1), 2**-14), *rest)
    out.backward(torch.full_like(out, 256))
    assert (x.grad == 4096).all()


@pytest.mark.parametrize(("tokens", "choices", "hidden"), [(5, 0, 64), (0, 3, 64), (5, 3, 0)])
def test_nothing_to_compute_gives_zero_gradients(device, tokens, choices, hidden):
    ids, (x, weights, w_up, w_down, b_up, b_down, _) = problem(tokens)
    x, w_up, w_down, b_down = (
        x[:, :hidden],
        w_up[..., :hidden],
        w_down[:, :hidden],
        b_down[:, :hidden],
    )
    leaves = [t.requires_grad_() for t in (x, weights[:, :choices], w_up, w_down, b_up, b_down)]
    out = layer(ty, ids[:, :choices])(*leaves)
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), leaves)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.each_gemm
def test_views_of_every_kind(device, dtype):
    ids, tensors = problem(dtype=dtype)
    changes = [
        lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        lambda t: t[:1].expand(t.shape),
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    ]
    for change in changes:
        assert_right(ids, [change(t) for t in tensors])


def test_selective_checkpointing_may_save_the_layer():
    def policy(ctx, op, *args, **kwargs):
        seen.append((op.name(), ctx.is_recompute))
        kinds = checkpoint.CheckpointPolicy
        return kinds.MUST_SAVE if "expert_mlp" in op.name() else kinds.PREFER_RECOMPUTE

    (ids, (x, *rest)), seen = problem(), []
    context = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    run = layer(ty, ids)
    saved = checkpoint.checkpoint(
        run, x.requires_grad_(), *rest, use_reentrant=False, context_fn=context
    )
    assert [name for name, _ in seen if "tokenyard" in name] == ["tokenyard::expert_mlp.bare"]
    assert_all_equal(*(torch.autograd.grad(out.sum(), x) for out in (saved, run(x, *rest))))


def test_running_out_of_memory_is_torchs_error(device):
    """It limits the address space, as some systems promise any amount."""
    ids = torch.zeros(2**16, 1).int()
    wide = torch.empty(1, 2**26, 1), torch.empty(1, 1, 2**25)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**42, before[1]))
    try:
        with pytest.raises(torch.OutOfMemoryError):
            ty.expert_mlp(torch.ones(2**16, 1), ids, ids.float(), *wide)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("tokens", [2, 40])
def test_torchaos_float8_weights_run_their_own_product(tokens):
    quantization = pytest.importorskip("torchao.quantization")
    ids, (x, weights, *experts, _, _, _) = problem(tokens, torch.bfloat16)
    packed = [
        quantization.Float8Tensor.from_hp(t, granularity=quantization.PerRow()) for t in experts
    ]
    exact = (t.double() for t in (x, weights, *(t.dequantize() for t in packed)))
    assert_layer_close(layer(ty, ids)(x, weights, *packed), layer(reference, ids)(*exact))
    with pytest.raises(ValueError, match=r"w_up has shape \[8, 64, 64\], but the layout 'ungated'"):
        layer(ty, ids, ty.Activation(layout="ungated"))(x, weights, *packed)


def test_a_subclass_that_trains_through_its_own_product_is_not_skipped():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ != "_grouped_mm":
                return super().__torch_function__(func, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return 2 * func(*args, **kwargs)

    ids, (x, weights, w_up, w_down, *_) = problem()
    w_up.requires_grad_()
    outputs = (
        layer(ty, ids)(x, weights, w, w_down) for w in (w_up.as_subclass(Doubling), 2 * w_up)
    )
    got, expected = ([out, torch.autograd.grad(out.sum(), w_up)[0][1:-1]] for out in outputs)
    for a, b in zip(got, expected, strict=True):
        assert_layer_close(a, b)


def in_another_process(choice, *arguments):
    setting = os.environ | {"TOKENYARD_GEMM": choice}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=setting, cwd=ROOT, capture_output=True, text=True)


def test_an_unknown_override_is_named():
    error = in_another_process("fast", "-c", "import tokenyard").stderr
    assert "ValueError: tokenyard: TOKENYARD_GEMM is 'fast', which is unknown" in error


@pytest.mark.parametrize("choice", ["torch", pytest.param("portable", marks=pytest.mark.gpu)])
def test_the_layer_is_right_under_each_override(choice):
    program = "import tokenyard; print(tokenyard.build_info()['gemm'])"
    assert in_another_process(choice, "-c", program).stdout == f"{choice}\n"
    done = in_another_process(
        choice, "-m", "pytest", "-q", "tests/python/experts", "-m", "each_gemm"
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
class TestOnAGpu:
    @pytest.mark.parametrize("dtype", HALVES)
    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
    def test_many_tiles_for_each_multiprocessor(self, dtype, transposed, layout):
        ids, tensors = problem(4099, dtype, 1096, 840, layout != "ungated", experts=24)
        if transposed:
            tensors[2:4] = [t.mT.contiguous().mT for t in tensors[2:4]]
        assert_right(ids, tensors, ty.Activation("gelu_tanh", layout, up_offset=0.5))

    def test_a_ragged_case_gives_the_same_bits_200_times(self):
        ids, tensors = problem(3001, torch.bfloat16, 1096, 328, experts=40)
        leaves = [t.requires_grad_() for t in tensors]

        def step():
            out = layer(ty, ids)(*leaves)
            return out, *torch.autograd.grad(out, leaves, out)

        first = step()
        assert all(all(map(torch.equal, first, step())) for _ in range(200))

    def test_float32_is_rounded_to_tf32_only_if_torch_allows_it(self, monkeypatch):
        ids, tensors = problem(300, hidden=256)
        exact = layer(reference, ids)(*(t.double() for t in tensors))
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        out = layer(ty, ids)(*tensors)
        assert 1e-5 < (out - exact).norm() / exact.norm() < 9e-4

    def test_more_than_2_to_the_31_elements_in_the_rows(self):
        ids, (x, weights, w_up, w_down, *_) = problem(90000, torch.bfloat16, 8192, 8)
        ids = random_ids(90000, 8, 3)
        whole, last = x.requires_grad_(), x[-50:].detach().requires_grad_()
        out = layer(ty, ids)(whole, weights, w_up, w_down)
        part = layer(ty, ids[-50:])(last, weights[-50:], w_up, w_down)
        out.backward(out), part.backward(part)
        assert_all_equal([out[-50:], whole.grad[-50:]], [part, last.grad])
