"""`explain` reports the kernels that a call takes."""

import pytest
import torch

import tokenyard as ty
from helpers import streams
from test_layer import problem


def launches(*arguments, **options):
    """Gives the name before the colon of each line but the first."""
    return [line.split(":")[0] for line in ty.explain(*arguments, **options).splitlines()[1:]]


def test_it_has_a_line_for_each_launch(device):
    ids, (x, weights, w_up, w_down, *_) = problem(200, torch.bfloat16)
    assert launches(x[:1], ids[:1], weights[:1], w_up, w_down) == ["up", "down", "combine"]
    forward = ["plan", "schedule", "up", "down", "combine"]
    assert launches(x, ids, weights, w_up, w_down) == forward
    assert launches(x, ty.plan(ids, 8), weights, w_up, w_down) == forward[1:]
    both = launches(x.requires_grad_(), ids, weights, w_up, w_down)
    assert both == [*forward, "The backward pass follows.", "schedule", "dA", "dX", "combine"]
    both = launches(x, ids, weights, w_up.requires_grad_(), w_down)
    assert both.count("weight's gradient") == 1


def test_it_says_what_rules_out_streaming(device):
    ids, (x, weights, w_up, w_down, *_) = problem(1)
    many = x.expand(99, -1), ids.expand(99, -1), weights.expand(99, -1)
    for reason, arguments in {
        "too many slots": (*many, w_up, w_down),
        "a plan was given": (x, ty.plan(ids, 8), weights, w_up, w_down),
        "a gradient is wanted": (x.detach().requires_grad_(), ids, weights, w_up, w_down),
        "float64": (x.double(), ids, weights, w_up.double(), w_down.double()),
        "is a function": (x, ids, weights, w_up, w_down, lambda pre: pre[:, :32]),
    }.items():
        assert reason in ty.explain(*arguments) and not streams(*arguments)
    with torch.no_grad():
        assert streams(x.requires_grad_(), ids, weights, w_up, w_down)


def test_irregular_codes_are_dequantised_for_a_dense_gemm(device):
    ids, (x, weights, w_up, w_down, *_) = problem(300, torch.bfloat16)
    regular, odd = ty.quantize(w_up, "int4"), ty.quantize(w_up, "int4", block=(1, 6))
    assert "dequantise" not in ty.explain(x, ids, weights, regular, w_down)
    assert "dequantise" in ty.explain(x, ids, weights, odd, w_down)


def test_it_needs_no_memory_for_a_batch_that_would_not_fit(device):
    ids, (x, weights, w_up, w_down, *_) = problem(1, hidden=4096)
    huge = (t.expand(2**24, -1) for t in (x, ids, weights))
    assert "too many slots" in ty.explain(*huge, w_up, w_down)


def test_it_checks_as_expert_mlp_does():
    ids, (x, weights, w_up, w_down, *_) = problem(2)
    for arguments in (
        (x, ids, weights, w_up, w_down[:, :8]),
        (x.half(), ids, weights, w_up, w_down),
        (x, ids.float(), weights, w_up, w_down),
        (x, ids, weights, w_up, None),
    ):
        with pytest.raises((TypeError, ValueError)) as expected:
            ty.expert_mlp(*arguments)
        with pytest.raises(expected.type) as got:
            ty.explain(*arguments)
        assert str(got.value) == str(expected.value)
