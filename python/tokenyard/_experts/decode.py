"""The expert layer without gradients, which streams the weights when tokens are few."""

from typing import Any

import torch
from torch import Tensor

from tokenyard._experts import activation as _activation
from tokenyard._experts import grouped_mm as _gemm
from tokenyard._experts.activation import Activation
from tokenyard._experts.fused_layer import fused_layer
from tokenyard._runtime.library import ERRORS, translated
from tokenyard._runtime.operator import are_plain, bare_operator, bind_final, define

# Slots per expert, on average, up to which streaming wins. See docs/performance.md.
_BEATS_GROUPED_GEMM = 4
_SHARE_ONE_READ = 8
# The host takes longer over a turn of the loop than a GPU takes to stream this much of w_up.
_BYTES_PER_LOOP_TURN = 32 << 20
_MOST_READS = 4
# A decoding batch never takes a path that waits for the GPU.
_MOST_DECODING_TOKENS = 32
# For each read, because the GPU groups the slots by comparing every pair.
_MOST_SLOTS = 1024
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def has_few_tokens(x: Tensor, expert_ids: Tensor, w_up: Tensor) -> bool:
    if x.dtype not in _DTYPES or w_up.ndim != 3 or expert_ids.ndim == 0:
        return False
    slots, experts = expert_ids.numel(), w_up.shape[0]
    if slots <= _MOST_SLOTS and slots <= _BEATS_GROUPED_GEMM * experts:
        return True
    if _gemm.is_grouped(x):
        return False
    per_read = min(_MOST_SLOTS, _SHARE_ONE_READ * experts)
    if not x.is_cuda:
        return slots <= per_read
    expert_bytes = max(w_up.shape[1] * w_up.shape[2] * w_up.itemsize, 1)
    reads = min(max(_BYTES_PER_LOOP_TURN // expert_bytes, 1), _MOST_READS)
    return slots <= max(reads * per_read, _MOST_DECODING_TOKENS * expert_ids.shape[-1])


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


_decode = bind_final("decode", _fake)
_bare_decode = bare_operator("decode")
_is_autocasting = torch._C._is_any_autocast_enabled


def try_decoding(tensors: tuple[Any, ...], activation: Activation) -> Tensor | None:
    """A usual decoding step, without the checks in Python, which take longer than it does.

    Returns None for any other call, and for one that C++'s checks refuse: those in Python then say
    what is wrong, in the same words for every batch size.
    """
    x, ids, _, w_up, _, _, _, _ = tensors
    if not are_plain(tensors) or x is None or ids is None or w_up is None:
        return None
    if x.is_meta or _is_autocasting() or not has_few_tokens(x, ids, w_up):
        return None
    try:
        out: Tensor = _bare_decode(*tensors, *_activation.arguments(activation))
    except ERRORS as error:
        if isinstance(known := translated(error), ValueError):
            return None
        raise known from None
    return out


def _infer(x: Tensor, expert_ids: Tensor, weights: Tensor, w_up: Tensor, *rest: Any) -> Any:
    run = _decode if has_few_tokens(x, expert_ids, w_up) else fused_layer
    return run(x, expert_ids, weights, w_up, *rest).view(x.shape)


_SCHEMA = (
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor w_up, Tensor w_down, Tensor? b_up, "
    f"Tensor? b_down, Tensor? add, {_activation.SCHEMA}) -> Tensor"
)
# The choice lies inside an operator, so that one compiled graph serves every batch size.
infer = bind_final(define("expert_mlp_inference", _SCHEMA, _infer), _fake)
