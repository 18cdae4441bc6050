"""One expert that every token visits."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._experts.activation import Activation, AnyActivation, codes
from tokenyard._experts.grouped_mm import activate_op


def dense_mlp(x: Tensor, w_up: Tensor, w_down: Tensor, activation: AnyActivation) -> Tensor:
    """Two plain products, which need no plan, around the experts' own activation."""
    pre = functional.linear(x.reshape(-1, x.shape[-1]), w_up)
    if isinstance(activation, Activation):
        own = torch.arange(pre.shape[0], dtype=torch.int32, device=pre.device)
        ones = pre.new_ones(pre.shape[0], 1)
        activated = activate_op(pre, ones, own[:, None], own, *codes(activation))
    else:
        activated = activation(pre).to(pre.dtype)
    return functional.linear(activated, w_down).view(x.shape)
