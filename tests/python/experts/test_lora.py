from functools import partial

import pytest
import torch

import tokenyard as ty
from helpers import assert_all_equal, assert_layer_close, assert_matches, layouts, streams
from test_layer import problem
from tokenyard import Activation, LoRA, reference

BF16 = torch.bfloat16


def factors_for(stacks, rank, dtype):
    shapes = [
        shape for e, n, k in (w.shape for w in stacks) for shape in ((e, rank, k), (e, n, rank))
    ]
    return [(torch.randn(shape) / shape[2] ** 0.5).to(dtype) for shape in shapes]


def layer(module, routing, stacks, activation=None):
    def run(x, weights, *factors):
        own = stacks
        if module is reference:
            own = [
                (w.dequantize() if isinstance(w, ty.QuantizedWeight) else w).double()
                for w in stacks
            ]
        adapters = dict(lora_up=LoRA(*factors[:2], 0.5), lora_down=LoRA(*factors[2:], -0.25))
        return module.expert_mlp(x, routing, weights, *own, activation or Activation(), **adapters)

    return run


@pytest.mark.parametrize(("tokens", "rank"), [(0, 4), (2, 16), (300, 3), (60, 72)])
@pytest.mark.parametrize(
    ("dtype", "factor_dtype", "base"),
    [
        (BF16, BF16, "dense"),
        (BF16, torch.float32, "int4"),
        (torch.float16, torch.float32, "transposed"),
        (torch.float32, torch.float32, "fp8"),
    ],
)
def test_it_is_the_layer_with_merged_weights(device, tokens, rank, dtype, factor_dtype, base):
    ids, (x, weights, *stacks) = problem(tokens, dtype, hidden=160, width=96)
    stacks = stacks[:2]
    factors = [t.to(factor_dtype) for t in factors_for(stacks, rank, dtype)]
    if base != "dense":
        stacks = [
            w.mT.contiguous().mT if base == "transposed" else ty.quantize(w, base) for w in stacks
        ]
    ours, twin = (layer(module, ids, stacks) for module in (ty, reference))
    assert_matches(
        ours, twin, x, weights, *factors, compare=partial(assert_layer_close, dtype=dtype)
    )
    assert_layer_close(
        ours(x, weights, *factors), twin(*(t.double() for t in (x, weights, *factors)))
    )


def results(run, *tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    y = run(*leaves)
    return y, *torch.autograd.grad(y, leaves, leaves[0].detach())


def test_strides_and_compiling_change_no_bit(device):
    ids, (x, weights, *stacks) = problem(70, BF16)
    run, factors = layer(ty, ids, stacks[:2]), factors_for(stacks[:2], 8, BF16)
    expected = results(run, x, weights, *factors)
    for others in zip(*map(layouts, factors), strict=True):
        assert_all_equal(results(run, x, weights, *others), expected)
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_all_equal(results(compiled, x, weights, *factors), expected)


@pytest.mark.parametrize("rank", [3, 21])
@pytest.mark.parametrize("factor_dtype", [BF16, torch.float32, torch.float64])
def test_a_streamed_token_depends_on_neither_its_batch_nor_strides(device, rank, factor_dtype):
    """On a GPU, the whole batch takes several rows of `a` at a time, and a lone token takes one."""
    ids, (x, weights, *stacks) = problem(200, BF16, hidden=2120, width=24, experts=300)
    stacks, factors = stacks[:2], factors_for(stacks[:2], rank, factor_dtype)
    assert streams(x, ids, weights, *stacks, lora_up=LoRA(*factors[:2]))
    whole = layer(ty, ids, stacks)(x, weights, *factors)
    exact = layer(reference, ids, stacks)(*(t.double() for t in (x, weights, *factors)))
    assert_layer_close(whole, exact)
    for others in zip(*map(layouts, factors), strict=True):
        assert torch.equal(layer(ty, ids, stacks)(x, weights, *others), whole)
        assert torch.equal(layer(ty, ids[7:8], stacks)(x[7:8], weights[7:8], *others), whole[7:8])


def test_it_works_with_a_function_as_the_activation(device):
    ids, (x, weights, *stacks) = problem(20)
    activation = partial(reference.activate, activation=Activation("gelu"))
    ours, twin = (layer(module, ids, stacks[:2], activation) for module in (ty, reference))
    factors = factors_for(stacks[:2], 2, torch.float32)
    assert_matches(ours, twin, x, weights, *factors, compare=assert_layer_close)


def test_it_saves_nothing_as_wide_as_the_tokens_for_each_row():
    ids, (x, weights, *stacks) = problem(200, hidden=256, width=16)
    leaves, saved = [t.requires_grad_() for t in factors_for(stacks[:2], 8, torch.float32)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(ty, ids, stacks[:2])(x, weights, *leaves)
    assert [t.shape[1] for t in saved if t.dim() == 2 and len(t) == ids.numel()] == [32 + 8]


def test_factors_that_disagree_are_named():
    ids, (x, weights, w_up, w_down, *_) = problem(5)
    a, b, *_ = factors_for([w_up], 4, torch.float32)
    for words, lora in {
        r"lora_up\.b has shape \[8, 64, 3\]": LoRA(a, b[..., :3]),
        r"lora_up\.a has shape": LoRA(a[:7], b),
        r"lora_up\.a has dtype": LoRA(a.int(), b),
        "is on meta": LoRA(a, b.to("meta")),
        r"lora_up\.scale": LoRA(a, b, "1"),
        "lora_up is of type tuple": (a, b),
    }.items():
        with pytest.raises((ValueError, TypeError), match=words):
            ty.expert_mlp(x, ids, weights, w_up, w_down, lora_up=lora)
