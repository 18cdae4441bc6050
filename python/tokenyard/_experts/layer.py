"""`expert_mlp` runs the layer, and `explain` says how it would."""

from typing import Any, cast

import torch
from torch import Tensor

from tokenyard._experts import fused, unfused
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation
from tokenyard._experts.arguments import Layer, Linear, autocast_dtype, check_ahead
from tokenyard._experts.lora import LoRA
from tokenyard._experts.path import is_foreign, may_use_torch, uses_torch
from tokenyard._formats.frozen import FrozenWeight
from tokenyard._ops.plan import Plan
from tokenyard._runtime.library import translating
from tokenyard._runtime.operator import PLAIN, bare_operator, is_plain_call

_bare_inference, _explain = bare_operator("expert_mlp_inference"), bare_operator("explain")
_check_layer = bare_operator("check_layer")
_is_autocasting = torch._C._is_any_autocast_enabled


def wants_grad(tensors: tuple[Any, ...]) -> bool:
    """It is true while exporting, since an exported program may later be given inputs that do."""
    return torch.is_grad_enabled() and (
        torch.compiler.is_exporting()
        or any(
            isinstance(t, Tensor) and t.requires_grad and not isinstance(t, FrozenWeight)
            for t in tensors
        )
    )


def check_layer(layer: Layer) -> None:
    check_ahead(_check_layer, layer.flat(), isinstance(layer.activation, Activation))


def finish(x: Tensor, out: Tensor, add: Tensor | None) -> Tensor:
    """Gives the result x's shape and dtype. If autocast has narrowed x, `add` joins only here."""
    if out.dim() != x.dim():
        out = out.view(x.shape)
    if add is not None:
        out = out.float() + add
    return out if out.dtype == x.dtype else out.to(x.dtype)


def _why_unfused(layer: Layer, autocast: torch.dtype | None) -> str | None:
    up, down = layer.up, layer.down
    if not isinstance(layer.activation, Activation):
        return "the activation is a function"
    if is_foreign(up.weight) or is_foreign(down.weight):
        return "a weight is another library's tensor subclass"
    ids = None if wants_grad(layer.tensors()) else layer.ids
    if unfused.is_dense(layer) and uses_torch(down.weight, autocast or layer.x.dtype, ids):
        return "PyTorch's grouped_mm is preferred here"
    return None


def run(layer: Layer) -> Tensor:
    """Runs the layer. C++ chooses between its ids and its plan, if it has both."""
    x = layer.x
    out: Tensor
    # A decoding step would be over sooner than the general way below gets through Python.
    if (
        not torch.compiler.is_compiling()
        and type(x) in PLAIN
        and isinstance(layer.activation, Activation)
    ):
        flat = layer.flat()
        if is_plain_call(flat) and not (x.is_meta or _is_autocasting() or may_use_torch(x.device)):
            try:
                return cast(Tensor, translating(_bare_inference, *flat, None))
            except (RuntimeError, ValueError):
                layer.check_types()  # These two name a fault as the caller knows it.
                check_layer(layer)
                raise

    layer = layer._replace(up=layer.up.upright(), down=layer.down.upright())
    layer.check_types()
    autocast = autocast_dtype(x)
    is_unfused = _why_unfused(layer, autocast) is not None
    late_add = layer.add if autocast not in (None, x.dtype) else None
    if (
        is_unfused
        or late_add is not None
        or any(t is not None and t.is_meta for t in layer.tensors())
    ):
        check_layer(layer)
    if late_add is not None:
        layer = layer._replace(add=None)
    if is_unfused:
        out = unfused.expert_mlp(layer.to(autocast))
    elif wants_grad(layer.tensors()):
        out = fused.train(*layer.to(autocast).flat())[0]
    else:
        out = fused.infer(*layer.flat(), autocast)
    return finish(x, out, late_add)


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
    allow_fp8: bool = False,
) -> Tensor:
    """Runs the expert layer: `y[t] = sum_j weights[t, j] * down_e(activation(up_e(x[t])))`.

    For backward it saves its inputs, the plan and the pre-activation. It never waits for the
    device. Given a Plan, a token's result has the same bits in any batch. With ids, few tokens and
    no gradient wanted, it streams the weights, and may differ in the last bits.

    Args:
        x: `[..., H]` floats.
        routing: expert ids `[..., k]`, of which any outside `[0, E)` is skipped, or a Plan.
        weights: floats shaped like the ids, or like `plan.rows`.
        w_up: `[E, 2I, H]`, or `[E, I, H]` if ungated. A transposed view costs no copy.
            It may be a `QuantizedWeight`, or come from an `ExpertCache`. Those are frozen.
        w_down: `[E, H, I]`, likewise.
        activation: an `Activation`, or any function from `[R, 2I]` to `[R, I]`, which runs unfused.
        b_up: optional `[E, 2I]`, or `[E, I]` if ungated.
        b_down: optional `[E, H]`.
        add: optional floats shaped like x, such as a shared expert's output, which join the sum.
        lora_up: an optional `LoRA` of `w_up`.
        lora_down: likewise, of `w_down`.
        allow_fp8: lets Hopper round 16-bit tokens and gradients to FP8 where both weights are FP8.
            That is quicker, and adds about 4% of error. Elsewhere it changes nothing.

    Returns:
        x's shape and dtype. Under autocast the matrix products run in the autocast dtype.

    >>> x, ids, weights = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    >>> expert_mlp(x, ids, weights, torch.randn(4, 24, 16), torch.randn(4, 16, 12)).shape
    torch.Size([5, 16])
    """
    ids, plan = (None, routing) if isinstance(routing, Plan) else (routing, None)
    up, down = Linear(w_up, b_up, lora_up), Linear(w_down, b_down, lora_down)
    return run(Layer(x, weights, up, down, activation, add, ids, plan, allow_fp8))


def explain(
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
    allow_fp8: bool = False,
) -> str:
    """Says what `expert_mlp` would launch for these arguments, and why not a quicker kernel.

    It makes the same checks, and launches nothing. There is a line for each launch, with those of
    the backward pass if a gradient is wanted. The word "stream" appears only if the layer streams
    its weights. The rest of the text may change.

    >>> x, ids, weights = torch.randn(1, 16), torch.randint(4, (1, 2)), torch.rand(1, 2)
    >>> "stream" in explain(x, ids, weights, torch.randn(4, 24, 16), torch.randn(4, 16, 12))
    True
    """
    ids, plan = (None, routing) if isinstance(routing, Plan) else (routing, None)
    up, down = Linear(w_up, b_up, lora_up), Linear(w_down, b_down, lora_down)
    layer = Layer(x, weights, up, down, activation, add, ids, plan, allow_fp8)
    layer.check_types()
    autocast = autocast_dtype(x)
    if reason := _why_unfused(layer, autocast):
        check_layer(layer)
        steps = ["plan"] * (plan is None) + ["dispatch", "up", "activation", "down", "combine"]
        steps += ["FP8 products are ruled out: they need the fused layer"] * allow_fp8
        return "\n".join([f"The layer runs in separate steps, as {reason}.", *steps])
    flat, trains = layer.flat(), wants_grad(layer.tensors())
    wanted = fused.wanted_of(wants_grad((value,)) for value in flat)
    with torch.no_grad():
        return str(translating(_explain, *flat, autocast, trains, wanted)).rstrip()
