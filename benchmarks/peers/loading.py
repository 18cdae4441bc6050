"""Imports one file of another project's package, without the heavy rest of that package."""

import importlib
import sys
import types
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[2] / "build" / "peers"
"""Where `make peers` unpacks them. They stay off the path, as their own imports would fail."""


def load(name: str, stand_ins: Mapping[str, Mapping[str, Any]] | None = None) -> Any:
    """Imports the module `name` without running any `__init__.py` beside or above it.

    `stand_ins` gives the contents of modules that it imports, but that need a compiled extension.
    Raises ImportError if the package is missing.
    """
    root = name.partition(".")[0]
    spec = PathFinder.find_spec(root, [str(FOLDER), *sys.path])
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"{root} is not installed")
    top = Path(next(iter(spec.submodule_search_locations)))
    contents: dict[str, Mapping[str, Any]] = {
        ".".join(folder.relative_to(top.parent).parts): {"__path__": [str(folder)]}
        for folder in [top, *top.glob("*/"), *top.glob("*/*/")]
        if folder.is_dir()
    }
    contents.pop(name, None)
    contents.update(stand_ins or {})

    def take_out() -> dict[str, types.ModuleType]:
        names = [n for n in sys.modules if n in contents or n.partition(".")[0] == root]
        return {n: sys.modules.pop(n) for n in names}

    before = take_out()
    try:
        for module_name, members in contents.items():
            module = sys.modules[module_name] = types.ModuleType(module_name)
            vars(module).update(members)
            parent, _, child = module_name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
        return importlib.import_module(name)
    finally:
        take_out()
        sys.modules.update(before)
