"""Joins a compiled operator to its fake and autograd rules, and calls it the cheapest way."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tokenyard._runtime.library import ERRORS, translated, translating

Gradients = tuple[torch.Tensor | None, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
Save = Callable[[Any, tuple[Any, ...], Any], None]


_is_transforming = torch._C._are_functorch_transforms_active
_any_requires_grad = torch._C._any_requires_grad
PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_OR_OPTION = PLAIN | {type(None), list, float, int, bool}
_written_in_python: dict[str, Callable[..., Any]] = {}


def define(name: str, schema: str, function: Callable[..., Any]) -> str:
    """Makes an operator of a function that calls others, so that tracing does not look inside."""
    torch.library.define(f"tokenyard::{name}", schema)
    torch.library.impl(f"tokenyard::{name}", "CompositeExplicitAutograd", function)
    _written_in_python[name] = function
    return name


def bare_operator(name: str) -> Callable[..., Any]:
    """Gives a compiled operator with no autograd rule, whose errors are not yet `translated`."""
    overload: Callable[..., Any] = getattr(torch.ops.tokenyard, name).bare
    return getattr(overload, "_op", overload)  # That saves a Python call.


def argument_names(name: str) -> list[str]:
    return [
        argument.name for argument in getattr(torch.ops.tokenyard, name).default._schema.arguments
    ]


def constant_when_compiled(function: _Function) -> _Function:
    """Acts as `torch.compiler.assume_constant_result`, but spares the slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_plain_call(arguments: tuple[Any, ...]) -> bool:
    """Says whether all tensors are ordinary ones, in a call that no transform records."""
    return (
        _PLAIN_OR_OPTION.issuperset(map(type, arguments))
        and not (is_grad_enabled() and _any_requires_grad(*arguments))
        and forward_ad._current_level < 0
        and not _is_transforming()
    )


def bind(
    name: str,
    fake: Callable[..., Any],
    save: Save | None = None,
    backward: Callable[..., Gradients] | None = None,
) -> Callable[..., Any]:
    """Returns a function that calls the operator `name` with positional arguments.

    `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as in `torch.autograd.Function`.
    They serve three wrappers, because only the slowest ones work in every setting.
    """
    overloads = getattr(torch.ops.tokenyard, name)
    traced = overloads.default
    fake = _on_one_device(traced._schema, fake)
    torch.library.register_fake(traced, fake)
    if name in _written_in_python:
        bare = _direct(traced, _written_in_python[name])
    else:
        torch.library.register_fake(overloads.bare, fake)
        bare = bare_operator(name)

    def run(*args: Any) -> Any:
        output = translating(bare, *args)
        return tuple(output) if isinstance(output, list) else output  # Autograd tracks no list.

    if save is None or backward is None:
        return lambda *args: traced(*args) if is_compiling() else run(*args)

    def run_and_save(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        save(ctx, args, output)
        return output

    torch.library.register_autograd(traced, backward, setup_context=save)
    quick = _function(name, forward=run_and_save, backward=backward)
    # torch.func needs this form. Having no jvp, it refuses forward mode rather than give zeros.
    transformable = _function(name, forward=run, setup_context=save, backward=backward)

    def call(*args: Any) -> Any:
        in_forward_mode = forward_ad._current_level >= 0
        if is_compiling():
            if in_forward_mode:
                raise NotImplementedError(f"tokenyard's {name} has no forward-mode derivative")
            return traced(*args)
        if in_forward_mode or _is_transforming():
            return transformable.apply(*args)
        if is_grad_enabled() and _any_requires_grad(*args):
            return quick.apply(*args)
        try:  # This is `run`, without the cost of calling it.
            return bare(*args)
        except ERRORS as error:
            raise translated(error) from None

    return call


def _on_one_device(schema: Any, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta argument sends a call to its fake rule, past the compiled operator's checks."""
    op, names = schema.name.partition("::")[2], [argument.name for argument in schema.arguments]

    def checked(*args: Any) -> Any:
        named = zip(names, args, strict=True)
        (first, device), *others = ((n, t.device) for n, t in named if isinstance(t, torch.Tensor))
        for name, other in others:
            if other != device:
                raise ValueError(f"{op}: {name} is on {other}, but {first} is on {device}")
        return fake(*args)

    return checked


def _direct(traced: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Skips the dispatcher, unless the first tensor is a subclass or has no data."""

    def call(*args: Any) -> Any:
        first = args[0]
        return function(*args) if type(first) in PLAIN and not first.is_meta else traced(*args)

    return call


def bind_final(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Acts as `bind` for a backward operator that has no derivative. Asking for one raises."""

    def refuse(ctx: Any, *grads: Any) -> Gradients:
        raise NotImplementedError(f"tokenyard's {name} has no derivative")

    return bind(name, fake, lambda ctx, inputs, output: None, refuse)


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    """Makes an autograd Function whose nodes read like `CombineBackward`."""
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)
