"""These records describe a layer. Their flat form follows src/torch/arguments.h."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation, check_activation, codes
from tokenyard._experts.lora import LoRA, factors_of
from tokenyard._formats.frozen import FrozenWeight, parts_of
from tokenyard._ops.plan import Plan, check_plan
from tokenyard._runtime import checks
from tokenyard._runtime.library import translating
from tokenyard._runtime.operator import PLAIN, constant_when_compiled

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


class Linear(NamedTuple):
    """This is one weight of every expert, with its bias and its adapter."""

    weight: Tensor
    bias: Tensor | None = None
    lora: LoRA | None = None
    flips: bool = False
    """The weight is `[E, in, out]`. Only `flat` takes that, and spares a decoding step its view."""

    def upright(self) -> "Linear":
        return Linear(self.weight.mT, self.bias, self.lora) if self.flips else self

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, *(self.lora or ())[:2]

    def flat(self, weight_name: str, lora_name: str = "lora") -> tuple[Any, ...]:
        factors = factors_of("expert_mlp", lora_name, self.lora)
        return *parts_of(self.weight, weight_name, self.flips), self.bias, *factors

    def to(self, dtype: torch.dtype | None) -> "Linear":
        return Linear(_converted(self.weight, dtype), _converted(self.bias, dtype), self.lora)


class Layer(NamedTuple):
    """One call of `expert_mlp`. Its routing is ids, a plan, or ids together with their plan."""

    x: Tensor
    weights: Tensor
    up: Linear
    down: Linear
    activation: AnyActivation
    add: Tensor | None = None
    ids: Tensor | None = None
    plan: Plan | None = None
    allow_fp8: bool = False

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.weights, self.add, *self.up.tensors(), *self.down.tensors()

    def flat(self) -> tuple[Any, ...]:
        """With a function for an activation, the operators are given SwiGLU, and do not use it."""
        x, weights, up, down, activation, add, ids, plan, allow_fp8 = self
        return (
            *(x, weights, add, ids, *flat_plan(plan)),
            *up.flat("expert_mlp: w_up", "lora_up"),
            *down.flat("expert_mlp: w_down", "lora_down"),
            *codes(activation if isinstance(activation, Activation) else SWIGLU),
            allows_tf32(x),
            checks.boolean("expert_mlp", "allow_fp8", allow_fp8),
        )

    def to(self, dtype: torch.dtype | None) -> "Layer":
        """Converts the floats that meet in a GEMM, if there is a dtype."""
        x, up, down = _converted(self.x, dtype), self.up.to(dtype), self.down.to(dtype)
        return self._replace(x=x, up=up, down=down)

    def check_types(self) -> None:
        """C++ checks all the rest."""
        op, up, down = "expert_mlp", self.up, self.down
        for name, value in dict(
            x=self.x, weights=self.weights, w_up=up.weight, w_down=down.weight
        ).items():
            checks.tensor(op, name, value)
        for name, optional in dict(b_up=up.bias, b_down=down.bias, add=self.add).items():
            checks.optional_tensor(op, name, optional)
        check_activation(op, self.activation)
        factors_of(op, "lora_up", up.lora), factors_of(op, "lora_down", down.lora)
        if self.plan is not None:
            check_arrays(op, self.plan)
        elif not isinstance(self.ids, Tensor):
            raise checks.wrong_type(op, "routing", self.ids, "expert ids or a Plan")


def _converted(tensor: Any, dtype: torch.dtype | None) -> Any:
    stays = dtype is None or tensor is None or isinstance(tensor, FrozenWeight)
    return tensor if stays or tensor.dtype not in FLOATS else tensor.to(dtype)


def flat_plan(plan: Plan | None) -> tuple[Tensor | None, ...]:
    return (None, None, None) if plan is None else (plan.rows, plan.sources, plan.offsets)


def check_arrays(op: str, plan: Plan) -> None:
    check_plan(op, plan)
    for name in "rows", "sources", "offsets":
        checks.tensor(op, f"plan.{name}", getattr(plan, name))


@constant_when_compiled
def _torch_allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def allows_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cuda and _torch_allows_tf32()


def autocast_dtype(rows: Tensor) -> torch.dtype | None:
    """Gives the dtype in which autocast wants the GEMMs of these tokens or rows to run."""
    device = rows.device.type
    casts = device in ("cuda", "cpu") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts and rows.dtype in FLOATS[:3] else None


def check_ahead(check: Callable[..., Any], flat: tuple[Any, ...], *options: Any) -> None:
    """Runs an operator's checks for a call that will not reach them at once, or at all.

    Traced code leaves them to the operators that it does reach.
    """
    if torch.compiler.is_compiling() or torch._guards.detect_fake_mode(flat) is not None:
        return
    plain = [
        torch.empty((), dtype=t.dtype, device=t.device).expand(t.shape)
        if isinstance(t, Tensor) and type(t) not in PLAIN
        else t
        for t in flat
    ]
    with torch.no_grad():
        translating(check, *plain, autocast_dtype(flat[0]) is not None, *options)
