"""Pickles name classes and functions by their modules, some of which have moved since."""

import sys

import torch

# Each module that a release's pickles can name, where it is now, and its plain records.
_MOVED = {
    "tokenyard._activation": ("tokenyard._experts.activation", "Activation"),
    "tokenyard._moe": ("tokenyard.nn._moe", "RoutingStats"),
    "tokenyard._plan": ("tokenyard._ops.plan", "Plan"),
}


def keep_old_names() -> None:
    """A program that allows a record for `torch.load` allows it under today's name alone."""
    for old, (new, record) in _MOVED.items():
        module = sys.modules[old] = sys.modules[new]
        torch.serialization.add_safe_globals([(getattr(module, record), f"{old}.{record}")])
