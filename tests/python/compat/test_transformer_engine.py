"""The drop-ins beside TransformerEngine's documented behaviour, and on a GPU its Triton kernels."""

import pytest
import torch

from benchmarks import peers
from helpers import assert_all_equal, assert_close, assert_matches, random_ids
from tokenyard.compat import transformer_engine as te

T, E, K, H = 41, 8, 3, 64


def routing():
    ids = random_ids(T, E, K).int()
    return ids, torch.zeros(T, E, dtype=torch.int32).scatter_(1, ids.long(), 1)


def add_up(rows, tokens, weights):
    return rows.new_zeros(T, H).index_add(0, tokens, rows * weights[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize("num_out_tokens", [-1, T * K, T * K - 20])
def test_permute_sorts_by_expert_and_unpermute_merges(device, dtype, map_type, num_out_tokens):
    ids, mask = routing()
    slots = ids.flatten().argsort(stable=True)[: None if num_out_tokens == -1 else num_out_tokens]
    tokens = slots // K
    routing_map, columns = (ids, slots % K) if map_type == "index" else (mask, ids.flatten()[slots])
    x, rows = torch.randn(T, H).to(dtype), torch.randn(len(slots), H).to(dtype)

    def permute(x):
        return te.moe_permute(x, routing_map, num_out_tokens, map_type=map_type)

    row_id_map = permute(x)[1]
    assert_matches(lambda x: permute(x)[0], lambda x: x[tokens], x)
    assert_matches(
        lambda rows, probs: te.moe_unpermute(rows, row_id_map, probs, x.shape, map_type),
        lambda rows, probs: add_up(rows, tokens, probs[tokens, columns]),
        rows,
        torch.rand(routing_map.shape),
    )
    plain = te.moe_unpermute(rows, row_id_map, map_type=map_type)
    assert_close(plain, add_up(rows.double(), tokens, torch.ones(len(rows))))


def test_an_index_map_skips_negative_ids_and_zeroes_rows_to_spare(device):
    x, ids = torch.tensor([[1.0], [2.0]]), torch.tensor([[9000, -1], [0, 9000]])
    for num_out_tokens, expected in (0, [2, 1, 2, 0]), (5, [2, 1, 2, 0, 0]):
        rows, row_id_map = te.moe_permute(x, ids, num_out_tokens, map_type="index")
        assert rows.flatten().tolist() == expected
        assert te.moe_unpermute(rows + 1, row_id_map, map_type="index").tolist() == [[2], [6]]


@pytest.mark.parametrize("align", [1, 16])
def test_probs_and_padding(device, align):
    mask = routing()[1]
    counts, (experts, tokens) = mask.sum(0), mask.T.nonzero().T
    padded = (counts + align - 1) // align * align
    offsets = (padded - counts).cumsum(0) - (padded - counts)
    places = torch.arange(T * K) + offsets[experts]
    x, probs = torch.randn(T, H), torch.rand(T, E)

    def expected(x, probs):
        live = torch.column_stack([x[tokens], probs[tokens, experts]])
        return x.new_zeros(padded.sum(), H + 1).index_put((places,), live)

    def permute(x, probs):
        return te.moe_permute_and_pad_with_probs(x, probs, mask, counts.cpu(), align)

    assert_matches(lambda *both: torch.column_stack(permute(*both)[:2]), expected, x, probs)
    rows, row_probs, row_id_map, pad_offsets, sizes = permute(x, probs)
    assert_all_equal([sizes, pad_offsets], [padded, offsets if align > 1 else None])
    assert_all_equal(
        te.moe_permute_with_probs(x, probs, mask)[:2], [rows[places], row_probs[places]]
    )
    assert_matches(
        lambda rows, probs: te.moe_unpermute(
            rows, row_id_map, probs=probs, pad_offsets=pad_offsets
        ),
        lambda rows, probs: add_up(rows[places], tokens, probs[tokens, experts]),
        torch.randn_like(rows),
        probs,
    )


def test_bad_arguments_are_named():
    class QuantizedTensor(torch.Tensor):
        pass

    x, probs, mask = torch.zeros(T, H), torch.rand(T, E), routing()[1]
    rows, row_id_map = te.moe_permute(x, mask)
    with pytest.raises(TypeError, match="dequantize it first"):
        te.moe_permute(x.as_subclass(QuantizedTensor), mask)
    for words, call in {
        "map_type is 'hash'": lambda: te.moe_permute(x, mask, map_type="hash"),
        "map_type is None": lambda: te.moe_unpermute(rows, row_id_map, map_type=None),
        "both were given": lambda: te.moe_unpermute(rows, row_id_map, probs, probs=probs),
        "restore_shape is": lambda: te.moe_unpermute(rows, row_id_map, restore_shape=(T + 1, H)),
        "routing_map has shape": lambda: te.moe_permute(x, mask[1:]),
        "tokens_per_expert is": lambda: te.moe_permute_and_pad_with_probs(
            x, probs, mask, mask.sum(0) + 1, 4
        ),
        "align_size is 0": lambda: te.moe_permute_and_pad_with_probs(
            x, probs, mask, mask.sum(0), 0
        ),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


def all_six(library, x, probs, mask):
    """Every function's results, and the gradients of a sum over them."""
    sizes, order = torch.tensor([20, 0, 100, 3]), torch.tensor([2, 3, 1, 0])
    rows, row_id_map = library.moe_permute(x, mask, T * K)
    with_probs = library.moe_permute_with_probs(x, probs, mask, T * K)
    padded = library.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 16)
    results = [
        rows,
        *with_probs[:2],
        *padded[:2],
        library.moe_unpermute(rows.sin(), row_id_map, probs, x.shape),
        library.moe_unpermute(
            padded[0].cos(), padded[2], restore_shape=x.shape, pad_offsets=padded[3]
        ),
        library.moe_sort_chunks_by_index(rows, sizes, order),
        *library.moe_sort_chunks_by_index_with_probs(*with_probs[:2], sizes, order),
    ]
    torch.manual_seed(1)
    grads = torch.autograd.grad(results, (x, probs), [torch.randn_like(r) for r in results])
    return *results, *padded[3:], *grads


@pytest.mark.gpu
def test_agrees_with_the_triton_kernels(gpu):
    inputs = torch.randn(T, H).requires_grad_(), torch.rand(T, E).requires_grad_(), routing()[1]
    ours, theirs = all_six(te, *inputs), all_six(peers.transformer_engine(), *inputs)
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        assert_close(a, b, 1e-5)


@pytest.mark.gpu
def test_stated_sizes_need_no_sync(gpu):
    (ids, mask), x, probs = routing(), torch.randn(T, H), torch.rand(T, E)
    tables = torch.tensor([T, 2 * T]), torch.tensor([1, 0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows, row_probs, row_id_map = te.moe_permute_with_probs(x, probs, mask, T * K)
        te.moe_sort_chunks_by_index_with_probs(rows, row_probs, *tables)
        by_mask = te.moe_unpermute(rows, row_id_map)
        by_index = te.moe_unpermute(*te.moe_permute(x, ids, map_type="index"), map_type="index")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(by_mask, K * x)
    assert_close(by_index, K * x)
