"""tokenyard as an experts back end for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import reference
from tokenyard._activation import Activation, AnyActivation
from tokenyard._layer import expert_mlp

__all__ = ["register"]

# Activation modules, by exact class.
_KINDS: dict[type, Any] = {torch.nn.SiLU: "silu", torch.nn.ReLU: "relu"}
# The gates that we know, by function, and the Activation that each one stands for.
_GATES: dict[str, Any] = {
    "DeepseekV4Experts._apply_gate": lambda m: {"kind": _kind_of(m), "limit": m.limit},
    "Glm5NextTextExperts._apply_gate": lambda m: {"limit": m.swiglu_limit},
    "HYV4Experts._apply_gate": lambda m: {"limit": m.swiglu_limit},
    "GptOssExperts._apply_gate": lambda m: {
        "layout": "interleaved",
        "alpha": m.alpha,
        "limit": m.limit,
        "up_offset": 1.0,
    },
    "MiniMaxM3VLExperts._apply_gate": lambda m: {
        "alpha": m.swiglu_alpha,
        "limit": m.swiglu_limit,
        "up_offset": 1.0,
    },
    "OpenAIPrivacyFilterExperts._apply_gate": lambda m: {
        "alpha": m.alpha,
        "limit": m.limit,
        "up_offset": 1.0,
    },
}
# The gate functions met so far, with their entry above or None. Compiled code only looks here.
_recipes: dict[Any, Any] = {}


def _kind_of(module: Any) -> Any:
    function: Any = getattr(module, "act_fn", None)
    if function is torch.nn.functional.silu:
        return "silu"
    if type(function) not in _KINDS or function._forward_hooks or function._forward_pre_hooks:
        return None
    return None if "forward" in function.__dict__ else _KINDS[type(function)]


def _confirmed_recipe(module: Any, gate: Any) -> Any:
    """Tries a known gate on values of every size, as a later transformers may change it."""
    sizes = torch.logspace(-2, 3, 16, dtype=torch.float64, device="cpu")
    values = torch.cat([sizes, -sizes])
    pre = torch.cartesian_prod(values, values)
    pre = torch.cat([pre, pre.flip(0) / 3], 1)
    try:
        recipe = _GATES[gate.__qualname__]
        expected = reference.activate(pre, Activation(**recipe(module)))
    except (KeyError, AttributeError, TypeError, ValueError):
        return None
    got = module._apply_gate(pre)
    agrees = got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-9, atol=1e-9)
    return recipe if agrees and gate.__module__.startswith("transformers.") else None


def _activation_of(module: Any) -> AnyActivation:
    """The module's activation: fused if it is known for certain, and otherwise its own code."""
    if not module.has_gate:
        kind = _kind_of(module)
        return module.act_fn if kind is None else Activation(kind, "ungated")
    unfused: AnyActivation = module._apply_gate
    gate = type(module)._apply_gate
    if "_apply_gate" in module.__dict__:
        return unfused
    if gate not in _recipes and not torch.compiler.is_compiling():
        _recipes[gate] = _confirmed_recipe(module, gate)
    recipe = _recipes.get(gate)
    options = None if recipe is None else recipe(module)
    return unfused if options is None or options.get("kind", "") is None else Activation(**options)


def _experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up = "gate_up_proj" if self.has_gate else "up_proj"
    w_up, w_down = getattr(self, up), self.down_proj
    if self.is_transposed:
        w_up, w_down = w_up.mT, w_down.mT
    b_up, b_down = (
        (getattr(self, f"{up}_bias"), self.down_proj_bias) if self.has_bias else (None, None)
    )
    # transformers' own back ends also take the weights' dtype, and give the input's back.
    out = expert_mlp(
        hidden_states
        if torch.is_autocast_enabled(hidden_states.device.type)
        else hidden_states.to(w_up.dtype),
        top_k_index,
        top_k_weights,
        w_up,
        w_down,
        _activation_of(self),
        b_up=b_up,
        b_down=b_down,
    )
    return out.to(hidden_states.dtype)


def register() -> None:
    """Lets transformers models take `experts_implementation="tokenyard"`."""
    try:
        from transformers import activations
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate
    except ImportError as error:
        raise ImportError(
            "tokenyard.hf needs transformers 5.17 or newer: pip install 'tokenyard[hf]'"
        ) from error
    names = {
        "SiLUActivation": "silu",
        "GELUActivation": "gelu",
        "GELUTanh": "gelu_tanh",
        "NewGELUActivation": "gelu_tanh",
        "ReLUSquaredActivation": "relu2",
    }
    _KINDS.update(
        {
            getattr(activations, name): kind
            for name, kind in names.items()
            if hasattr(activations, name)
        }
    )
    _recipes[_default_apply_gate] = lambda module: {"kind": _kind_of(module)}
    ALL_EXPERTS_FUNCTIONS.register("tokenyard", _experts_forward)
