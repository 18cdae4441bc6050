"""This runs a model's routers on `route`, where their rule is known for certain.

A router keeps its class and its hooks, so PEFT, pickle and transformers' recorders see no change.
The class gets a `forward` that serves the routers that `take_over` has marked, and no others.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tokenyard._runtime.operator import PLAIN
from tokenyard.hf._router_rules import RULES, Routed

_TRIED_TOKENS, _TRIED_HIDDEN = 16, 8
_refused: set[type] = set()


def _stand_in(router: Any, dtype: torch.dtype, generator: torch.Generator) -> Any:
    """It has the router's settings and small random tensors, wherever the real ones lie."""

    def drawn(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        shape = len(tensor), *[_TRIED_HIDDEN] * (tensor.dim() - 1)
        return (torch.randn(shape, generator=generator) / 2).to(dtype)

    other = copy.copy(router)
    for kind in "_parameters", "_buffers":
        vars(other)[kind] = {name: drawn(t) for name, t in vars(router)[kind].items()}
    other.hidden_dim = _TRIED_HIDDEN
    return other


def _by_expert(routed: tuple[Tensor, ...]) -> Tensor:
    logits, weights, ids = routed
    return weights.new_zeros(logits.shape).scatter(1, ids, weights)


def _agrees(router: Any, own: Callable[..., Any], rule: Callable[..., Routed]) -> bool | None:
    """Tries a rule, as a later transformers may change the router. None says that it cannot."""
    generator, takes_bias = torch.Generator().manual_seed(0), own.__code__.co_argcount > 2
    for dtype in torch.float32, torch.bfloat16:
        other = _stand_in(router, dtype, generator)
        arguments = [torch.randn(_TRIED_TOKENS, _TRIED_HIDDEN, generator=generator).to(dtype)]
        arguments += [torch.randn(len(other.weight), generator=generator)] * takes_bias
        if (ours := rule(other, *arguments)) is None:
            return None
        theirs = own(other, *arguments)
        if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
            return False
        # In 16 bits logits tie, and PyTorch breaks ties in no fixed way.
        pairs = [(ours[0], theirs[0]), (_by_expert(ours), _by_expert(theirs))]
        if not all(torch.allclose(*pair) for pair in pairs[: 1 + (dtype == torch.float32)]):
            return False
    return True


def _extend(cls: Any, rule: Callable[..., Routed]) -> None:
    own = cls.forward

    @functools.wraps(own)
    def forward(self: Any, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        config, routed = self.tokenyard_config, None
        is_on = config is not None and config._experts_implementation == "tokenyard"
        if is_on and (torch.compiler.is_compiling() or type(hidden_states) in PLAIN):
            routed = rule(self, hidden_states, *others, **named)
        return routed or own(self, hidden_states, *others, **named)

    cls.forward, cls.tokenyard_config = forward, None


def take_over(router: Any, config: Any) -> None:
    """The router then follows the back end that `config` names for the experts."""
    cls = type(router)
    if (rule := RULES.get(cls.__name__)) is None or cls in _refused:
        return
    if "tokenyard_config" not in vars(cls):
        own = cls.forward
        if not getattr(own, "__globals__", {}).get("__name__", "").startswith("transformers."):
            return  # Another library has replaced it.
        try:
            with (
                torch.device("cpu"),
                torch.autocast("cpu", enabled=False),
                _disable_current_modes(),
            ):
                agrees = _agrees(router, own, rule)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            agrees = False
        if agrees is False:
            _refused.add(cls)
        if not agrees:
            return
        _extend(cls, rule)
    router.tokenyard_config = config
    hooked = getattr(vars(router).get("_old_forward"), "__func__", None)
    if hooked is not None and hooked is getattr(cls.forward, "__wrapped__", None):
        router._old_forward = cls.forward.__get__(router)  # accelerate's hook calls this.
