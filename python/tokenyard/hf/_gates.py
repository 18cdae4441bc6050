"""This finds which Activation stands for the gate of a transformers experts module."""

from functools import lru_cache
from typing import Any, cast

import torch

from tokenyard import reference
from tokenyard._experts.activation import Activation, AnyActivation

# Activation modules, by exact class.
_KINDS: dict[type, Any] = {torch.nn.SiLU: "silu", torch.nn.ReLU: "relu"}
# The gates that we know, by function, and the Activation that each one stands for.
# A kind of None says that no Activation does, with this module's settings.
_GATES: dict[str, Any] = {
    "BailingHybridExperts._apply_gate": lambda m: {"kind": _kind_without_limit(m)},
    "BeamExperts._apply_gate": lambda m: {"kind": _kind_of(m)},
    "Step3p7Experts._apply_gate": lambda m: {"kind": _kind_without_limit(m)},
    "HYV4VLExperts._apply_gate": lambda m: {"limit": m.swiglu_limit},
    "DeepseekV4Experts._apply_gate": lambda m: {"kind": _kind_of(m), "limit": m.limit},
    "Glm5NextTextExperts._apply_gate": lambda m: {"limit": m.swiglu_limit},
    "HYV4Experts._apply_gate": lambda m: {"limit": m.swiglu_limit},
    "FP8Experts._apply_gate": lambda m: _fp8_gate(m),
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
_kept_activation = lru_cache(Activation)


def _kind_of(module: Any) -> Any:
    function: Any = getattr(module, "act_fn", None)
    if function is torch.nn.functional.silu:
        return "silu"
    if type(function) not in _KINDS or function._forward_hooks or function._forward_pre_hooks:
        return None
    return None if "forward" in function.__dict__ else _KINDS[type(function)]


def _kind_without_limit(module: Any) -> Any:
    """Serves gates that clamp after the activation, where an Activation clamps before it."""
    return _kind_of(module) if module.limit is None else None


def _fp8_gate(module: Any) -> dict[str, Any]:
    """One class stands in for every architecture's experts, and has all their gates."""
    if getattr(module, "gate_softcap", None) is not None:
        return {"kind": None}
    if module.swiglu_alpha is not None:
        return {"alpha": module.swiglu_alpha, "limit": module.limit, "up_offset": 1.0}
    if getattr(module, "limit_after_act", False):
        return {"kind": _kind_without_limit(module)}
    return {"kind": _kind_of(module), "limit": module.limit}


def _try_gate(module: Any, gate: Any) -> None:
    """Tries a known gate on values of every size, as a later transformers may change it."""
    sizes = torch.logspace(-2, 3, 16, dtype=torch.float64, device="cpu")
    values = torch.cat([sizes, -sizes])
    pre = torch.cartesian_prod(values, values)
    pre = torch.cat([pre, pre.flip(0) / 3], 1)
    try:
        recipe = _GATES[gate.__qualname__]
        options = recipe(module)
        if options.get("kind", "") is None:
            return  # Another layer's settings may still allow it.
        expected = reference.activate(pre, Activation(**options))
    except (KeyError, AttributeError, TypeError, ValueError):
        _recipes[gate] = None
        return
    got = module._apply_gate(pre)  # That may compute in float32.
    agrees = got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-5, atol=1e-9)
    _recipes[gate] = recipe if agrees and gate.__module__.startswith("transformers.") else None


def activation_of(module: Any) -> AnyActivation:
    """Gives the module's activation: fused if it is known for certain, and else its own code."""
    if not module.has_gate:
        kind = _kind_of(module)
        return module.act_fn if kind is None else Activation(kind, "ungated")
    unfused: AnyActivation = module._apply_gate
    gate = type(module)._apply_gate
    if "_apply_gate" in module.__dict__:
        return unfused
    if gate not in _recipes and not torch.compiler.is_compiling():
        _try_gate(module, gate)
    recipe = _recipes.get(gate)
    options = None if recipe is None else recipe(module)
    if options is None or options.get("kind", "") is None:
        return unfused
    return (Activation if torch.compiler.is_compiling() else _kept_activation)(**options)


def plain_gate_of(module: Any) -> AnyActivation:
    """Serves a module that is known to compute `act_fn(gate) * up` from halves."""

    def unfused(pre: torch.Tensor) -> torch.Tensor:
        gate, up = pre.chunk(2, -1)
        return up * cast(torch.Tensor, module.act_fn(gate))

    kind = _kind_of(module)
    return unfused if kind is None else Activation(kind)


def learn_transformers_gates() -> None:
    from transformers import activations
    from transformers.integrations.moe import _default_apply_gate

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
