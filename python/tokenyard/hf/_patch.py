"""`hf.patch` makes a loaded model's experts run on tokenyard."""

from typing import Any

import torch
from torch.nn import Module

from tokenyard._experts.activation import Activation
from tokenyard._runtime import checks
from tokenyard.hf import _routers
from tokenyard.hf._forward import (
    has_hook,
    is_llama4_experts,
    is_peft_wrapper,
    register,
    unknown_option,
)
from tokenyard.hf._gates import activation_of, plain_gate_of

_UNKNOWN_GATE = "its gate is not one that an Activation expresses"


def _unwrapped(module: Any) -> tuple[list[Module], list[Module]]:
    """Returns the modules inside PEFT's wrappers, and those wrappers that adapt a parameter.

    There are several modules if `modules_to_save` has made a copy for each adapter.
    """
    if is_peft_wrapper(module):
        inner, wrappers = _unwrapped(module.base_layer)
        return inner, [module, *wrappers]
    if "modules_to_save" in module._modules:
        return [module.original_module, *module.modules_to_save.values()], []
    return [module], []


def _holds_experts(name: str, module: Module) -> bool:
    kind = type(module).__name__
    return (
        has_hook(module)
        or name.endswith(".experts")
        or (kind.endswith("Experts") and "Shared" not in kind)
    )


def _switch(parent: Module, experts: Any) -> str:
    if is_llama4_experts(experts):
        from tokenyard.hf import _llama4

        if reason := _llama4.take_over(parent, experts):
            return f"untouched: {reason}"
        return (
            "fused"
            if isinstance(plain_gate_of(experts), Activation)
            else f"unfused: {_UNKNOWN_GATE}"
        )
    if not has_hook(experts):
        return f"untouched: {type(experts).__name__} takes no experts back end"
    experts.config._experts_implementation = "tokenyard"
    if option := unknown_option(experts):
        return f"untouched: tokenyard does not know its option {option}"
    if getattr(experts, "has_post_expert_norm", False):
        return "unfused: a norm follows each expert"
    return (
        "fused" if isinstance(activation_of(experts), Activation) else f"unfused: {_UNKNOWN_GATE}"
    )


def patch(model: torch.nn.Module, *, allow_fp8: bool | None = None) -> dict[str, str]:
    """Switches a loaded model over to tokenyard, in place. Its state dict keeps its keys.

    PEFT's `target_parameters` adapters then run in factors, those that are added later too.
    Routers whose rule is known run on `route`. Llama 4 runs only the experts that a token chose.

    Args:
        model: any module that holds transformers' experts.
        allow_fp8: as in `expert_mlp`. None leaves it as it is, which at first is False.

    Returns:
        For each block of experts, by name: "fused", "unfused: why" or "untouched: why".
    """
    if not isinstance(model, Module):
        raise checks.wrong_type("hf.patch", "model", model, "a torch.nn.Module")
    if allow_fp8 is not None:
        checks.boolean("hf.patch", "allow_fp8", allow_fp8)
    register()
    report: dict[str, str] = {}
    modules = dict(model.named_modules())
    for name, module in modules.items():
        copies, wrappers = _unwrapped(module)
        is_inside = any(name.startswith(f"{done}.") for done in report)
        if is_inside or not _holds_experts(name, copies[0]):
            continue
        block = modules[name.rpartition(".")[0]]
        for experts in copies:
            report[name] = _switch(block, experts)
            if allow_fp8 is not None:
                vars(experts)["tokenyard_allows_fp8"] = allow_fp8
        if report[name].startswith("untouched"):
            continue
        for sibling in block.children() if has_hook(copies[0]) else ():
            for router in _unwrapped(sibling)[0]:
                _routers.take_over(router, copies[0].config)
        for wrapper in wrappers:
            from tokenyard.hf import _peft

            if reason := _peft.take_over(wrapper):
                report[name] = f"unfused: {reason}"
    return report
