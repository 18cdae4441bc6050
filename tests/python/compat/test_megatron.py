"""The drop-ins beside the real megatron-core."""

import inspect
import sys

import pytest
import torch

from benchmarks import peers
from helpers import assert_all_equal, assert_close, assert_matches, random_ids
from tokenyard.compat import megatron

T, E, K, H = 37, 8, 3, 24
NAMES = "permute", "unpermute", "sort_chunks_by_idxs"
pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture
def real():
    """Megatron's moe_utils. Whatever install() changes is put back."""
    modules = (
        peers.megatron(),
        __import__("megatron.core.transformer.moe.token_dispatcher", fromlist="_"),
    )
    before = [dict(vars(module)) for module in modules]
    yield modules[0]
    for module, members in zip(modules, before, strict=True):
        vars(module).update(members)


def routing(tokens=T):
    mask = torch.zeros(tokens, E, dtype=torch.bool).scatter_(1, random_ids(tokens, E, K), True)
    return mask, torch.rand(tokens, E)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("num_rows", "drop_and_pad"), [(T * K, False), (E * 12, True), (E * T, True)]
)
def test_permute_and_unpermute_match(real, device, fused, dtype, num_rows, drop_and_pad):
    mask, probs = routing()
    x, rows = torch.randn(T, H).to(dtype), torch.randn(num_rows, H).to(dtype)
    ours, theirs = dict(fused=fused, drop_and_pad=drop_and_pad), dict(drop_and_pad=drop_and_pad)
    got = megatron.permute(x, mask, probs, num_rows, **ours)
    expected = real.permute(x, mask, probs, num_rows, **theirs)
    assert len(got) == len(expected)
    assert_all_equal(got[: 2 if fused else 3], expected[: 2 if fused else 3])
    assert_matches(
        lambda x: megatron.permute(x, mask, None, num_rows, **ours)[0],
        lambda x: real.permute(x, mask, None, num_rows, **theirs)[0],
        x,
    )
    assert_matches(
        lambda probs: megatron.permute(x, mask, probs, num_rows, **ours)[1],
        lambda probs: real.permute(x, mask, probs, num_rows, **theirs)[1],
        probs,
    )
    for weights in [], [probs]:
        assert_matches(
            lambda rows, *w: megatron.unpermute(
                rows, got[2], x.shape, *w, routing_map=mask, **ours
            ),
            lambda rows, *w: real.unpermute(
                rows, expected[2], x.shape, *w, routing_map=mask, **theirs
            ),
            rows,
            *weights,
        )


@pytest.mark.parametrize("fused", [False, True])
def test_sort_chunks_matches(real, device, fused):
    sizes, order = torch.tensor([5, 0, 700, 1, 30]), torch.tensor([3, 2, 4, 1, 0])
    rows, probs = torch.randn(736, H), torch.rand(736)
    for tables in (sizes, order), (sizes.cpu(), order.cpu().int()):
        assert_matches(
            lambda *both, t=tables: torch.column_stack(
                megatron.sort_chunks_by_idxs(both[0], *t, both[1], fused)
            ),
            lambda *both: torch.column_stack(
                real.sort_chunks_by_idxs(both[0], sizes, order, both[1])
            ),
            rows,
            probs,
        )
    assert megatron.sort_chunks_by_idxs(rows, sizes, order, fused=fused)[1] is None


@pytest.mark.parametrize("missing", ["probs", "tokens_per_expert"])
def test_align_size_pads_only_with_probs_and_counts(missing):
    (mask, probs), x = routing(), torch.randn(T, H)
    options = dict(probs=probs, tokens_per_expert=mask.sum(0)) | {missing: None}
    rows, *_ = megatron.permute(x, mask, num_out_tokens=T * K, fused=True, align_size=16, **options)
    assert len(rows) == T * K


def test_align_size_pads_when_fused(device):
    (mask, probs), x = routing(), torch.randn(T, H)
    options = dict(tokens_per_expert=mask.sum(0).cpu(), align_size=16)
    rows, row_probs, indices, pad_offsets, counts = megatron.permute(
        x, mask, probs, T * K, True, **options
    )
    assert torch.equal(counts, (mask.sum(0) + 15) // 16 * 16) and len(rows) == counts.sum()
    out = megatron.unpermute(
        rows * row_probs[:, None], indices, x.shape, fused=True, pad_offsets=pad_offsets
    )
    assert_close(out, x * (probs * mask).sum(1, keepdim=True))
    unfused = megatron.permute(x, mask, probs, T * K, **options)
    assert (
        len(unfused[0]) == T * K
        and unfused[3] is None
        and unfused[4] is options["tokens_per_expert"]
    )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("drop_and_pad", [False, True])
def test_rows_to_spare_are_zero_and_skipped(device, fused, tokens, drop_and_pad):
    mask, probs = routing(tokens)
    x, options = torch.randn(tokens, H), dict(fused=fused, drop_and_pad=drop_and_pad)
    rows, _, indices = megatron.permute(x, mask, None, 4 * E, **options)[:3]
    assert len(rows) == 4 * E and not rows[-1].any()
    rows[-1] = torch.nan
    out = megatron.unpermute(rows, indices, x.shape, probs * mask, mask, **options)
    assert_close(out, x * (probs * mask).sum(1, keepdim=True))


@pytest.mark.parametrize("fused", [False, True])
def test_compiles(fused):
    mask, probs = routing()

    def step(x, probs):
        rows, row_probs, indices = megatron.permute(x, mask, probs, T * K, fused)[:3]
        return megatron.unpermute(rows * row_probs[:, None], indices, x.shape, probs, mask, fused)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, step, torch.randn(T, H), probs)


def test_install_patches_both_modules_and_allows_the_fusion_flag(real):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import token_dispatcher

    for name in NAMES:
        theirs = list(inspect.signature(getattr(real, name)).parameters)
        assert list(inspect.signature(getattr(megatron, name)).parameters)[: len(theirs)] == theirs
    megatron.install()
    megatron.install()
    for name in NAMES:
        assert getattr(real, name) is getattr(token_dispatcher, name) is getattr(megatron, name)
    sizes = dict(
        num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=4, add_bias_linear=False
    )
    assert TransformerConfig(**sizes, moe_permute_fusion=True).moe_permute_fusion


@pytest.mark.parametrize("release", ["0.13.1", "0.22.0rc0", "1.14.0"])
def test_install_refuses_other_releases(real, monkeypatch, release):
    monkeypatch.setattr(sys.modules["megatron.core"], "__version__", release)
    with pytest.raises(RuntimeError, match=rf"is {release}, but tokenyard fits 0\.14 to 0\.21"):
        megatron.install()
    assert real.permute is not megatron.permute


def test_install_refuses_an_unknown_signature(real):
    real.unpermute = lambda permuted_tokens, novelty: None
    with pytest.raises(RuntimeError, match=r"unpermute\(permuted_tokens, novelty\)"):
        megatron.install()
    assert real.permute is not megatron.permute


@pytest.mark.parametrize(("release", "count"), [("0.14.0", 3), ("0.16.1", 3), ("0.17.0", 5)])
def test_permute_has_the_results_of_the_imported_release(real, monkeypatch, release, count):
    monkeypatch.setattr(sys.modules["megatron.core"], "__version__", release)
    assert len(megatron.permute(torch.zeros(T, H), routing()[0])) == count


def test_what_cannot_be_honoured_raises():
    (mask, probs), x, ints = routing(), torch.zeros(T, H), torch.tensor
    rows, _, indices = megatron.permute(x, mask)[:3]
    back = rows, indices, x.shape
    for words, call in {
        "inverse_map is not supported": lambda: megatron.permute(
            x, mask, return_batch_invariant_inverse_map=True
        ),
        "ep_invariant_combine is not": lambda: megatron.unpermute(*back, ep_invariant_combine=True),
        "align_size cannot be combined": lambda: megatron.permute(
            x, mask, mask.float(), 8, True, True, mask.sum(0), align_size=4
        ),
        "pad_offsets needs fused": lambda: megatron.unpermute(*back, pad_offsets=ints([0] * E)),
        "probs needs routing_map": lambda: megatron.unpermute(*back, probs),
        r"restore_shape is \[37, 5\]": lambda: megatron.unpermute(rows, indices, (T, 5)),
        r"probs has shape \[37, 3\]": lambda: megatron.permute(x, mask, probs[:, :3]),
        "must cut up 37 rows": lambda: megatron.sort_chunks_by_idxs(x, ints([1, 2]), ints([0, 1])),
        "name each chunk once": lambda: megatron.sort_chunks_by_idxs(
            x, ints([1, 36]), ints([1, 1])
        ),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
