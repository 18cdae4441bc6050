"""The calls in docs/routing.md, against each model's own router in transformers."""

import importlib
import re

import pytest
import torch

import tokenyard as ty
from helpers import ROOT, assert_close

PAGE = (ROOT / "docs" / "routing.md").read_text()
RECIPES = dict(re.findall(r"^\| (.*?) \| `(route\(.*\))` \|$", PAGE, re.MULTILINE))
GROUPED = {"n_routed_experts": 64, "n_group": 8, "topk_group": 3, "routed_scaling_factor": 2.5}
ROUTERS = {
    "Mixtral": ("mixtral", "MixtralTopKRouter", {}),
    "Qwen3": ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}),
    "OLMoE": ("olmoe", "OlmoeTopKRouter", {}),
    "DeepSeek-V2": (
        "deepseek_v2",
        "DeepseekV2TopkRouter",
        {**GROUPED, "topk_method": "group_limited_greedy"},
    ),
    "DeepSeek-V2-Lite": ("deepseek_v2", "DeepseekV2TopkRouter", {"topk_method": "greedy"}),
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3TopkRouter", {}),
    "DeepSeek-V4": ("deepseek_v4", "DeepseekV4TopKRouter", {}),
    "DeepSeek-V4, hash layers": ("deepseek_v4", "DeepseekV4HashRouter", {}),
    "GLM-4.5": ("glm4_moe", "Glm4MoeTopkRouter", {}),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter", {}),
    "Llama 4": ("llama4", "Llama4Router", {}),
    "Nemotron": ("nemotron_h", "NemotronHTopkRouter", GROUPED),
}


def dense(weights, ids, logits):
    return torch.zeros_like(logits).scatter_add(1, ids.long(), weights)


@pytest.mark.parametrize("model", sorted(RECIPES.keys() | ROUTERS.keys()))
def test_recipe(device, model):
    from transformers import AutoConfig

    name, router_class, options = ROUTERS[model]
    c = AutoConfig.for_model(name, **options).get_text_config()
    c.num_experts_per_tok = c.num_experts_per_tok or 6
    router = getattr(
        importlib.import_module(f"transformers.models.{name}.modeling_{name}"), router_class
    )(c)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.02) if tensor.is_floating_point() else tensor.random_(
            len(router.weight)
        )
    x, input_ids = torch.randn(40, c.hidden_size), torch.randint(99, (40,))

    outputs = router(x, input_ids) if "hash" in model else router(x)
    logits = outputs[1] if model == "Llama 4" else outputs[0]
    expected = outputs[0] if model == "Llama 4" else dense(*outputs[1:], logits)
    bias = getattr(router, "e_score_correction_bias", None)
    names = {"logits": logits, "c": c, "bias": bias, "router": router, "input_ids": input_ids}
    assert_close(dense(*eval(RECIPES[model], {"route": ty.route, **names}), logits), expected)


def test_transformers_balance_loss_is_k_times_ours():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = torch.randn(50, 8)
    ours = ty.balance_loss(logits.softmax(-1), ty.plan(ty.route(logits, 3)[1], 8).demand)
    assert_close(load_balancing_loss_func((logits,), 8, 3), 3 * ours)
