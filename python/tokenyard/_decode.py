"""The expert layer without gradients, which streams the weights when tokens are few."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _activation, _gemm
from tokenyard._fused_layer import fused_layer
from tokenyard._operator import bind_final, define

# Slots per expert, on average, up to which streaming wins. See docs/performance.md.
_BEATS_GROUPED_GEMM = 3
_BEATS_GEMM_LOOP = 8
# A decoding batch never takes a path that waits for the GPU.
_MOST_DECODING_TOKENS = 32
# The GPU groups the slots by comparing every pair.
_MOST_SLOTS = 1024
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def has_few_tokens(x: Tensor, expert_ids: Tensor, w_up: Tensor) -> bool:
    if x.dtype not in _DTYPES or w_up.dim() != 3 or expert_ids.dim() == 0:
        return False
    slots, experts = expert_ids.numel(), w_up.shape[0]
    if slots <= min(_MOST_SLOTS, _BEATS_GROUPED_GEMM * experts):
        return True
    return not _gemm.is_grouped(x) and (
        slots <= min(_MOST_SLOTS, _BEATS_GEMM_LOOP * experts)
        or (x.is_cuda and slots <= _MOST_DECODING_TOKENS * expert_ids.shape[-1])
    )


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


decode = bind_final("decode", _fake)


def _infer(x: Tensor, expert_ids: Tensor, weights: Tensor, w_up: Tensor, *rest: Any) -> Any:
    run = decode if has_few_tokens(x, expert_ids, w_up) else fused_layer
    return run(x, expert_ids, weights, w_up, *rest).view(x.shape)


_SCHEMA = (
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor w_up, Tensor w_down, Tensor? b_up, "
    f"Tensor? b_down, Tensor? add, {_activation.SCHEMA}) -> Tensor"
)
# The choice lies inside an operator, so that one compiled graph serves every batch size.
infer = bind_final(define("expert_mlp_inference", _SCHEMA, _infer), _fake)
