"""tokenyard as an experts back end for Hugging Face transformers."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from tokenyard import reference
from tokenyard._experts.activation import Activation, AnyActivation
from tokenyard._experts.layer import expert_mlp, unfused_rows
from tokenyard._ops.movement import combine
from tokenyard._ops.plan import plan

__all__ = ["register"]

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
# The parameters of transformers' `use_experts_implementation` that this file honours.
_KNOWN_OPTIONS = (
    "experts_class",
    "experts_interface",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
    "is_concatenated",  # which only the module's own gate reads
    "is_transposed",
)
# For that decorator, the other parameters and their defaults.
_other_options: dict[Any, dict[str, Any]] = {}
_warned_of: set[tuple[type, str]] = set()


def _kind_of(module: Any) -> Any:
    function: Any = getattr(module, "act_fn", None)
    if function is torch.nn.functional.silu:
        return "silu"
    if type(function) not in _KINDS or function._forward_hooks or function._forward_pre_hooks:
        return None
    return None if "forward" in function.__dict__ else _KINDS[type(function)]


def _kind_without_limit(module: Any) -> Any:
    """For gates that clamp after the activation, where an Activation clamps before it."""
    return _kind_of(module) if module.limit is None else None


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
            return  # another layer's settings may still allow it
        expected = reference.activate(pre, Activation(**options))
    except (KeyError, AttributeError, TypeError, ValueError):
        _recipes[gate] = None
        return
    got = module._apply_gate(pre)  # which may compute in float32
    agrees = got.shape == expected.shape and torch.allclose(got, expected, rtol=1e-5, atol=1e-9)
    _recipes[gate] = recipe if agrees and gate.__module__.startswith("transformers.") else None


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
        _try_gate(module, gate)
    recipe = _recipes.get(gate)
    options = None if recipe is None else recipe(module)
    return unfused if options is None or options.get("kind", "") is None else Activation(**options)


def _options_we_lack() -> dict[str, Any]:
    decorator = sys.modules["transformers.integrations.moe"].use_experts_implementation
    if decorator not in _other_options:
        parameters = inspect.signature(decorator).parameters.values()
        _other_options[decorator] = {
            p.name: p.default for p in parameters if p.name not in _KNOWN_OPTIONS
        }
    return _other_options[decorator]


def _own_forward(module: Any, option: str) -> Callable[..., Tensor]:
    """The module's `forward` from before transformers decorated it. It warns once of the reason."""
    if (type(module), option) not in _warned_of:
        _warned_of.add((type(module), option))
        warnings.warn(
            f"tokenyard does not know the option {option}={getattr(module, option)!r} of "
            f"{type(module).__name__}, so these experts run transformers' own code.",
            stacklevel=2,
        )
    forwards = (vars(cls).get("forward") for cls in type(module).__mro__)
    decorated = next(f for f in forwards if f and hasattr(f, "__wrapped__"))
    return cast(Callable[..., Tensor], inspect.unwrap(decorated))


def _experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    for option, default in _options_we_lack().items():
        if getattr(self, option, default) != default:
            return _own_forward(self, option)(self, hidden_states, top_k_index, top_k_weights)
    up = "gate_up_proj" if self.has_gate else "up_proj"
    w_up, w_down = getattr(self, up), self.down_proj
    if self.is_transposed:
        w_up, w_down = w_up.mT, w_down.mT
    b_up, b_down = (
        (getattr(self, f"{up}_bias"), self.down_proj_bias) if self.has_bias else (None, None)
    )
    # transformers' own back ends also take the weights' dtype, and give the input's back.
    is_autocasting = torch.is_autocast_enabled(hidden_states.device.type)
    x = hidden_states if is_autocasting else hidden_states.to(w_up.dtype)
    if getattr(self, "has_post_expert_norm", False):
        routing = plan(top_k_index, w_up.shape[0])
        gate = self._apply_gate if self.has_gate else self.act_fn
        rows = unfused_rows(x, routing, (w_up, w_down, b_up, b_down), gate)
        experts = top_k_index.flatten()[routing.sources].clamp(0, w_up.shape[0] - 1)
        out = combine(self._apply_post_expert_norm(rows, experts), routing, top_k_weights)
    else:
        activation = _activation_of(self)
        out = expert_mlp(
            x, top_k_index, top_k_weights, w_up, w_down, activation, b_up=b_up, b_down=b_down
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
    _options_we_lack()  # compiled code then finds them ready
    ALL_EXPERTS_FUNCTIONS.register("tokenyard", _experts_forward)
