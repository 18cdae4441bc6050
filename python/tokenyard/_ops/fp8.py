"""`dispatch_fp8` quantises tokens on their way to the experts."""

import torch
from torch import Tensor

from tokenyard._ops.plan import Plan, check_plan
from tokenyard._runtime import checks
from tokenyard._runtime.operator import bind


def _fake(
    x: Tensor, plan_rows: Tensor, sources: Tensor, block: int, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    num_rows, hidden = sources.shape[0], x.shape[-1]
    return (
        x.new_empty((num_rows, hidden), dtype=torch.float8_e4m3fn),
        x.new_empty(((hidden + block - 1) // block, num_rows), dtype=torch.float32),
    )


_dispatch_fp8 = bind("dispatch_fp8", _fake)


def dispatch_fp8(
    x: Tensor, plan: Plan, *, block: int = 128, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """`dispatch`, with each token quantised once to e4m3 on the way. It has no gradient.

    A block's scale is `max(amax, 1e-4) / 448`, and a code is `x * (1 / scale)` in float32, rounded
    to nearest even and saturated. A NaN or infinity spoils its own block and no other.

    Args:
        x: `[..., H]` floats.
        plan: from `tokenyard.plan`, for the same tokens.
        block: the columns that share a scale, 32 or 128. The last block may be short.
        power_of_two: round each scale up to a power of two.

    Returns:
        float8_e4m3fn rows `[R, H]`, and float32 scales `[R, ceil(H / block)]` with strides
        `[1, R]`. Padding rows are zero, with a finite, positive scale.

    >>> p = tokenyard.plan(torch.tensor([[0]]), 1)
    >>> rows, scales = dispatch_fp8(torch.tensor([[896.0, -3.0]]), p)
    >>> rows.float().tolist(), scales.tolist()
    ([[448.0, -1.5]], [[2.0]])
    """
    op = "dispatch_fp8"
    checks.tensor(op, "x", x)
    check_plan(op, plan)
    checks.one_of(op, "block", block, (32, 128))
    rows, scales = _dispatch_fp8(
        x.detach(), plan.rows, plan.sources, checks.integer(op, "block", block), bool(power_of_two)
    )
    return rows, scales.T
