"""Pickles name classes and functions by their modules, so each one gets its public name."""

import sys
from types import ModuleType

import torch

# Releases 0.1 and 0.2 pickled these records under private modules, some of which have moved since.
_OLD_MODULES = {
    "tokenyard._experts.activation": ("Activation", "tokenyard._activation"),
    "tokenyard.nn._moe": ("RoutingStats", "tokenyard._moe"),
    "tokenyard._ops.plan": ("Plan", "tokenyard._plan"),
}


def use_public_names(*modules: ModuleType) -> None:
    for module in modules:
        for name in module.__all__:
            if isinstance(value := getattr(module, name), type):
                value.__module__ = module.__name__


def open_old_pickles() -> None:
    """A program that allows a record for `torch.load` allows it under today's name alone."""
    for name, (record, older_name) in _OLD_MODULES.items():
        module = sys.modules[older_name] = sys.modules[name]
        aliases = [(getattr(module, record), f"{old}.{record}") for old in (name, older_name)]
        torch.serialization.add_safe_globals([*aliases])
