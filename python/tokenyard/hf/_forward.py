"""transformers' experts modules call this forward pass."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from tokenyard._experts.arguments import Layer, Linear
from tokenyard._experts.layer import run
from tokenyard._experts.lora import LoRA
from tokenyard._experts.unfused import unfused_rows
from tokenyard._formats.frozen import FrozenWeight, is_packed
from tokenyard._ops.movement import combine
from tokenyard._ops.plan import plan
from tokenyard.hf._fp8_experts import with_its_scales
from tokenyard.hf._gates import activation_of, learn_transformers_gates
from tokenyard.hf._tools import extend_tools

# The parameters of transformers' `use_experts_implementation` that this file honours.
_KNOWN_OPTIONS = (
    "experts_class",
    "experts_interface",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
    "is_concatenated",  # Only the module's own gate reads these.
    "is_transposed",
)
# For that decorator, the other parameters and their defaults.
_other_options: dict[Any, dict[str, Any]] = {}
_warned_of: set[tuple[type, str]] = set()


class Adapter(NamedTuple):
    """This is one of PEFT's active adapters, as it is passed to an experts module."""

    parameter_name: str
    lora: LoRA


def has_hook(module: torch.nn.Module) -> bool:
    """Says whether it is an experts module that takes a back end."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def is_llama4_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ in ("Llama4TextExperts", "RoutedExperts")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def allows_fp8(module: Any) -> bool:
    """`patch` sets this."""
    return bool(vars(module).get("tokenyard_allows_fp8"))


def _options_we_lack() -> dict[str, Any]:
    decorator = sys.modules["transformers.integrations.moe"].use_experts_implementation
    if decorator not in _other_options:
        parameters = inspect.signature(decorator).parameters.values()
        _other_options[decorator] = {
            p.name: p.default for p in parameters if p.name not in _KNOWN_OPTIONS
        }
    return _other_options[decorator]


def unknown_option(module: Any) -> str | None:
    """Gives an option that we lack, and that the module has set."""
    for option, default in _options_we_lack().items():
        if getattr(module, option, default) != default:
            return option
    return None


def takes_factors(module: Any) -> bool:
    """Says whether a call of these experts will reach `adapter_of`."""
    if not has_hook(module):
        return hasattr(module, "runs_on_tokenyard")
    return module.config._experts_implementation == "tokenyard" and unknown_option(module) is None


def adapter_of(adapters: Sequence[Adapter], name: str, is_transposed: bool) -> LoRA | None:
    """Gives a weight's active adapters, as one whose rank is their sum."""
    own = [lora for target, lora in adapters if target == name]
    if not own:
        return None
    a, b, scale = own[0]
    if len(own) > 1:
        a = torch.cat([lora.a for lora in own], 1)
        b, scale = torch.cat([lora.b * lora.scale for lora in own], 2), 1.0
    return LoRA(b.mT, a.mT, scale) if is_transposed else LoRA(a, b, scale)


def _own_forward(module: Any, option: str) -> Callable[..., Tensor]:
    """Runs the module's `forward` from before transformers decorated it, and warns once of why."""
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


def _linear(module: Any, name: str, adapters: Sequence[Adapter]) -> Linear:
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    lora = adapter_of(adapters, name, module.is_transposed) if adapters else None
    return Linear(with_its_scales(module, name), bias, lora, module.is_transposed)


def _experts_forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Sequence[Adapter] = (),
) -> Tensor:
    if (option := unknown_option(self)) is not None:
        return _own_forward(self, option)(self, hidden_states, top_k_index, top_k_weights)
    up_name, down_name = weight_names(self)
    up, down = _linear(self, up_name, adapters), _linear(self, down_name, adapters)
    x, dense = hidden_states, down.weight if is_packed(up.weight) else up.weight
    # transformers' own back ends also take the weights' dtype, and give the input's back.
    if dense.dtype != x.dtype and not (
        is_packed(dense) or torch.is_autocast_enabled(x.device.type)
    ):
        x = x.to(dense.dtype)
    if getattr(self, "has_post_expert_norm", False):
        routing = plan(top_k_index, len(up.weight))
        gate = self._apply_gate if self.has_gate else self.act_fn
        rows = unfused_rows(x, routing, up.upright(), gate, down.upright())
        experts = top_k_index.flatten()[routing.sources].clamp(0, len(up.weight) - 1)
        out = combine(self._apply_post_expert_norm(rows, experts), routing, top_k_weights)
    else:
        activation = activation_of(self)
        out = run(
            Layer(
                x, top_k_weights, up, down, activation, ids=top_k_index, allow_fp8=allows_fp8(self)
            )
        )
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def is_peft_wrapper(module: torch.nn.Module) -> bool:
    """Says whether it adapts one parameter of the module that it wraps."""
    return "parameter_name" in vars(module)


def _meet_peft(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """PEFT is optional and slow to import, so it is extended only once it wraps a parameter."""
    if name == "base_layer" and is_peft_wrapper(parent) and "peft" in sys.modules:
        importlib.import_module("tokenyard.hf._peft")
    if name == "original_module" and child is not None and has_hook(child):
        _refuse_training_frozen(child)


def _refuse_training_frozen(experts: torch.nn.Module) -> None:
    if any(isinstance(weight, FrozenWeight) for weight in experts.parameters()):
        raise ValueError(
            "modules_to_save cannot train packed experts, or offloaded ones, which are frozen. "
            "Give them an adapter with target_parameters, or load them unpacked and whole."
        )


@cache
def _watch_for_peft() -> None:
    register_module_module_registration_hook(_meet_peft)


def register() -> None:
    """Lets transformers models take `experts_implementation="tokenyard"`."""
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError(
            "tokenyard.hf needs transformers 5.17 or newer: pip install 'tokenyard[hf]'"
        ) from error
    learn_transformers_gates()
    _watch_for_peft()
    extend_tools()
    _options_we_lack()  # Compiled code then finds them ready.
    ALL_EXPERTS_FUNCTIONS.register("tokenyard", _experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("tokenyard", _experts_forward)
