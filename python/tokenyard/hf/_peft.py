"""Runs PEFT's `target_parameters` adapters in factors. PEFT keeps their parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper

from tokenyard._experts.lora import LoRA
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._forward import ADAPTERS, takes_factors


class FactoredWrapper(ParamWrapper):
    """`patch` makes this the class of a wrapper around experts."""

    def obstacle(self) -> str | None:
        """Why PEFT's own code must form the adapted weight, if it must."""
        if not takes_factors(self.get_base_layer()):
            return "the experts do not run on tokenyard"
        if any(name in self.lora_variant for name in self.active_adapters):
            return "the adapter is a variant of LoRA"
        if self.num_experts == 1:
            return "PEFT adapts a single expert as a matrix"
        return None

    def factors(self, name: str) -> LoRA:
        """As `parameter + scale * b @ a`. PEFT records which way round its product goes."""
        linears: Any = self.lora_A[name], self.lora_B[name]
        a = linears[0].weight.unflatten(0, (self.num_experts, -1))
        b = linears[1].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        if not getattr(self, "_did_swap_in_out_features", False):
            a, b = b.mT, a.mT
        return LoRA(a, b, self.scaling[name])

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        if self.obstacle() is not None:
            with super()._activate_lora(active_adapters):
                yield
            return
        experts = self.get_base_layer()
        before = getattr(experts, ADAPTERS)
        own = [(self.parameter_name, self.factors(n)) for n in active_adapters if n in self.lora_A]
        setattr(experts, ADAPTERS, (*before, *own))
        try:
            yield
        finally:
            setattr(experts, ADAPTERS, before)

    def merge(self, *arguments: Any, **options: Any) -> None:
        if isinstance(self.get_param(), QuantizedWeight):
            name = self.parameter_name
            raise ValueError(
                f"an adapter cannot be merged into {name} while that is packed. Save the adapter "
                "and merge it into the model loaded without `quantize=`, or unpack each weight: "
                f"`experts.{name} = torch.nn.Parameter(experts.{name}.dequantize(), False)`"
            )
        super().merge(*arguments, **options)


def take_over(wrapper: torch.nn.Module) -> str | None:
    """Returns why its adapters are not taken in factors, if they are not."""
    if type(wrapper) not in (ParamWrapper, FactoredWrapper):
        return f"{type(wrapper).__name__} is not PEFT's own wrapper"
    own: Any = wrapper
    if own.parameter_name not in ("gate_up_proj", "up_proj", "down_proj"):
        return f"PEFT forms the adapted {own.parameter_name} itself"
    setattr(own.get_base_layer(), ADAPTERS, ())
    own.__class__ = FactoredWrapper
    reason: str | None = own.obstacle()
    return reason
