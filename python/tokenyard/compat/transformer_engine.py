"""These are the MoE permutation functions of `transformer_engine.pytorch`, by their own names.

A `row_id_map` from here is only for `moe_unpermute` from here.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from tokenyard._ops.movement import dispatch_op
from tokenyard._ops.plan import MAX_EXPERTS, plan
from tokenyard._runtime import checks
from tokenyard.compat import _permutation

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_TYPES = ("mask", "index")


def _stated(op: str, num_out_tokens: int) -> int | None:
    number = checks.integer(op, "num_out_tokens", num_out_tokens, -1)
    return None if number == -1 else number


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Sorts tokens `[T, H]` by expert, and returns the rows and a `row_id_map`.

    Args:
        inp: the tokens.
        routing_map: `[T, E]` and nonzero where routed for "mask", or ids `[T, k]` for "index".
        num_out_tokens: R. Routes beyond it are dropped, and rows to spare are zero. -1 means all,
            as does 0 for "index". For "mask", -1 waits for the device.
        max_token_num: sizes TransformerEngine's lasting workspace. There is none here.
        map_type: "mask" or "index".

    >>> rows, row_id_map = moe_permute(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1], [1, 1]]))
    >>> rows.tolist(), moe_unpermute(rows, row_id_map).tolist()
    ([[2.0], [1.0], [2.0]], [[1.0], [4.0]])
    """
    op = "moe_permute"
    checks.one_of(op, "map_type", map_type, _MAP_TYPES)
    checks.integer(op, "max_token_num", max_token_num, -1)
    _permutation.check_routing(op, "inp", inp, routing_map, None)
    num_rows = _stated(op, num_out_tokens)
    if map_type == "mask":
        rows, sources = _permutation.mask_plan(op, routing_map, num_rows)[:2]
    else:
        rows, sources = plan(routing_map, MAX_EXPERTS)[:2]
        if num_rows and num_rows != sources.shape[0]:
            sources = functional.pad(sources, (0, num_rows - sources.shape[0]), value=-1)
            rows = rows.where(rows < num_rows, -1)
    return dispatch_op(inp, rows, sources, None), rows


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs `moe_permute` by a mask, and gives the rows, their `probs` `[R]` and a `row_id_map`."""
    op = "moe_permute_with_probs"
    checks.tensor(op, "probs", probs)
    _permutation.check_routing(op, "inp", inp, routing_map, probs)
    planned = _permutation.mask_plan(op, routing_map, _stated(op, num_out_tokens))
    return *_permutation.move(inp, probs, planned.rows, planned.sources), planned.rows


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Runs `moe_permute_with_probs`, and pads each expert by zeros to a multiple of `align_size`.

    It waits for the device. Returns the rows, their `probs`, a `row_id_map`, the `pad_offsets`
    that `moe_unpermute` needs (None if nothing was padded), and the padded counts `[E]`.
    """
    op = "moe_permute_and_pad_with_probs"
    checks.tensor(op, "probs", probs)
    _permutation.check_routing(op, "inp", inp, routing_map, probs)
    return _permutation.permute_and_pad(op, inp, probs, routing_map, tokens_per_expert, align_size)


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows of `inp` `[R, H]`, in float32 or wider, into `[T, H]`.

    Args:
        inp: the rows.
        row_id_map: from one of the permutations here.
        merging_probs: optional weights, shaped like the `routing_map`.
        restore_shape: `[T, H]`, which is checked if given.
        map_type: "mask" or "index". Both kinds of `row_id_map` are read alike.
        probs: the older name of `merging_probs`.
        pad_offsets: from `moe_permute_and_pad_with_probs`.
    """
    op = "moe_unpermute"
    checks.one_of(op, "map_type", map_type, _MAP_TYPES)
    _permutation.check_rows(op, "inp", inp)
    if probs is not None and merging_probs is not None:
        raise ValueError(f"{op}: probs is the older name of merging_probs, but both were given")
    weights = merging_probs if probs is None else probs
    return _permutation.unpermute(
        op, inp, "row_id_map", row_id_map, weights, restore_shape, pad_offsets
    )


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts `inp` `[R, H]` into chunks of `split_sizes`, and puts chunk `sorted_index[i]` i-th.

    >>> rows = torch.tensor([[1.0], [2.0], [3.0]])
    >>> moe_sort_chunks_by_index(rows, torch.tensor([1, 2]), torch.tensor([1, 0])).tolist()
    [[2.0], [3.0], [1.0]]
    """
    op = "moe_sort_chunks_by_index"
    _permutation.check_rows(op, "inp", inp)
    return _permutation.sort_chunks(op, inp, None, split_sizes, "sorted_index", sorted_index)[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs `moe_sort_chunks_by_index` on the rows, and on their `probs` `[R]`."""
    op = "moe_sort_chunks_by_index_with_probs"
    _permutation.check_rows(op, "inp", inp)
    checks.tensor(op, "probs", probs)
    return _permutation.sort_chunks(op, inp, probs, split_sizes, "sorted_index", sorted_index)
