"""These stand in for `megatron.core.transformer.moe.moe_utils`, of megatron-core 0.14 to 0.21."""

import importlib
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenyard._ops.plan import plan_from_mask
from tokenyard._ops.scatter import scatter_combine
from tokenyard._runtime import checks
from tokenyard.compat import _permutation, transformer_engine

__all__ = ["install", "permute", "sort_chunks_by_idxs", "unpermute"]

_OLDEST, _NEWEST = (0, 14), (0, 21)
_THREE_RESULTS = ("0.14.", "0.15.", "0.16.")

try:
    _packaged = importlib.metadata.version("megatron-core")
except importlib.metadata.PackageNotFoundError:
    _packaged = ""


def _release() -> str:
    """Megatron often runs from a checkout, so the imported one counts before the packaged one."""
    return getattr(sys.modules.get("megatron.core"), "__version__", _packaged)


def _refuse_batch_invariance(op: str, name: str, is_asked: bool) -> None:
    if is_asked:
        raise ValueError(
            f"{op}: {name} is not supported. tokenyard's sums do not depend on the batch anyway, "
            "but Megatron's batch_invariant_mode needs Megatron's own permutation."
        )


def _padded_with_tokens(routing_map: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Gives a plan's rows and sources, where each expert fills up with other experts' tokens."""
    routed = routing_map.bool()
    planned = plan_from_mask(torch.cat([routed, ~routed]), capacity=capacity)
    slots = routed.numel()
    rows = torch.maximum(planned.rows[: routed.shape[0]], planned.rows[routed.shape[0] :])
    return rows, planned.sources.where(planned.sources < slots, planned.sources - slots)


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
    tokens_per_expert: Tensor | None = None,
    align_size: int = 0,
    return_batch_invariant_inverse_map: bool = False,
) -> tuple[Any, ...]:
    """Sorts tokens `[T, H]` by expert.

    Args:
        tokens: of any dtype.
        routing_map: `[T, E]`, nonzero where routed.
        probs: optional `[T, E]`.
        num_out_tokens: R. Routes beyond it are dropped, and rows to spare are zero. None waits
            for the device and counts the routes.
        fused: makes the third result a map that only `unpermute` can read, which is faster, and
            lets `align_size` pad. It needs no TransformerEngine.
        drop_and_pad: gives each expert `num_out_tokens // E` rows: its first tokens, and then
            the first of the others.
        tokens_per_expert: `[E]`, the column sums of `routing_map`, which `align_size` needs.
        align_size: if positive, pads each expert with zeros to a multiple of this, and waits for
            the device. As in Megatron, it does so only with `fused`, `probs` and
            `tokens_per_expert`.
        return_batch_invariant_inverse_map: must be false.

    Returns:
        The rows, their `probs` `[R]` or None, each row's token `[R]`, `pad_offsets` or None, and
        `tokens_per_expert` with any padding. Beside megatron-core 0.14 to 0.16, the first three.

    >>> rows, _, indices, *_ = permute(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1], [1, 1]]))
    >>> indices.tolist(), unpermute(rows, indices, (2, 1)).tolist()
    ([1, 0, 1], [[1.0], [4.0]])
    """
    op = "permute"
    _refuse_batch_invariance(
        op, "return_batch_invariant_inverse_map", return_batch_invariant_inverse_map
    )
    _permutation.check_routing(op, "tokens", tokens, routing_map, probs)
    num_experts = checks.integer(op, "the number of experts", routing_map.shape[1], 1)
    drops = drop_and_pad and num_out_tokens is not None
    aligns = checks.integer(op, "align_size", align_size, -1) > 0 and fused
    if aligns and probs is not None and tokens_per_expert is not None:
        if drops:
            raise ValueError(f"{op}: align_size cannot be combined with drop_and_pad")
        return _permutation.permute_and_pad(
            op, tokens, probs, routing_map, tokens_per_expert, align_size
        )
    if drops:
        capacity = checks.integer(op, "num_out_tokens", num_out_tokens) // num_experts
        rows, sources = _padded_with_tokens(routing_map, capacity)
    else:
        rows, sources = _permutation.mask_plan(op, routing_map, num_out_tokens)[:2]
    indices = rows if fused else sources.long() // num_experts
    results = *_permutation.move(tokens, probs, rows, sources), indices
    is_short = tokens_per_expert is None and _release().startswith(_THREE_RESULTS)
    return results if is_short else (*results, None, tokens_per_expert)


def _row_probs(probs: Tensor, routing_map: Tensor, indices: Tensor, drop_and_pad: bool) -> Tensor:
    num_tokens, num_experts = probs.shape
    if not drop_and_pad:
        planned = plan_from_mask(routing_map, indices.shape[0])
        return _permutation.move_probs(probs, planned.rows, planned.sources)
    if num_experts == 0 or indices.shape[0] % num_experts != 0:
        raise ValueError(
            f"unpermute: drop_and_pad cannot share {len(indices)} rows among {num_experts} experts"
        )
    tokens = indices.long().reshape(num_experts, indices.shape[0] // num_experts)
    if num_tokens == 0:
        return probs.sum().expand(indices.shape)
    return probs.T.gather(1, tokens.clamp(0, num_tokens - 1)).flatten()


def unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    fused: bool = False,
    drop_and_pad: bool = False,
    pad_offsets: Tensor | None = None,
    batch_invariant_inverse_map: Tensor | None = None,
    ep_invariant_combine: bool = False,
) -> Tensor:
    """Sums each token's rows, in float32 or wider, into `restore_shape` `[T, H]`.

    Args:
        permuted_tokens: `[R, H]` floats.
        sorted_indices: the third result of `permute`.
        restore_shape: `[T, H]`.
        probs: optional weights `[T, E]`. Unless `fused`, they need `routing_map`.
        routing_map, fused, drop_and_pad: as given to `permute`.
        pad_offsets: the fourth result of `permute`.
        batch_invariant_inverse_map, ep_invariant_combine: must be None and false.
    """
    op = "unpermute"
    _refuse_batch_invariance(
        op, "batch_invariant_inverse_map", batch_invariant_inverse_map is not None
    )
    _refuse_batch_invariance(op, "ep_invariant_combine", ep_invariant_combine)
    rows = permuted_tokens
    _permutation.check_rows(op, "permuted_tokens", rows)
    checks.tensor(op, "sorted_indices", sorted_indices)
    if fused and sorted_indices.dim() != 1:
        return _permutation.unpermute(
            op, rows, "sorted_indices", sorted_indices, probs, restore_shape, pad_offsets
        )
    if pad_offsets is not None:
        raise ValueError(
            f"{op}: pad_offsets needs fused=True, and the map that permute gave with it"
        )
    checks.like(op, "sorted_indices", sorted_indices, rows.shape[:1], "permuted_tokens", rows)
    num_tokens = restore_shape[0] if len(restore_shape) else 0
    _permutation.check_restore_shape(op, restore_shape, num_tokens, rows)
    gates = None
    if probs is not None:
        if routing_map is None:
            raise ValueError(f"{op}: probs needs routing_map, but that is None")
        checks.dimensions(op, "probs", probs, "tokens", "experts")
        checks.like(op, "probs", probs, (num_tokens, probs.shape[1]), "permuted_tokens", rows)
        checks.like(op, "routing_map", routing_map, probs.shape, "probs", probs)
        gates = _row_probs(probs, routing_map, sorted_indices, drop_and_pad)
    return scatter_combine(rows, sorted_indices, gates, num_tokens)


def sort_chunks_by_idxs(
    input: Tensor,
    split_sizes: Tensor,
    sorted_idxs: Tensor,
    probs: Tensor | None = None,
    fused: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Cuts rows `[R, H]` and any `probs` `[R]` into chunks, and puts chunk `sorted_idxs[i]` i-th.

    Unless `fused`, it waits for any of the two tables that is on a GPU, to check it.
    """
    op = "sort_chunks_by_idxs"
    _permutation.check_rows(op, "input", input)
    checks.tensor(op, "split_sizes", split_sizes)
    checks.tensor(op, "sorted_idxs", sorted_idxs)
    if not fused:
        split_sizes, sorted_idxs = split_sizes.cpu(), sorted_idxs.cpu()
    return _permutation.sort_chunks(op, input, probs, split_sizes, "sorted_idxs", sorted_idxs)


def _check_fit(utils: Any, ours: dict[str, Any]) -> None:
    """A checkout between two releases carries the number of one, so the signatures count too."""
    for name, function in ours.items():
        theirs = list(inspect.signature(getattr(utils, name)).parameters)
        is_long = name == "permute" and not _release().startswith(_THREE_RESULTS)
        known = list(inspect.signature(function).parameters)[: len(theirs)]
        if getattr(utils, name) is not function and (
            theirs != known or is_long != ("align_size" in theirs)
        ):
            raise RuntimeError(
                f"install: this megatron-core {_release()} has {name}({', '.join(theirs)}), which "
                "is unlike that release's. Nothing was changed."
            )


def install() -> None:
    """Makes Megatron use these functions. `moe_permute_fusion` then needs no TransformerEngine.

    For a release that it does not fit, it raises RuntimeError and changes nothing.
    """
    try:
        importlib.import_module("megatron.core")
    except ModuleNotFoundError as error:
        raise ImportError(f"install: megatron-core cannot be imported: {error}") from error
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", _release())[:2])) <= _NEWEST:
        raise RuntimeError(
            f"install: megatron-core is {_release()}, but tokenyard fits "
            "{}.{} to {}.{}. Nothing was changed.".format(*_OLDEST, *_NEWEST)
        )
    utils, dispatcher = (
        importlib.import_module(f"megatron.core.transformer.moe.{name}")
        for name in ("moe_utils", "token_dispatcher")
    )
    ours = {f.__name__: f for f in (permute, unpermute, sort_chunks_by_idxs)}
    _check_fit(utils, ours)
    for name, function in ours.items():
        setattr(utils, name, function)
        setattr(dispatcher, name, function)
    # Megatron's configuration refuses moe_permute_fusion while any of these is None.
    for name in transformer_engine.__all__:
        fused_name = name.replace("moe_", "fused_")
        if getattr(utils, fused_name, None) is None:
            setattr(utils, fused_name, getattr(transformer_engine, name))
