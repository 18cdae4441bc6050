"""Runs PEFT's `target_parameters` adapters in factors. PEFT keeps their parameters.

PEFT recognises its wrapper by the class's name, so importing this module extends some of its
methods in place. None changes for other experts.
"""

import threading
from functools import wraps
from typing import Any

from accelerate.utils import align_module_device
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor
from torch.nn import Module, Parameter

from tokenyard._experts.lora import LoRA
from tokenyard._formats.frozen import FrozenWeight, is_packed
from tokenyard.hf._forward import Adapter, takes_factors

FactoredWrapper = ParamWrapper  # Adapted models that 0.2 pickled name this class.

_pefts_forward, _pefts_unload = ParamWrapper.forward, BaseTuner._unload_and_optionally_merge
_pefts_merge, _pefts_unmerge = ParamWrapper.merge, ParamWrapper.unmerge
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


def _factor(linear: Any) -> Any:
    """The layer is never called, so accelerate would not fetch a weight that it has offloaded."""
    if not linear.weight.is_meta:
        return linear.weight
    with align_module_device(linear):
        return linear.weight


def _adapter(wrapper: Any, name: str) -> Adapter:
    """The weight acts as `parameter + scale * b @ a`. PEFT records which way round that goes."""
    a = _factor(wrapper.lora_A[name]).unflatten(0, (wrapper.num_experts, -1))
    b = _factor(wrapper.lora_B[name]).unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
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


def _replace(wrapper: Any, weight: Tensor) -> None:
    setattr(wrapper.get_base_layer(), wrapper.parameter_name, Parameter(weight, False))


def _restore_if_unmerged(wrapper: Any) -> None:
    if (
        not wrapper.merged
        and (packed := vars(wrapper).pop("packed_before_merge", None)) is not None
    ):
        dense = wrapper.get_param()
        _replace(wrapper, packed.to(dense.device, dense.dtype))


@wraps(_pefts_merge)
def _merge(self: Any, *arguments: Any, **options: Any) -> None:
    """The weight becomes dense, since rounding it again would erase most of the adapter."""
    if isinstance(packed := self.get_param(), FrozenWeight):
        vars(self)["packed_before_merge"] = packed.detach()
        _replace(self, packed._dense().contiguous())
    try:
        _pefts_merge(self, *arguments, **options)
    finally:
        _restore_if_unmerged(self)


@wraps(_pefts_unmerge)
def _unmerge(self: Any) -> None:
    _pefts_unmerge(self)
    _restore_if_unmerged(self)


@wraps(_pefts_unload)
def _unload(self: Any, *arguments: Any, **options: Any) -> Any:
    """A model with no packed weight left is a plain one."""
    model: Any = _pefts_unload(self, *arguments, **options)
    is_ours = getattr(model, "quantization_method", None) == "tokenyard"
    if is_ours and not any(is_packed(weight) for weight in model.parameters()):
        model.hf_quantizer.remove_quantization_config(model)
    return model


ParamWrapper.forward = _forward  # type: ignore[method-assign]
ParamWrapper.merge, ParamWrapper.unmerge = _merge, _unmerge  # type: ignore[method-assign]
BaseTuner._unload_and_optionally_merge = _unload  # type: ignore[method-assign]


def take_over(wrapper: Module) -> str | None:
    """Returns why the wrapper's adapters are not taken in factors, if they are not."""
    # accelerate's hooks keep the method that they found, which may be older than this module.
    if getattr(vars(wrapper).get("_old_forward"), "__func__", None) is _pefts_forward:
        vars(wrapper)["_old_forward"] = _forward.__get__(wrapper)
    return obstacle(wrapper)
