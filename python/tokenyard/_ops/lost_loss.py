"""Makes a loss raise in backward if reentrant checkpointing has cut it off from its inputs.

Reentrant checkpointing runs its function inside an `autograd.Function`, without gradients. Only the
tensors that the function returns are joined to the graph afterwards. A loss that leaves any other
way, as in a list or a nested tuple, would silently act as a constant.
"""

from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo


class _RefuseBackward(torch.autograd.Function):
    """Checkpointing replaces this node by its own on the tensors that its function returns."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(
            "tokenyard: this balance loss or z-loss has no gradient, because it was computed under "
            "reentrant checkpointing and did not leave as a direct output. Pass "
            "use_reentrant=False, or return the loss itself from the checkpointed function."
        )


# `torch.no_grad` leaves forward-mode gradients on, but an `autograd.Function` does not. Dynamo
# cannot trace the call that tells, but it reads a module's attribute and guards on the value.
_modes: Any = ModuleType("modes")
_modes.__getattr__ = lambda name: (
    not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if name == "in_function"
    else getattr(object(), name)
)


class _LostLoss(Tensor):
    """Passes the refusal on to weighted sums and stacks that are made while gradients are off."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            is_loss = isinstance(result, Tensor) and result.is_floating_point() and result.dim() < 2
        is_wanted = function.__name__ not in ("detach", "detach_", "__get__")
        return guarded(result) if is_loss and is_wanted else result


@_disable_dynamo
def _with_refusal(loss: Tensor) -> Tensor:
    with torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
        refusing: Tensor = _RefuseBackward.apply(loss.detach().requires_grad_())
        refusing.__class__ = _LostLoss
    return refusing


def guarded(loss: Tensor) -> Tensor:
    """Returns the loss as it is, unless an `autograd.Function` is keeping it from the graph."""
    return _with_refusal(loss) if not torch.is_grad_enabled() and _modes.in_function else loss
