"""These scale and measure the gradients of experts that are split between ranks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from tokenyard._runtime import checks
from tokenyard.distributed._shards import is_dtensor, layers_by_weight


class Divisor:
    """A gradient hook. An expert's gradient is a sum over ranks, where the others are means."""

    __torch_unserializable__ = True  # Saving the parameter need not warn of this hook.

    def __init__(self, value: float) -> None:
        self.value = value

    def __call__(self, grad: Tensor) -> Tensor:
        return grad if self.value == 1 else grad / self.value

    def attach(self, parameter: Tensor) -> None:
        """A parameter gets one divisor at most. A frozen one gets it too, as it may be thawed."""
        if not any(
            isinstance(hook, Divisor) for hook in (parameter._backward_hooks or {}).values()
        ):
            was_trained = parameter.requires_grad
            parameter.requires_grad_().register_hook(self)
            parameter.requires_grad_(was_trained)


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients so that their 2-norm, over all ranks' experts, is at most `max_norm`.

    It takes the parameters of a model from `fully_shard` or `data_parallel`, or of a plain one.
    Every rank must call it.

    Returns:
        The norm before clipping, as a plain scalar that is the same on all ranks.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip_grad_norm_([weight], 1.0)
    tensor(5.)
    """
    op = "distributed.clip_grad_norm_"
    if not checks.number(op, "max_norm", max_norm) >= 0:
        raise ValueError(f"{op}: max_norm is {max_norm}, but must be at least 0")
    # PyTorch cannot take the norm of tensors on several meshes at once.
    alike: dict[Any, list[Any]] = defaultdict(list)
    groups = {weight: layer.group for weight, layer in layers_by_weight().items()}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        checks.tensor(op, "a parameter", parameter)
        grad: Any = parameter.grad
        if grad is not None:
            where = (grad.device_mesh, grad.placements) if is_dtensor(grad) else None
            alike[where or groups.get(id(parameter))].append(parameter)

    norms = []
    for where, members in alike.items():
        norm: Any = get_total_norm([member.grad for member in members])
        norm = norm.to(torch.promote_types(norm.dtype, torch.float32))
        if is_dtensor(norm):
            norm = norm.full_tensor()
        elif where is not None:
            dist.all_reduce(norm.square_(), group=where)
            norm.sqrt_()
        norms.append(norm)
    total = get_total_norm(norms)
    for members in alike.values():
        clip_grads_with_norm_(members, max_norm, total)
    return total
