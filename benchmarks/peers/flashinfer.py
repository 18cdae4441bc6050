"""This is FlashInfer's bf16 layer for Hopper, forward only, which adds rows by atomics.

Its own sort downloads headers as it compiles. So its two GEMMs are given their tiles untimed.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard
from benchmarks import timing

_ROWS = 128
_SHAPES = (_ROWS, 256), (_ROWS, 128)


@cache
def modules() -> tuple[Any, Any]:
    at = "flashinfer.fused_moe.cute_dsl.sm90_contiguous"
    return (
        importlib.import_module(f"{at}_gather_grouped_gemm_act_fusion"),
        importlib.import_module(f"{at}_grouped_gemm_finalize_fusion"),
    )


class _Tiles(NamedTuple):
    experts: Tensor
    ends: Tensor
    slots: Tensor
    number: Tensor


def _tiles_of(ids: Tensor, num_experts: int) -> _Tiles:
    plan = tokenyard.plan(ids, num_experts, align=_ROWS)
    starts = torch.arange(0, int(plan.offsets[-1]), _ROWS, dtype=torch.int32, device=ids.device)
    experts = torch.searchsorted(plan.offsets, starts, right=True, out_int32=True) - 1
    ends = torch.minimum(starts + _ROWS, (plan.offsets[:-1] + plan.counts)[experts])
    slots = plan.sources[: len(starts) * _ROWS].clamp(min=0)
    return _Tiles(experts, ends, slots, ids.new_tensor([len(starts)]))


def _quickest(variants: list[Callable[..., Tensor]], *arguments: Any) -> Callable[..., Tensor]:
    def timed(variant: Callable[..., Tensor]) -> timing.Timed:
        return lambda _: variant(*arguments)

    def fits(variant: Callable[..., Tensor]) -> bool:
        try:
            variant(*arguments)
        except ValueError:  # It refuses clusters that do not divide the shape.
            return False
        return True

    fitting = list(filter(fits, variants))
    times = timing.graph_times([timed(variant) for variant in fitting], calls=1)
    return fitting[times.index(min(times))]


class FlashInferLayer:
    """The first call tunes each GEMM over its wide tiles."""

    def __init__(self, w_up: Tensor, w_down: Tensor, all_ids: list[Tensor]) -> None:
        self._w_up, self._w_down = modules()[0].interleave_up_gate_sm90(w_up), w_down
        self._tiles = {id(ids): _tiles_of(ids, len(w_up)) for ids in all_ids}
        self._tuned: list[Callable[..., Tensor]] = []

    def _up(self, x: Tensor, tiles: _Tiles, k: int, **tactic: Any) -> Any:
        return modules()[0].sm90_contiguous_gather_grouped_gemm_act_fusion(
            x, self._w_up, *tiles, topk=k, permuted_m=len(tiles.slots), **tactic
        )

    def _down(self, rows: Tensor, tiles: _Tiles, weights: Tensor, **tactic: Any) -> Tensor:
        y = rows.new_zeros(len(weights), self._w_down.shape[1])
        modules()[1].sm90_contiguous_grouped_gemm_finalize_fusion(
            rows, self._w_down, *tiles, weights, y, topk=weights.shape[1], **tactic
        )
        return y

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tiles, k = self._tiles[id(ids)], ids.shape[1]
        if not self._tuned:
            ups: Any = [
                partial(self._up, tile_shape_mn=shape, swizzle_size=swizzle)
                for shape in _SHAPES
                for swizzle in (1, 8)
            ]
            downs: Any = [
                partial(self._down, tile_shape_mn=shape, cluster_shape_mn=cluster)
                for shape in _SHAPES
                for cluster in ((1, 1), (1, 2))
            ]
            up = _quickest(ups, x, tiles, k)
            self._tuned = [up, _quickest(downs, up(x, tiles, k), tiles, weights)]
        up, down = self._tuned
        return down(up(x, tiles, k), tiles, weights)
