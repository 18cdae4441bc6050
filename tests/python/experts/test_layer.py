from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tokenyard as ty
from helpers import FLOATS, assert_all_equal, assert_layer_close, assert_matches, random_ids
from tokenyard import Activation, reference

KINDS = ["silu", "gelu", "gelu_tanh", "relu", "relu2"]


def problem(tokens=70, dtype=torch.float32, hidden=64, width=32, gated=True, experts=8):
    """Ids, and x, weights, w_up, w_down, b_up, b_down and add. Two experts are empty."""
    ids = random_ids(tokens, experts - 2, 3) + 1
    ids[1::5, 0], ids[2::7, 1] = -1, experts
    up = width * (2 if gated else 1)
    tensors = [
        torch.randn(tokens, hidden),
        torch.rand(tokens, 3),
        torch.randn(experts, up, hidden) / hidden**0.5,
        torch.randn(experts, hidden, width) / width**0.5,
        torch.randn(experts, up),
        torch.randn(experts, hidden),
        torch.randn(tokens, hidden),
    ]
    return ids, [t.to(dtype) for t in tensors]


def layer(module, routing, activation=None):
    def run(x, weights, w_up, w_down, b_up=None, b_down=None, add=None):
        extras = {"b_up": b_up, "b_down": b_down, "add": add}
        return module.expert_mlp(
            x, routing, weights, w_up, w_down, activation or Activation(), **extras
        )

    return run


def assert_right(routing, tensors, activation=None):
    ours, twin = layer(ty, routing, activation), layer(reference, routing, activation)
    assert_matches(
        ours, twin, *tensors, compare=partial(assert_layer_close, dtype=tensors[0].dtype)
    )
    assert_layer_close(ours(*tensors), twin(*(t.double() for t in tensors)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["halves", "interleaved", "ungated"])
@pytest.mark.parametrize(("tokens", "width"), [(2, 11), (70, 1032)])
def test_every_activation(device, kind, layout, tokens, width):
    ids, tensors = problem(tokens, width=width, gated=layout != "ungated")
    assert_right(ids, tensors, Activation(kind, layout, alpha=1.702, limit=1.5, up_offset=1.0))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(0, 64, 32), (1, 64, 32), (70, 65, 11), (300, 328, 264)]
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.each_gemm
def test_dtypes_sizes_and_weight_layouts(device, dtype, tokens, hidden, width, transposed):
    ids, tensors = problem(tokens, dtype, hidden, width)
    if transposed:
        tensors[2:4] = [t.mT.contiguous().mT for t in tensors[2:4]]
    assert_right(ids, tensors)
    assert_right(ids, tensors[:4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.each_gemm
def test_ready_plans_and_callables(device, dtype):
    ids, tensors = problem(dtype=dtype)
    assert_right(ty.plan(ids, 8, capacity=20, align=8), tensors)
    assert_right(ids, tensors, lambda pre: pre[:, :32].cos() + pre[:, 32:])
    tensors[1] = torch.rand(70, 8)
    assert_right(ty.plan_from_mask(tensors[1] > 0.7, 250), tensors)


def test_thousands_of_experts(device):
    ids, tensors = problem(900, torch.bfloat16, 16, 8, experts=2100)
    assert_right(ids, tensors[:4])


@pytest.mark.parametrize("wanted", range(7))
def test_one_gradient_alone_is_the_same(device, wanted):
    ids, tensors = problem()
    leaves = [t.clone().requires_grad_() for t in tensors]
    expected = torch.autograd.grad(layer(ty, ids)(*leaves).sum(), leaves[wanted])
    tensors[wanted].requires_grad_()
    assert_all_equal(torch.autograd.grad(layer(ty, ids)(*tensors).sum(), tensors[wanted]), expected)


@pytest.mark.parametrize(
    ("wanted", "ups", "downs"),
    [([], 1, 1), ([0], 2, 2), ([3], 1, 2), ([5], 1, 1), ([0, 1, 2, 3], 3, 3)],
)
def test_each_pass_is_one_operator_and_frozen_inputs_cost_no_flops(wanted, ups, downs):
    ids, tensors = problem()
    leaves = [tensors[place].requires_grad_() for place in wanted]
    with FlopCounterMode(display=False) as counter:
        out = layer(ty, ids)(*tensors)
        if leaves:
            torch.autograd.grad(out, leaves, out)
    assert len(counter.get_flop_counts()["Global"]) == 1 + bool(leaves)
    assert counter.get_total_flops() == 2 * ids.numel() * 64 * 32 * (2 * ups + downs)


def test_saves_only_its_inputs_the_plan_and_the_pre_activation(device):
    ids, tensors = problem(512, hidden=256, width=16)
    inputs, saved = [t.requires_grad_() for t in tensors[:4]], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        layer(ty, ids)(*inputs)
    assert sum(saved) - sum(t.nbytes for t in inputs) == 4 * (512 * 3 * (32 + 2) + 9)


def test_leading_dimensions_and_checkpointing(device):
    ids, (x, w, *experts, add) = problem()
    expected = layer(ty, ids)(x.requires_grad_(), w, *experts, add)
    nested = [t.view(7, 10, -1) for t in (x, w, add, ids)]
    for routing, weights in (ids, w), (nested[3], nested[1]):
        out = checkpoint(
            layer(ty, routing), nested[0], weights, *experts, nested[2], use_reentrant=False
        )
        assert torch.equal(out, expected.view(7, 10, -1))
        assert_all_equal(
            torch.autograd.grad(out.sum(), x),
            torch.autograd.grad(expected.sum(), x, retain_graph=True),
        )


@pytest.mark.each_gemm
def test_an_exported_layer_keeps_its_gradients():
    ids, tensors = problem(5)

    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return layer(ty, ids)(*tensors)

    exported = torch.export.export(Layer(), tuple(tensors)).module()
    assert_matches(exported, layer(reference, ids), *tensors, compare=assert_layer_close)


@pytest.mark.parametrize("tokens", [5, 70])
def test_forward_mode_raises(tokens):
    ids, (x, *rest) = problem(tokens)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: layer(ty, ids)(x, *rest), (x,), (x,))


@pytest.mark.parametrize("name", ["expert_mlp", "grouped_linear"])
def test_a_second_derivative_through_torch_func_raises(name):
    ids, (x, weights, w_up, w_down, *_) = problem()
    p = ty.plan(ids, 8)

    def loss(x, w_up):
        if name == "expert_mlp":
            return ty.expert_mlp(x, ids, weights, w_up, w_down).square().sum()
        return ty.grouped_linear(ty.dispatch(x, p), w_up, p).square().sum()

    with pytest.raises(NotImplementedError, match="no derivative"):
        torch.func.grad(lambda w_up: torch.func.grad(loss)(x, w_up).square().sum())(w_up)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_transposed_weights_the_same_bits_with_gradients(device, dtype):
    x, plan, weights = torch.randn(300, 768), ty.plan(random_ids(300, 2, 1), 2), torch.rand(300, 1)
    stacks = torch.randn(2, 768, 128).mT / 27, torch.randn(2, 64, 768).mT / 8
    with torch.autocast(device, dtype):
        inferred = ty.expert_mlp(x, plan, weights, *stacks)
        assert torch.equal(ty.expert_mlp(x.requires_grad_(), plan, weights, *stacks), inferred)


def test_autocast_keeps_the_dtypes_and_the_residual(device):
    ids, tensors = problem()

    def run(*args):
        with torch.autocast(device, torch.bfloat16):
            return layer(ty, ids)(*args)

    assert_matches(
        run,
        layer(reference, ids),
        *tensors,
        compare=partial(assert_layer_close, dtype=torch.bfloat16),
    )
    assert torch.equal(run(tensors[0], 0 * tensors[1], *tensors[2:]), tensors[6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.each_gemm
def test_compiles_once_for_all_batch_sizes(device, dtype):
    torch.compiler.reset()

    def step(ids, *tensors):
        return layer(ty, ids)(*tensors)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in 70, 90:
        ids, tensors = problem(tokens, dtype)
        with torch.compiler.set_stance("default" if tokens == 70 else "fail_on_recompile"):
            assert_matches(
                lambda *t, ids=ids: compiled(ids, *t),
                layer(reference, ids),
                *tensors,
                compare=assert_layer_close,
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.each_gemm
def test_grouped_linear(device, dtype):
    ids, (x, _, w_up, _, b_up, *_) = problem(dtype=dtype, hidden=20)
    p = ty.plan(ids, 8, align=4)
    assert_matches(
        lambda x, w, b: ty.grouped_linear(ty.dispatch(x, p), w, p, b),
        lambda x, w, b: reference.grouped_linear(reference.dispatch(x, p), w, p, b),
        *(x, w_up, b_up),
        compare=assert_layer_close,
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("dtype", FLOATS)
def test_both_passes_replay_in_a_graph(dtype):
    def step():
        leaves = [t.detach().requires_grad_() for t in tensors]
        out = layer(ty, ids)(*leaves)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    (ids, tensors), graph = problem(300, dtype), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        results = step()
    ids.copy_(random_ids(300, 4, 3))
    graph.replay()
    assert_all_equal(results, step())
    assert not results[3][4:].any()


@pytest.mark.parametrize(
    ("position", "change", "words"),
    [
        (0, lambda t: t[:, :60], r"x has shape \[\d+, 60\]"),
        (0, lambda t: t[:4], "but routing has"),
        (1, lambda t: t[:, :2], r"weights has shape \[\d+, 2\]"),
        (2, lambda t: t[:, :32], r"w_up has shape \[8, 32, 64\]"),
        (2, lambda t: t.half(), "w_up has dtype torch.float16, but x has torch.float32"),
        (3, lambda t: t[:7], r"w_down has shape \[7, 64, 32\]"),
        (3, lambda t: t.to("meta"), "w_down is on meta"),
        (4, lambda t: t[0], r"b_up has shape \[64\]"),
        (6, lambda t: t.int(), "add has dtype torch.int32"),
    ],
)
@pytest.mark.parametrize("tokens", [5, 70])
def test_misuse_is_named(tokens, position, change, words):
    ids, tensors = problem(tokens)
    tensors[position] = change(tensors[position])
    with pytest.raises(ValueError, match=words):
        layer(ty, ids)(*tensors)


def test_an_unknown_activation_is_named():
    ids, tensors = problem()
    with pytest.raises(ValueError, match="kind is 'tanh'"):
        Activation("tanh")
    with pytest.raises(TypeError, match="activation is of type str"):
        layer(ty, ids, "silu")(*tensors)
