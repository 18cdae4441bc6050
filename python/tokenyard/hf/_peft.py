"""Runs PEFT's `target_parameters` adapters in factors. PEFT keeps their parameters.

PEFT recognises its wrapper by the class's name, and asks no wrapper before it starts to merge. So
importing this module extends two of its methods in place. Neither changes for other experts.
"""

import threading
from functools import wraps
from typing import Any

from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor
from torch.nn import Module

from tokenyard._experts.lora import LoRA
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._forward import Adapter, takes_factors

FactoredWrapper = ParamWrapper  # Adapted models that 0.2 pickled name this class.

_pefts_forward, _pefts_merge_check = ParamWrapper.forward, BaseTuner._check_merge_allowed
# PEFT's own code changes the experts' module for the length of a call.
_reparametrizing = threading.RLock()


def obstacle(wrapper: Any) -> str | None:
    """Says why PEFT's own code must form the adapted weight, if it must."""
    if type(wrapper) is not ParamWrapper:
        return f"{type(wrapper).__name__} is not PEFT's own wrapper"
    if wrapper.parameter_name not in ("gate_up_proj", "up_proj", "down_proj"):
        return f"PEFT forms the adapted {wrapper.parameter_name} itself"
    if not takes_factors(wrapper.get_base_layer()):
        return "the experts do not run on tokenyard"
    if any(name in wrapper.lora_variant for name in wrapper.active_adapters):
        return "the adapter is a variant of LoRA"
    if wrapper.num_experts == 1:
        return "PEFT adapts a single expert as a matrix"
    return None


def _adapter(wrapper: Any, name: str) -> Adapter:
    """The weight acts as `parameter + scale * b @ a`. PEFT records which way round that goes."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if not getattr(wrapper, "_did_swap_in_out_features", False):
        a, b = b.mT, a.mT
    return Adapter(wrapper.parameter_name, LoRA(a, b, wrapper.scaling[name]))


@wraps(_pefts_forward)
def _forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The factors travel down to the experts as an argument, so threads share no state."""
    is_idle = self.disable_adapters or self.merged or kwargs.get("adapter_names") is not None
    if is_idle or not takes_factors(self.get_base_layer()):
        return _pefts_forward(self, x, *args, **kwargs)
    if obstacle(self) is not None:
        with _reparametrizing:
            return _pefts_forward(self, x, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    own = [_adapter(self, name) for name in self.active_adapters if name in self.lora_A]
    kwargs["adapters"] = (*kwargs.get("adapters", ()), *own)
    return self.base_layer(x, *args, **kwargs)


@wraps(_pefts_merge_check)
def _check_merge_allowed(self: Any) -> None:
    """PEFT merges and unloads one layer after another, so a refusal must come before the first."""
    for wrapper in self.model.modules():
        if isinstance(wrapper, ParamWrapper) and isinstance(wrapper.get_param(), QuantizedWeight):
            name = wrapper.parameter_name
            raise ValueError(
                f"an adapter cannot be merged into {name} while that is packed. Save the adapter "
                "and merge it into the model loaded without `quantize=`, or unpack each weight: "
                f"`experts.{name} = torch.nn.Parameter(experts.{name}.dequantize(), False)`"
            )
    _pefts_merge_check(self)


ParamWrapper.forward = _forward  # type: ignore[method-assign]
BaseTuner._check_merge_allowed = _check_merge_allowed  # type: ignore[method-assign]


def take_over(wrapper: Module) -> str | None:
    """Returns why the wrapper's adapters are not taken in factors, if they are not."""
    # accelerate's hooks keep the method that they found, which may be older than this module.
    if getattr(vars(wrapper).get("_old_forward"), "__func__", None) is _pefts_forward:
        vars(wrapper)["_old_forward"] = _forward.__get__(wrapper)
    return obstacle(wrapper)
