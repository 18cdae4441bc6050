"""Loads the compiled library."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import torch

_OLDEST_TORCH = (2, 10)
_FILE = "libtokenyard_torch.so"
# What torch may raise for an operator's error.
ERRORS = (RuntimeError, ValueError, IndexError)


class BuildInfo(TypedDict):
    version: str
    cuda_architectures: list[str] | None
    cpu_isa: str
    gemm: str


def _load() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"tokenyard needs torch 2.10 or newer, but found {torch.__version__}. "
            "Upgrade it with `pip install --upgrade torch`."
        )
    # An editable install has two folders: the source and the build.
    for folder in sys.modules["tokenyard"].__path__:
        if (path := Path(folder, _FILE)).exists():
            torch.ops.load_library(str(path))
            return
    raise ImportError(f"tokenyard's {_FILE} is missing; build it with `pip install .`")


_load()


def translated(error: Exception) -> Exception:
    """Gives the exception that an operator's error names at the start of its text, if it does."""
    kind, _, text = str(error).partition(": ")
    kinds: tuple[type[Exception], ...] = ValueError, IndexError, torch.OutOfMemoryError
    return next((known(text) for known in kinds if known.__name__ == kind), error)


def translating(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a bare operator, and raises the exception that its error names."""
    try:
        return operator(*arguments)
    except ERRORS as error:
        raise translated(error) from None


def build_info() -> BuildInfo:
    """Describes this build.

    Returns a dict of `version`, `cuda_architectures` (such as `["80", "90"]`, or None in a
    CPU-only build), `cpu_isa`, the instruction set that the CPU kernels use, and `gemm`, which is
    the setting of TOKENYARD_GEMM: "auto", "portable" or "torch".
    """
    version, architectures, cpu_isa, gemm = translating(torch.ops.tokenyard.build_info.bare)
    return BuildInfo(
        version=version,
        cuda_architectures=architectures.split(",") if architectures else None,
        cpu_isa=cpu_isa,
        gemm=gemm,
    )
