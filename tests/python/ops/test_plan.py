import numpy
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from helpers import DEVICES, assert_all_equal, layouts, random_ids


@pytest.mark.parametrize("shape", [(0, 8, 2), (33, 60, 4), (4099, 288, 8), (2050, 1025, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"align": 16}, {"capacity": 0}, {"capacity": 5, "priority": "choice"}], ids=str
)
def test_matches_the_reference(device, shape, options):
    ids = random_ids(*shape)
    ids[::7, 0] = -1
    assert_all_equal(ty.plan(ids, shape[1], **options), ty.reference.plan(ids, shape[1], **options))


@pytest.mark.parametrize("where", DEVICES)
@given(
    tokens=st.lists(st.lists(st.integers(-2, 7), min_size=3, max_size=3), max_size=40),
    capacity=st.none() | st.integers(0, 9),
    align=st.integers(1, 5),
)
def test_is_a_stable_partial_permutation(where, tokens, capacity, align):
    ids = torch.tensor(tokens, dtype=torch.int32, device=where).view(-1, 3)
    plan = ty.plan(ids, 6, capacity=capacity, align=align)
    rows, sources, counts, offsets, demand = (t.flatten().tolist() for t in plan)
    assert {(s, r) for s, r in enumerate(rows) if r != -1} == {
        (s, r) for r, s in enumerate(sources) if s != -1
    }
    for expert in range(6):
        asked = [slot for slot, e in enumerate(ids.flatten().tolist()) if e == expert]
        kept, segment = asked[:capacity], sources[offsets[expert] : offsets[expert + 1]]
        assert segment == kept + [-1] * (len(segment) - len(kept))
        assert (counts[expert], demand[expert], len(segment) % align) == (len(kept), len(asked), 0)
    assert set(sources[offsets[-1] :]) <= {-1}


@pytest.mark.parametrize("capacity", [None, 0, 500])
def test_drops_by_priority(device, capacity):
    ids, priority = random_ids(3000, 16, 4), torch.randint(50, (3000, 4)).float().log() - 1
    options = {
        "capacity": capacity,
        "priority": priority.log().requires_grad_(),
        "align": 8,
    }  # some NaN
    assert_all_equal(ty.plan(ids, 16, **options), ty.reference.plan(ids, 16, **options))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float32])
@pytest.mark.parametrize("shape", [(0, 4), (3, 50, 130), (3000, 8)])
def test_from_a_mask(device, dtype, shape):
    mask, priority = (torch.rand(shape) < 0.1).to(dtype), torch.rand(shape)
    for options in (
        {"num_rows": 9000, "align": 4},
        {"num_rows": 99},
        {"capacity": 9, "priority": priority},
    ):
        assert_all_equal(
            ty.plan_from_mask(mask, **options), ty.reference.plan_from_mask(mask, **options)
        )
    with pytest.raises(ValueError, match="exactly one of num_rows and capacity, but got neither"):
        ty.plan_from_mask(mask)


def test_takes_any_strides_and_leading_dimensions(device):
    ids = torch.randint(6, (3, 5, 2))
    for view in [*layouts(ids), ids[:1].expand(3, 5, 2), ids[0, 0]]:
        assert_all_equal(ty.plan(view, np.int64(6)), ty.reference.plan(view, 6))


def test_check_names_the_first_bad_id_and_allows_the_markers(device):
    ids = torch.tensor([[1, -1], [4, 2**32 + 1], [-7, 0]])
    assert ty.plan(ids[:, 0][:2, None], 4, check=True).rows.tolist() == [[0], [-1]]
    with pytest.raises(IndexError, match=r"^plan: expert_ids\[1, 1\] is 4294967297"):
        ty.plan(ids, 4, check=True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"expert_ids": [[0]]}, TypeError, "expert_ids is of type list"),
        ({"num_experts": 4.0}, TypeError, "num_experts is of type float"),
        ({"num_experts": 2**70}, ValueError, "num_experts is 1180591620717411303424"),
        ({"capacity": -1}, ValueError, "capacity is -1"),
        ({"capacity": 2**30}, ValueError, "the number of rows"),
        ({"align": 0}, ValueError, "align is 0"),
        ({"priority": "best"}, ValueError, "priority is 'best'"),
        ({"expert_ids": torch.tensor(1)}, ValueError, "expert_ids is a scalar"),
        ({"expert_ids": torch.ones(2, 2).short()}, ValueError, "expert_ids has dtype Short"),
        ({"expert_ids": torch.ones(2, 2).int().to_sparse()}, ValueError, "expert_ids is sparse"),
    ],
)
def test_misuse_is_named(options, error, words):
    with pytest.raises(error, match=f"^plan: {words}"):
        ty.plan(**{"expert_ids": torch.zeros(2, 2).int(), "num_experts": 4, **options})


def test_options_from_other_libraries_are_named():
    ids = torch.zeros(4, 2, dtype=torch.int32)
    for capacity in 2.5, torch.tensor(2.5), numpy.array(2.5):
        with pytest.raises(TypeError, match="plan: capacity is of type"):
            ty.plan(ids, 4, capacity=capacity)
    with pytest.raises(TypeError, match="plan: priority is of type ndarray"):
        ty.plan(ids, 4, capacity=1, priority=numpy.ones((4, 2)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16])
def test_too_many_slots_are_refused_before_they_are_copied(dtype):
    """A copy would raise OutOfMemoryError."""
    with pytest.raises(ValueError, match="the number of slots"):
        ty.plan_from_mask(torch.ones((), dtype=dtype).expand(2**30, 2**16), 1)
    with pytest.raises(ValueError, match="the number of slots"):
        ty.plan(torch.ones((), dtype=torch.int32).expand(2**30, 2**16), 4)
