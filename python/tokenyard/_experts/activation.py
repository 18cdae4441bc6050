"""An Activation says what an expert does between its two matrices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from tokenyard._runtime import checks

KINDS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
LAYOUTS = ("halves", "interleaved", "ungated")


@dataclass(frozen=True)
class Activation:
    """This is `kind(gate) * (up + up_offset)`, or `kind(x)` if ungated. The default is SwiGLU.

    >>> gpt_oss = Activation(layout="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)
    """

    kind: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    layout: Literal["halves", "interleaved", "ungated"] = "halves"
    """Where the gate is among the up matrix's outputs: the first half, the even ones, or absent."""
    alpha: float = 1.0
    """Makes silu `g * sigmoid(alpha * g)`. The other kinds do not use it."""
    limit: float | None = None
    """First clamps `gate <= limit` and `|up| <= limit`, if there is a gate."""
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        op = "Activation"
        checks.one_of(op, "kind", self.kind, KINDS)
        checks.one_of(op, "layout", self.layout, LAYOUTS)
        checks.number(op, "alpha", self.alpha)
        checks.number(op, "up_offset", self.up_offset)
        if self.limit is not None and not checks.number(op, "limit", self.limit) >= 0:
            raise ValueError(f"{op}: limit is {self.limit}, but must be None or at least 0")


SWIGLU = Activation()
AnyActivation = Activation | Callable[[Tensor], Tensor]


def check_activation(op: str, value: object) -> None:
    if not (isinstance(value, Activation) or callable(value)):
        raise checks.wrong_type(op, "activation", value, "an Activation or a callable")


def up_parts(activation: AnyActivation) -> int:
    """The up matrix's outputs for each of the activation's. A function is taken to have a gate."""
    return 1 if isinstance(activation, Activation) and activation.layout == "ungated" else 2


def codes(activation: Activation) -> tuple[int, int, float, float, float]:
    """Gives the activation as operators take it."""
    limit = math.inf if activation.limit is None else activation.limit
    kind, layout = KINDS.index(activation.kind), LAYOUTS.index(activation.layout)
    return kind, layout, float(activation.alpha), float(limit), float(activation.up_offset)
