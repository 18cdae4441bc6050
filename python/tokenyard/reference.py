"""These are plain PyTorch twins of tokenyard's operations, for tests and debugging.

They take the same arguments and are differentiable, but check nothing, are slow, and may sync.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard._cache.weight import OffloadedWeight
from tokenyard._experts.activation import SWIGLU, Activation, AnyActivation
from tokenyard._experts.lora import LoRA
from tokenyard._formats.formats import FORMATS, Block, FormatName
from tokenyard._formats.weight import QuantizedWeight
from tokenyard._ops.plan import Plan, Priority, count_rows
from tokenyard._ops.route import Score

__all__ = [
    "activate",
    "combine",
    "dequantize",
    "dispatch",
    "dispatch_fp8",
    "expert_mlp",
    "grouped_linear",
    "plan",
    "plan_from_mask",
    "quantize",
    "route",
    "scatter_combine",
]
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _check_ids(ids: Tensor, highest: int) -> None:
    bad = ids[(ids < -1) | (ids > highest)]
    if len(bad):
        raise IndexError(f"id {int(bad[0])} is outside -1 to {highest}")


def _best_first(values: Tensor) -> Tensor:
    """Positions along the last dimension, with ties in order and NaN last."""
    return (0 - values).argsort(stable=True)


def route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    scale: float = 1.0,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See `tokenyard.route`. It computes float64 logits in float64."""
    logits = _widen(logits)
    if score == "softmax":
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid() if score == "sigmoid" else functional.softplus(logits).sqrt()
    if expert_ids is None:
        keys = logits if bias is None and groups == 1 else scores + (0 if bias is None else bias)
        order = _best_first(keys.detach())
        if groups > 1:
            grouped = keys.detach().unflatten(-1, (groups, -1))
            ranks = grouped.gather(-1, _best_first(grouped)[..., :group_top]).sum(-1)
            lost = _best_first(ranks).argsort() >= top_groups
            order = order.gather(
                -1, lost.gather(-1, order // grouped.shape[-1]).int().argsort(stable=True)
            )
        expert_ids = order[..., :k]
    valid = (expert_ids >= 0) & (expert_ids < logits.shape[-1])
    weights = scores.gather(-1, expert_ids.long().where(valid, 0)).where(valid, 0)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, expert_ids.where(expert_ids == expert_ids.int(), -1).int()


def plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    priority: Priority = "token",
    align: int = 1,
    check: bool = False,
) -> Plan:
    """See `tokenyard.plan`."""
    if check:
        _check_ids(expert_ids, num_experts)
    ids = expert_ids.flatten().long()
    slots = ((ids >= 0) & (ids < num_experts)).nonzero().flatten()
    if isinstance(priority, Tensor):
        slots = slots[_best_first(priority.detach().flatten()[slots])]
    elif priority == "choice":
        slots = slots[(slots % expert_ids.shape[-1]).argsort(stable=True)]
    slots = slots[ids[slots].argsort(stable=True)]

    demand = ids[slots].bincount(minlength=num_experts)
    counts = demand if capacity is None else demand.clamp(max=capacity)
    sizes = counts if capacity is None else torch.full_like(counts, capacity)
    offsets = functional.pad(((sizes + align - 1) // align * align).cumsum(0), (1, 0))
    ranks = torch.arange(len(slots), device=ids.device) - (demand.cumsum(0) - demand)[ids[slots]]
    kept = ranks < counts[ids[slots]]
    slots, places = slots[kept], (offsets[ids[slots]] + ranks)[kept]
    if isinstance(priority, Tensor):
        slots = slots[(ids[slots] * len(ids) + slots).argsort()]

    rows = torch.full_like(ids, -1).index_put((slots,), places).view(expert_ids.shape)
    num_rows = count_rows(len(ids), num_experts, capacity, align)
    sources = ids.new_full((num_rows,), -1).index_put((places,), slots)
    return Plan(*(tensor.int() for tensor in (rows, sources, counts, offsets, demand)))


def plan_from_mask(
    mask: Tensor,
    num_rows: int | None = None,
    *,
    capacity: int | None = None,
    priority: Priority = "token",
    align: int = 1,
) -> Plan:
    """See `tokenyard.plan_from_mask`."""
    num_experts = mask.shape[-1]
    ids = torch.arange(num_experts, device=mask.device).where(mask.bool(), -1)
    full = plan(ids, num_experts, capacity=capacity, priority=priority, align=align)
    if num_rows is None:
        return full
    sources = functional.pad(full.sources, (0, num_rows), value=-1)[:num_rows]
    offsets = full.offsets.clamp(max=num_rows)
    counts = full.counts.minimum(num_rows - offsets[:-1])
    return Plan(full.rows.where(full.rows < num_rows, -1), sources, counts, offsets, full.demand)


def _live_slots(plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the slot, token and row of every slot that has a row."""
    slots = (plan.rows.flatten() >= 0).nonzero().flatten()
    return slots, slots // max(plan.rows.shape[-1], 1), plan.rows.flatten()[slots].long()


def dispatch(x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """See `tokenyard.dispatch`."""
    slots, tokens, rows = _live_slots(plan)
    values = x.reshape(plan.rows.shape[:-1].numel(), x.shape[-1])[tokens]
    if weights is not None:
        wide = _widen(values)
        values = (wide * weights.flatten()[slots, None].to(wide.dtype)).to(x.dtype)
    return x.new_zeros(len(plan.sources), x.shape[-1]).index_put((rows,), values)


def dispatch_fp8(
    x: Tensor, plan: Plan, *, block: int = 128, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """See `tokenyard.dispatch_fp8`."""
    rows = dispatch(x.detach().float(), plan)
    hidden = rows.shape[1]
    blocks = functional.pad(rows, (0, -hidden % block)).unflatten(1, (-(-hidden // block), block))
    amax = blocks.abs().amax(2).clamp(min=1e-4)
    scales = amax / torch.full_like(amax, 448)  # A GPU divides by a scalar inexactly.
    if power_of_two:
        fraction = scales.frexp().mantissa
        scales = scales.where((fraction == 0.5) | ~scales.isfinite(), scales / fraction)
    codes = (blocks * (1 / scales)[..., None]).clamp(-448, 448).flatten(1)[:, :hidden]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales.T.contiguous().T


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, add: Tensor | None = None
) -> Tensor:
    """See `tokenyard.combine`."""
    slots, tokens, places = _live_slots(plan)
    gates = None if weights is None else weights.flatten()[slots]
    leading = plan.rows.shape[:-1]
    out = scatter_combine(_widen(rows[places]), tokens, gates, leading.numel())
    if add is not None:
        out = out + add.reshape(out.shape).to(out.dtype)
    return out.to(rows.dtype).view(*leading, rows.shape[-1])


def scatter_combine(
    rows: Tensor, token_idx: Tensor, gates: Tensor | None, num_tokens: int, *, check: bool = False
) -> Tensor:
    """See `tokenyard.scatter_combine`."""
    if check:
        _check_ids(token_idx, num_tokens - 1)
    live = (token_idx >= 0) & (token_idx < num_tokens)
    values = _widen(rows[live])
    if gates is not None:
        values = values * gates[live, None].to(values.dtype)
    out = values.new_zeros(num_tokens, rows.shape[1])
    return out.index_add(0, token_idx[live], values).to(rows.dtype)


def activate(pre: Tensor, activation: Activation) -> Tensor:
    """Applies an `Activation` to rows `[R, 2I]`, or `[R, I]` if it is ungated."""
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "silu": lambda g: g * (activation.alpha * g).sigmoid(),
        "gelu": functional.gelu,
        "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
        "relu": functional.relu,
        "relu2": lambda g: g.relu().square(),
    }
    if activation.layout == "ungated":
        return functions[activation.kind](pre)
    gate, up = (
        pre.chunk(2, -1) if activation.layout == "halves" else (pre[..., ::2], pre[..., 1::2])
    )
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return functions[activation.kind](gate) * (up + activation.up_offset)


def _per_value(per_block: Tensor, block: Block, shape: torch.Size) -> Tensor:
    down, across = (torch.arange(n, device=per_block.device) for n in shape[1:])
    return per_block[:, down // block[0]][:, :, across // block[1]]


def _factors(weight: QuantizedWeight) -> Tensor:
    scales, byte_scales = weight.scales, FORMATS[weight.format].byte_scales
    if byte_scales and scales.dtype == torch.uint8:
        scales = scales.view(byte_scales)
    return scales.float() * (1 if weight.row_scales is None else weight.row_scales[..., None])


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """See `tokenyard.QuantizedWeight.dequantize`."""
    if weight._is_transposed:
        return dequantize(cast(QuantizedWeight, weight.mT), dtype).mT
    codes = weight.codes
    if FORMATS[weight.format].per_byte == 2:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    values = codes.float()
    if weight.format in ("mxfp4", "nvfp4"):
        values = values.new_tensor(_E2M1 + [-size for size in _E2M1])[codes.long()]
    if weight.format == "int4":
        values -= 8 if weight.zeros is None else _per_value(weight.zeros, weight.block, codes.shape)
    return (values * _per_value(_factors(weight), weight.block, codes.shape)).to(dtype)


def quantize(weight: Tensor, format: FormatName, *, block: Block | None = None) -> QuantizedWeight:
    """See `tokenyard.quantize`."""
    block, values = block or FORMATS[format].block, weight.detach().float()
    window = min(block[0], values.shape[1]), min(block[1], values.shape[2])
    low, high = (
        functional.max_pool2d(side, window, ceil_mode=True).clamp(min=0).abs()
        for side in (-values, values)
    )
    size, tiny, zeros = low.maximum(high), torch.finfo(torch.float32).tiny, None
    row_scales = None

    def over(tensor: Tensor, number: float) -> Tensor:  # A GPU would multiply by the reciprocal.
        return tensor / torch.full_like(tensor, number)

    if format == "fp8":
        scales = over(size, 448).clamp(min=tiny)
    elif format == "mxfp4":
        mantissa, exponent = over(size.double().clamp(min=tiny), 7).frexp()
        scales = ((exponent - (mantissa == 0.5).int()).clamp(-126, 125) + 127).to(torch.uint8)
    elif format == "nvfp4":
        least = over(size.amax((1, 2)), 6 * 448).clamp(min=2.0**-117)
        mantissa = least.frexp().mantissa
        row_scales = least.where(mantissa == 0.5, least / mantissa)[:, None].repeat(
            1, size.shape[1]
        )
        scales = over(size / row_scales[..., None], 6).to(torch.float8_e4m3fn)
    elif format == "int8":
        scales = over(size, 127).clamp(min=tiny).bfloat16()
    else:
        scales = (over(high, 15) + over(low, 15)).clamp(min=tiny).bfloat16()
        zeros = (low / scales).round().clamp(0, 15).to(torch.uint8)

    def nearest(scaled: Tensor) -> QuantizedWeight:
        if format == "fp8":
            codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn)
            return QuantizedWeight(format, codes, scales, block=block)
        if format == "int8":
            codes = scaled.round().clamp(-128, 127).to(torch.int8)
            return QuantizedWeight(format, codes, scales, block=block)
        if zeros is None:
            even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device=values.device)
            distances = (scaled.abs()[..., None] - values.new_tensor(_E2M1)[even_first]).abs()
            nibbles = even_first[distances.argmin(-1)] + 8 * scaled.signbit()
        else:
            nibbles = (scaled.round() + _per_value(zeros, block, values.shape)).clamp(0, 15)
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)
        return QuantizedWeight(format, codes, scales, zeros, block=block, row_scales=row_scales)

    factors = _per_value(_factors(nearest(values)), block, values.shape)
    scaled = (values / factors).where(factors > 0, 0)
    # A value whose nearest code would overflow the weight's dtype takes the next one towards zero.
    while (
        overflows := dequantize(nearest(scaled), weight.dtype).isinf() & values.isfinite()
    ).any():
        scaled = torch.where(overflows, scaled * 0.96875, scaled)
    return nearest(scaled)


def _resident(weight: Tensor) -> Tensor:
    return weight.clone() if isinstance(weight, OffloadedWeight) else weight


def grouped_linear(rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None = None) -> Tensor:
    """See `tokenyard.grouped_linear`."""
    weight = _resident(weight)
    if isinstance(weight, QuantizedWeight):
        weight = dequantize(weight, rows.dtype)
    *segments, rest = rows.tensor_split(plan.offsets[1:].tolist())
    biases = [None] * len(weight) if bias is None else bias.unbind()
    out = torch.cat(
        [functional.linear(*expert) for expert in zip(segments, weight, biases, strict=True)]
    )
    return functional.pad(out, (0, 0, 0, len(rest))).where(plan.sources[:, None] >= 0, 0)


def _adapted(weight: Tensor, lora: LoRA | None, dtype: torch.dtype) -> Tensor:
    if lora is None:
        return weight
    base = dequantize(weight, dtype) if isinstance(weight, QuantizedWeight) else weight
    wide = _widen(base)
    return (wide + lora.scale * lora.b.to(wide.dtype) @ lora.a.to(wide.dtype)).to(base.dtype)


def _through_fp8(rows: Tensor) -> Tensor:
    """Rounds each 128 values of a row to e4m3, with the scale that fits their largest."""
    blocks = functional.pad(rows, (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    values: Tensor = codes.to(rows.dtype) * scales
    return values.flatten(1)[:, : rows.shape[1]]


def _linear(
    rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None, lora: LoRA | None
) -> Tensor:
    return grouped_linear(rows, _adapted(weight, lora, rows.dtype), plan, bias)


def _fp8_linear(
    rows: Tensor, weight: Tensor, plan: Plan, bias: Tensor | None, lora: LoRA | None
) -> Tensor:
    """The weight meets rounded rows and rounded gradients. The bias and the adapter do not."""
    packed, wide = cast(QuantizedWeight, weight), _widen(rows)
    exact = dequantize(packed, wide.dtype)
    product = grouped_linear(_through_fp8(wide.detach()) + (wide - wide.detach()), exact, plan)
    folded = wide.new_ones(())
    if packed.block[0] < min(128, exact.shape[1]) and packed.scales.shape[2] == 1:
        # Scales for whole rows of the weight join the gradients before those are rounded.
        experts = torch.arange(len(rows), device=rows.device).int()
        experts = torch.bucketize(experts, plan.offsets[1:-1], right=True)
        folded = _per_value(_factors(packed), packed.block, exact[..., :1].shape)[experts, :, 0]
    if product.requires_grad:
        product.register_hook(lambda g: _through_fp8(g * folded) / folded.where(folded != 0, 1))
    rest = _linear(
        wide, torch.zeros_like(exact), plan, None if bias is None else _widen(bias), lora
    )
    return torch.add(product, rest).to(rows.dtype)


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
    """See `tokenyard.expert_mlp`. With `allow_fp8`, two FP8 weights meet FP8 rows on any device."""
    w_up, w_down = _resident(w_up), _resident(w_down)
    are_fp8 = all(isinstance(w, QuantizedWeight) and w.format == "fp8" for w in (w_up, w_down))
    linear = _fp8_linear if allow_fp8 and are_fp8 else _linear
    planned = routing if isinstance(routing, Plan) else plan(routing, len(w_up))
    pre = linear(dispatch(x, planned), w_up, planned, b_up, lora_up)
    rows = activate(pre, activation) if isinstance(activation, Activation) else activation(pre)
    rows = linear(rows, w_down, planned, b_down, lora_down)
    return combine(rows, planned, weights, add=add).view(x.shape).to(x.dtype)
