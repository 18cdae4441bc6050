"""expert_mlp."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._experts import fused, grouped_mm
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation, codes
from tokenyard._experts.arguments import (
    LayerArguments,
    allows_tf32,
    autocast_dtype,
    check_ahead,
    converted,
    layer_arguments,
    parts_of,
)
from tokenyard._experts.linear import grouped_linear
from tokenyard._experts.lora import LoRA, factors_of
from tokenyard._experts.path import is_foreign, may_use_torch, path_of, uses_torch
from tokenyard._formats.weight import QuantizedWeight
from tokenyard._ops.movement import combine, dispatch
from tokenyard._ops.plan import Plan, plan
from tokenyard._runtime import checks
from tokenyard._runtime.library import ERRORS, translated
from tokenyard._runtime.operator import are_plain, bare_operator

_bare_inference = bare_operator("expert_mlp_inference")
_is_autocasting = torch._C._is_any_autocast_enabled


def with_late_addend(x: Tensor, out: Tensor, add: Tensor | None) -> Tensor:
    """The result in x's shape and dtype. Where autocast has narrowed x, `add` joins only here."""
    if out.dim() != x.dim():
        out = out.view(x.shape)
    if add is not None:
        out = out.float() + add
    return out if out.dtype == x.dtype else out.to(x.dtype)


def wants_grad(tensors: tuple[Any, ...]) -> bool:
    """An exported program may be given inputs that do."""
    return torch.is_grad_enabled() and (
        torch.compiler.is_exporting()
        or any(
            isinstance(t, Tensor) and t.requires_grad and not isinstance(t, QuantizedWeight)
            for t in tensors
        )
    )


def is_streamed(ids: Tensor, w_down: Tensor, dtype: torch.dtype) -> bool:
    """Whether a call without gradients surely is. Not if the number of slots depends on data."""
    fits = ids.numel() <= path_of(w_down, dtype).most_streamed_slots
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_or_false(fits)
    return fits


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    lora: LoRA | None

    def apply(self, rows: Tensor, planned: Plan) -> Tensor:
        out = grouped_linear(rows, self.weight, planned, self.bias)
        if self.lora is None:
            return out
        low = grouped_linear(rows, self.lora.a.to(rows.dtype), planned) * self.lora.scale
        return out + grouped_linear(low, self.lora.b.to(low.dtype), planned)


def unfused_rows(
    x: Tensor, planned: Plan, up: Linear, activation: Callable[[Tensor], Tensor], down: Linear
) -> Tensor:
    """Each row's result, before it is weighted, with any function as the activation."""
    rows = activation(up.apply(dispatch(x, planned), planned))
    shape = planned.sources.shape[0], down.weight.shape[2]
    checks.like("expert_mlp", "activation's result", rows, shape, "w_down", down.weight)
    return down.apply(rows.where(planned.sources[:, None] >= 0, 0).to(x.dtype), planned)


def _run(
    given: LayerArguments,
    routing: Tensor | Plan,
    activation: AnyActivation,
    autocast: torch.dtype | None,
) -> Tensor:
    trains, dtype = wants_grad(given), autocast or given.x.dtype
    is_fused = isinstance(activation, Activation)
    is_torchs = is_foreign(given.w_up) or is_foreign(given.w_down)
    lora_up, lora_down = given.loras()
    # PyTorch's GEMM knows neither codes nor factors.
    is_plain = (
        lora_up is None
        and lora_down is None
        and not (
            isinstance(given.w_up, QuantizedWeight) or isinstance(given.w_down, QuantizedWeight)
        )
    )
    if is_plain and not is_torchs and uses_torch(given.w_down, dtype):
        is_torchs = (
            trains or isinstance(routing, Plan) or not is_streamed(routing, given.w_down, dtype)
        )
    if is_fused and not is_torchs:
        return fused.train(converted(given, autocast)) if trains else fused.infer(given, autocast)

    check_ahead(given, is_fused)
    given = converted(given, autocast)
    planned = routing if isinstance(routing, Plan) else plan(routing, given.w_up.shape[0])
    if isinstance(activation, Activation) and is_plain:
        return grouped_mm.expert_mlp(given, planned)
    if isinstance(activation, Activation):
        activation = partial(grouped_mm.activate, given, planned)
    up, down = (
        Linear(given.w_up, given.b_up, lora_up),
        Linear(given.w_down, given.b_down, lora_down),
    )
    rows = unfused_rows(given.x, planned, up, activation, down)
    return combine(rows, planned, given.weights, add=given.add)


def expert_mlp(
    x: Tensor,
    routing: Tensor | Plan,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: AnyActivation = SWIGLU,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    add: Tensor | None = None,
    lora_up: LoRA | None = None,
    lora_down: LoRA | None = None,
) -> Tensor:
    """The whole expert layer: `y[t] = sum_j weights[t, j] * down_e(activation(up_e(x[t])))`.

    For backward it saves its inputs, the plan and the pre-activation. It never waits for the
    device. Given a Plan, a token's result has the same bits in any batch. With ids, few tokens and
    no gradient wanted, it streams the weights, and may differ in the last bits.

    Args:
        x: `[..., H]` floats.
        routing: expert ids `[..., k]`, of which any outside `[0, E)` is skipped, or a Plan.
        weights: floats shaped like the ids, or like `plan.rows`.
        w_up: `[E, 2I, H]`, or `[E, I, H]` if ungated. A transposed view costs no copy.
            It may be a `QuantizedWeight`, which is frozen.
        w_down: `[E, H, I]`, likewise.
        activation: an `Activation`, or any function from `[R, 2I]` to `[R, I]`, which runs unfused.
        b_up: optional `[E, 2I]`, or `[E, I]` if ungated.
        b_down: optional `[E, H]`.
        add: optional floats shaped like x, such as a shared expert's output, which join the sum.
        lora_up: an optional `LoRA` of `w_up`.
        lora_down: likewise, of `w_down`.

    Returns:
        x's shape and dtype. Under autocast the matrix products run in the autocast dtype.

    >>> x, ids, weights = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    >>> expert_mlp(x, ids, weights, torch.randn(4, 24, 16), torch.randn(4, 16, 12)).shape
    torch.Size([5, 16])
    """
    # A decoding step is over sooner than the general way below would be through Python.
    up, up_scales, up_zeros, up_packing = parts_of("expert_mlp: w_up", w_up)
    down, down_scales, down_zeros, down_packing = parts_of("expert_mlp: w_down", w_down)
    up_a, up_b, up_scale = factors_of("expert_mlp", "lora_up", lora_up)
    down_a, down_b, down_scale = factors_of("expert_mlp", "lora_down", lora_down)
    optional = b_up, b_down, up_a, up_b, down_a, down_b, add
    if (
        are_plain((x, routing, weights, up, down), optional)
        and isinstance(activation, Activation)
        and not (x.is_meta or _is_autocasting() or may_use_torch(x.device))
    ):
        tensors = x, weights, up, down, *optional, routing, None, None
        packed = up_scales, up_zeros, down_scales, down_zeros, up_packing, down_packing
        try:
            out: Tensor = _bare_inference(
                *tensors, *packed, up_scale, down_scale, *codes(activation), allows_tf32(x), None
            )
        except ERRORS as error:
            raise translated(error) from None
        return out

    given = layer_arguments(
        x, routing, weights, w_up, w_down, activation, b_up, b_down, add, lora_up, lora_down
    )
    autocast = autocast_dtype(x)
    late = add if autocast not in (None, x.dtype) else None
    if late is not None or x.is_meta:
        check_ahead(given, isinstance(activation, Activation))
    if late is not None:
        given = given._replace(add=None)
    return with_late_addend(x, _run(given, routing, activation, autocast), late)
