"""The activation is an operator of its own here, for use around other libraries' GEMMs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._experts.activation import LAYOUTS, Activation, AnyActivation, codes
from tokenyard._experts.gradients import save_arguments, saved_arguments
from tokenyard._ops.plan import Plan
from tokenyard._runtime.operator import Gradients, argument_names, bind, bind_final

_NAMES = argument_names("activate")


def _fake(pre: Tensor, *rest: Any) -> Tensor:
    is_gated = LAYOUTS[(pre, *rest)[_NAMES.index("layout")]] != "ungated"
    return pre.new_empty(pre.shape[0], pre.shape[1] // (2 if is_gated else 1))


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    return *_gradients(*saved_arguments(ctx), grad), *[None] * (len(_NAMES) - 2)


_activate = bind("activate", _fake, save_arguments, _backward)
_gradients = bind_final(
    "activate_backward",
    lambda pre, weights, *rest: (pre.new_empty(pre.shape), weights.new_empty(weights.shape)),
)


def activate(pre: Tensor, weights: Tensor, plan: Plan, activation: Activation) -> Tensor:
    """Gives each row's activation, times its slot's weight."""
    out: Tensor = _activate(pre, weights, plan.rows, plan.sources, *codes(activation))
    return out


def dense_mlp(x: Tensor, w_up: Tensor, w_down: Tensor, activation: AnyActivation) -> Tensor:
    """Runs one expert that every token visits, which needs no plan."""
    pre = functional.linear(x.reshape(-1, x.shape[-1]), w_up)
    if isinstance(activation, Activation):
        own = torch.arange(pre.shape[0], dtype=torch.int32, device=pre.device)
        activated = _activate(
            pre, pre.new_ones(pre.shape[0], 1), own[:, None], own, *codes(activation)
        )
    else:
        activated = activation(pre).to(pre.dtype)
    return functional.linear(activated, w_down).view(x.shape)
