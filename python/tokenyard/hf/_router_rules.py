"""These are the rules of the transformers routers that we know, in terms of `route`.

A rule takes a router and its arguments. It gives the router's own three results in their own
dtypes, or None where `route` cannot. It reads the router's settings anew on every call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenyard._ops.route import MAX_CHOICES, MAX_EXPERTS, SCORES, route_operator

Routed = tuple[Tensor, Tensor, Tensor] | None
"""These are the logits, the weights and the ids."""
_F32 = torch.float32


class _Groups(NamedTuple):
    number: int = 1
    chosen: int = 1
    ranked_by: int = 1


_NO_GROUPS = _Groups()


def _routed(
    logits: Tensor,
    k: int,
    dtype: torch.dtype,
    renormalize: bool,
    score: str = "softmax",
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: _Groups = _NO_GROUPS,
) -> Routed:
    experts = logits.shape[-1]
    available = experts // groups.number * groups.chosen
    if experts > MAX_EXPERTS or not 0 < k <= min(MAX_CHOICES, available):
        return None
    if logits.dim() != 2 or logits.dtype == torch.float64 or isinstance(scale, Tensor):
        return None
    bias = bias.detach() if bias is not None and bias.requires_grad else bias
    weighing = SCORES.index(score), bool(renormalize), float(scale)
    weights, ids = route_operator(logits, k, *weighing, bias, *groups, None, dtype, torch.int64)
    return logits, weights, ids


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def _qwen(router: Any, x: Tensor, renormalize: bool = False) -> Routed:
    logits = linear(_rows(x), router.weight)
    return _routed(logits, router.top_k, logits.dtype, renormalize or router.norm_topk_prob)


def _mixtral(router: Any, x: Tensor) -> Routed:
    return _routed(linear(_rows(x), router.weight), router.top_k, _F32, True)


def _gpt_oss(router: Any, x: Tensor) -> Routed:
    logits = linear(x, router.weight, router.bias)
    return _routed(logits, router.top_k, logits.dtype, True)


def _granite(router: Any, x: Tensor) -> Routed:
    return _routed(linear(x, router.weight).float(), router.top_k, x.dtype, True)


def _jamba(router: Any, x: Tensor) -> Routed:
    return _routed(linear(x, router.weight), router.top_k, x.dtype, False)


def _minimax(router: Any, x: Tensor, e_score_correction_bias: Tensor | None = None) -> Routed:
    weight, bias = router.weight, e_score_correction_bias
    bias = router.e_score_correction_bias if bias is None else bias
    logits = linear(_rows(x).to(weight.dtype), weight)
    return _routed(logits, router.top_k, _F32, True, "sigmoid", bias=bias)


def _in_float32(router: Any, x: Tensor, renormalize: bool, score: str, **options: Any) -> Routed:
    """Under autocast, these routers round their scores before they rank them."""
    if torch.is_autocast_enabled(x.device.type):
        return None
    logits = linear(_rows(x).float(), router.weight.float())
    return _routed(logits, router.top_k, _F32, renormalize, score, **options)


def _deepseek_v2(router: Any, x: Tensor) -> Routed:
    groups = _NO_GROUPS
    if router.topk_method == "group_limited_greedy":
        groups = _Groups(router.num_group, router.topk_group)
    elif router.topk_method != "greedy":
        return None
    return _in_float32(
        router, x, False, "softmax", scale=router.routed_scaling_factor, groups=groups
    )


def _deepseek_v3(router: Any, x: Tensor) -> Routed:
    return _in_float32(
        router,
        x,
        router.norm_topk_prob,
        "sigmoid",
        bias=router.e_score_correction_bias,
        scale=router.routed_scaling_factor,
        groups=_Groups(router.num_group, router.topk_group, 2),
    )


def _hunyuan_v3(router: Any, x: Tensor, e_score_correction_bias: Tensor) -> Routed:
    bias, scale = e_score_correction_bias, router.router_scaling_factor
    return _in_float32(router, x, True, "sigmoid", bias=bias, scale=scale)


_FAMILIES: dict[Callable[..., Routed], str] = {
    _qwen: """FlexOlmo Mellum Olmoe Qwen2Moe Qwen3Moe Qwen3Next Qwen3OmniMoeTalkerText
        Qwen3OmniMoeThinkerText Qwen4ExpText Qwen4MoeText""",
    partial(_qwen, renormalize=True): "AriaText Qwen3_5Moe Qwen3OmniMoeText Qwen3VLMoeText",
    _mixtral: "MiniMax Mixtral",
    _gpt_oss: "GptOss",
    _granite: "GraniteMoe GraniteMoeHybrid GraniteMoeShared GraniteMoeSWA",
    _jamba: "Jamba",
    _minimax: "MiniMaxM2 MiniMaxM3VL Step3p7",
    _deepseek_v2: "DeepseekOcr2Text DeepseekV2 UnlimitedOcrText",
    _deepseek_v3: """AXK1 BailingHybrid DeepseekV3 DeepseekV32 Dots1 Dots3NoteText ExaoneMoe Glm4Moe
        Glm4MoeLite Glm4vMoeText Glm5NextText GlmMoeDsa HYV4 HYV4VL KimiLinear MiMoV2Flash
        MiniCPM5Moe NemotronH SolarOpen""",
    _hunyuan_v3: "HYV3",
}
RULES = {
    f"{model}Top{k}Router": rule
    for rule, models in _FAMILIES.items()
    for model in models.split()
    for k in "Kk"
}
"""This gives each router's rule, by the name of its class."""
