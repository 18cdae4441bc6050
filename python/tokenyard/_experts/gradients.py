"""A backward operator is told the places of the wanted gradients, and returns only those."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenyard._runtime.operator import Gradients


def places_of(needs: Iterable[bool]) -> list[int]:
    return [place for place, is_wanted in enumerate(needs) if is_wanted]


def in_their_places(grads: Iterable[Tensor], wanted: Sequence[int], count: int) -> Gradients:
    by_place = dict(zip(wanted, grads, strict=True))
    return tuple(by_place.get(place) for place in range(count))


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and weight.stride(2) != 1


def fake_gradients(names: Sequence[str]) -> Callable[..., list[Tensor]]:
    """Makes a fake rule. Gradients are dense, but a transposed weight's is transposed too."""

    def like(tensor: Tensor, name: str) -> Tensor:
        flips = name in ("weight", "up_weight", "down_weight") and is_transposed(tensor)
        return tensor.new_empty(tensor.mT.shape).mT if flips else tensor.new_empty(tensor.shape)

    def fake(*arguments: Any) -> list[Tensor]:
        return [like(arguments[place], names[place]) for place in arguments[-1]]

    return fake


def _is_saved(value: Any) -> bool:
    """A hook on saved tensors may copy them, but a cache knows a ticket by its address."""
    return isinstance(value, Tensor) and (value.dtype != torch.uint8 or value.stride() != (0, 0, 0))


def save_arguments(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    saved = [value if _is_saved(value) else None for value in inputs]
    ctx.options = [value if own is None else None for value, own in zip(inputs, saved, strict=True)]
    ctx.save_for_backward(*saved)


def saved_arguments(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
    return [option if tensor is None else tensor for tensor, option in pairs]
