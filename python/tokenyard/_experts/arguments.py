"""The arguments of the expert layer's operators, as records. C++ checks their tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation, check_activation, codes
from tokenyard._experts.lora import LoRA, factors_of
from tokenyard._formats.formats import FORMATS
from tokenyard._formats.weight import QuantizedWeight, packing_of
from tokenyard._ops.plan import Plan, check_plan
from tokenyard._runtime import checks
from tokenyard._runtime.library import ERRORS, translated
from tokenyard._runtime.operator import PLAIN, Gradients, bare_operator, constant_when_compiled

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)


class LayerArguments(NamedTuple):
    """Those that can have gradients come first, in the order in which C++ returns these."""

    x: Tensor
    weights: Tensor
    w_up: Tensor
    w_down: Tensor
    b_up: Tensor | None
    b_down: Tensor | None
    up_a: Tensor | None
    """This and the next three are LoRA's factors."""
    up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    add: Tensor | None
    routing: Tensor
    """Expert ids, or with the next two a plan's rows."""
    sources: Tensor | None
    offsets: Tensor | None
    up_scales: Tensor | None
    """This and the next five are empty until `in_parts` takes a packed weight apart."""
    up_zeros: Tensor | None
    down_scales: Tensor | None
    down_zeros: Tensor | None
    up_packing: list[int]
    down_packing: list[int]
    up_scale: float
    down_scale: float
    kind: int
    layout: int
    alpha: float
    limit: float
    up_offset: float
    allow_tf32: bool

    def loras(self) -> tuple[LoRA | None, LoRA | None]:
        def of(a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
            return None if a is None or b is None else LoRA(a, b, scale)

        return of(self.up_a, self.up_b, self.up_scale), of(
            self.down_a, self.down_b, self.down_scale
        )


class LinearArguments(NamedTuple):
    rows: Tensor
    weight: Tensor
    bias: Tensor | None
    plan_rows: Tensor
    sources: Tensor
    offsets: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    packing: list[int]
    allow_tf32: bool


Arguments = TypeVar("Arguments", LayerArguments, LinearArguments)
# The tensors that meet in a GEMM.
_OPERANDS = ("x", "w_up", "w_down", "b_up", "b_down", "rows", "weight", "bias")
_WEIGHTS = {"w_up": "up_", "w_down": "down_", "weight": ""}
_check_layer, _check_linear = bare_operator("check_layer"), bare_operator("check_linear")


@constant_when_compiled
def _torch_allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def allows_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cuda and _torch_allows_tf32()


def _check_types(op: str, required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    for name, value in required.items():
        checks.tensor(op, name, value)
    for name, value in optional.items():
        checks.optional_tensor(op, name, value)


def _arrays(op: str, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    check_plan(op, plan)
    arrays = {"plan.rows": plan.rows, "plan.sources": plan.sources, "plan.offsets": plan.offsets}
    _check_types(op, arrays, {})
    return plan.rows, plan.sources, plan.offsets


def layer_arguments(
    x: Tensor,
    routing: Tensor | Plan,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: AnyActivation,
    b_up: Tensor | None,
    b_down: Tensor | None,
    add: Tensor | None,
    lora_up: LoRA | None,
    lora_down: LoRA | None,
) -> LayerArguments:
    """Checks Python's types. With a function for an activation, the record's own is not used."""
    op = "expert_mlp"
    required = dict(x=x, weights=weights, w_up=w_up, w_down=w_down)
    _check_types(op, required, dict(b_up=b_up, b_down=b_down, add=add))
    check_activation(op, activation)
    if not isinstance(routing, (Tensor, Plan)):
        raise checks.wrong_type(op, "routing", routing, "expert ids or a Plan")
    slots = (routing, None, None) if isinstance(routing, Tensor) else _arrays(op, routing)
    fused = codes(activation if isinstance(activation, Activation) else SWIGLU)
    up_a, up_b, up_scale = factors_of(op, "lora_up", lora_up)
    down_a, down_b, down_scale = factors_of(op, "lora_down", lora_down)
    tensors = x, weights, w_up, w_down, b_up, b_down, up_a, up_b, down_a, down_b, add
    packed: tuple[Any, ...] = None, None, None, None, [], []
    return LayerArguments._make(
        (*tensors, *slots, *packed, up_scale, down_scale, *fused, allows_tf32(x))
    )


def linear_arguments(
    rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None
) -> LinearArguments:
    op = "grouped_linear"
    _check_types(op, dict(rows=rows, weight=weight), dict(bias=bias))
    return LinearArguments(
        rows, weight, bias, *_arrays(op, plan), None, None, [], allows_tf32(rows)
    )


def parts_of(name: str, weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, list[int]]:
    """Its values or codes, scales, zeros and packing."""
    if not isinstance(weight, QuantizedWeight):
        return weight, None, None, []
    if weight._is_transposed:
        raise ValueError(
            f"{name} is a transposed QuantizedWeight, but must be packed along its inputs"
        )
    return weight.codes, weight.scales, weight.zeros, packing_of(weight)


def in_parts(given: Arguments) -> Arguments:
    """As the operators take them, with any packed weight taken apart."""
    changed: dict[str, Any] = {}
    for name, prefix in _WEIGHTS.items():
        if name in given._fields and isinstance(getattr(given, name), QuantizedWeight):
            names = name, f"{prefix}scales", f"{prefix}zeros", f"{prefix}packing"
            changed.update(zip(names, parts_of(name, getattr(given, name)), strict=True))
    return given._replace(**changed) if changed else given


def inputs_of(stored_shape: Sequence[int], packing: Sequence[int]) -> int:
    """Of a weight that an operator was given."""
    return stored_shape[2] * (list(FORMATS.values())[packing[0]].per_byte if packing else 1)


def autocast_dtype(lead: Tensor) -> torch.dtype | None:
    """The dtype in which autocast wants the GEMMs of these tokens or rows to run."""
    device = lead.device.type
    casts = device in ("cuda", "cpu") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts and lead.dtype in FLOATS[:3] else None


def converted(given: Arguments, dtype: torch.dtype | None) -> Arguments:
    """With its floats that meet in a GEMM in `dtype`, if there is one."""
    if dtype is None:
        return given
    changed: dict[str, Any] = {
        name: t.to(dtype)
        for name, t in zip(given._fields, given, strict=True)
        if name in _OPERANDS and isinstance(t, Tensor) and t.dtype in FLOATS and t.dtype != dtype
        if not isinstance(t, QuantizedWeight)
    }
    return given._replace(**changed)


def check_ahead(given: Arguments, is_fused: bool = True) -> None:
    """The operators' checks, for a call that will not reach them at once, or at all.

    Traced code leaves them to the operators that it does reach.
    """
    if torch.compiler.is_compiling() or torch._guards.detect_fake_mode(given) is not None:
        return
    plain = [
        torch.empty((), dtype=t.dtype, device=t.device).expand(t.shape)
        if isinstance(t, Tensor) and type(t) not in PLAIN
        else t
        for t in in_parts(given)
    ]
    autocasts = autocast_dtype(given[0]) is not None
    try:
        with torch.no_grad():
            if isinstance(given, LayerArguments):
                _check_layer(*plain, is_fused, autocasts)
            else:
                _check_linear(*plain, autocasts)
    except ERRORS as error:
        raise translated(error) from None


def wanted_bits(wanted: Sequence[bool]) -> int:
    return sum(1 << place for place, wants in enumerate(wanted) if wants)


def in_their_places(grads: Iterable[Tensor], wanted: Sequence[bool]) -> Gradients:
    """A backward operator returns only the wanted gradients, and autograd needs None for others."""
    remaining = iter(grads)
    return tuple(next(remaining) if wants else None for wants in wanted)


def fake_gradients(inputs: Sequence[Any], wanted: int, stacks: Sequence[Tensor]) -> list[Tensor]:
    """Dense, but a transposed one of the weight `stacks` has a transposed gradient."""
    return [
        t.new_empty(t.mT.shape).mT
        if any(t is stack for stack in stacks) and is_transposed(t)
        else t.new_empty(t.shape)
        for place, t in enumerate(inputs)
        if wanted >> place & 1
    ]


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and weight.stride(2) != 1
