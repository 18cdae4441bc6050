"""Checks of Python types and options. Operators check their tensors in C++."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

MAX_INDEX = 2**31 - 1


def wrong_type(op: str, name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{op}: {name} is of type {type(value).__name__}, but must be {expected}")


def tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise wrong_type(op, name, value, "a tensor")


def optional_tensor(op: str, name: str, value: object) -> None:
    if value is not None and not isinstance(value, torch.Tensor):
        raise wrong_type(op, name, value, "a tensor or None")


def integer(op: str, name: str, value: Any, low: int = 0, high: int = MAX_INDEX) -> int:
    """Returns `value` as an int in [low, high]. A traced size is left for C++ to check."""
    if isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool):
        raise wrong_type(op, name, value, "an int")
    try:
        number: int = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        raise wrong_type(op, name, value, "an int") from None
    if not torch.compiler.is_compiling() and not low <= number <= high:
        raise ValueError(f"{op}: {name} is {number}, but must be {low} to {high}")
    return number


def boolean(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(op, name, value, "True or False")
    return value


def has_dimensions(value: object) -> bool:
    """True of any library's array. Older compilers cannot ask a number for an attribute."""
    return not isinstance(value, (int, float, str)) and getattr(value, "ndim", 0) > 0


def one_of(op: str, name: str, value: object, choices: tuple[Any, ...]) -> int:
    """Returns the position of `value` among `choices`."""
    is_array = isinstance(value, torch.Tensor) or has_dimensions(value)
    if is_array or value not in choices:
        given = f"of type {type(value).__name__}" if is_array else repr(value)
        names = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{op}: {name} is {given}, but must be one of {names}")
    return choices.index(value)


def number(op: str, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise wrong_type(op, name, value, "a number")
    return float(value)


def describe(value: torch.Tensor) -> str:
    return f"{value.dtype} {list(value.shape)}"


def dimensions(op: str, name: str, value: Any, *sizes: str) -> None:
    tensor(op, name, value)
    if value.dim() != len(sizes):
        raise ValueError(
            f"{op}: {name} has shape {list(value.shape)}, but must be [{', '.join(sizes)}]"
        )


def like(
    op: str, name: str, value: Any, shape: Sequence[int], other_name: str, other: torch.Tensor
) -> None:
    """Checks that a tensor has `shape`, which follows from `other`, and is on its device."""
    tensor(op, name, value)
    if value.shape != tuple(shape):
        raise ValueError(
            f"{op}: {name} has shape {list(value.shape)}, but must be {list(shape)} "
            f"to match {other_name} {list(other.shape)}"
        )
    if value.device != other.device:
        raise ValueError(
            f"{op}: {name} is on {value.device}, but {other_name} is on {other.device}"
        )
