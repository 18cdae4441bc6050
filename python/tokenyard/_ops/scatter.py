"""The derivatives of `scatter_combine` come from the sum over rows of `gate * dot(token, row)`."""

from typing import Any

from torch import Tensor

from tokenyard._runtime import checks
from tokenyard._runtime.operator import Gradients, bind


def _fake_scatter(
    rows: Tensor, token_idx: Tensor, gates: Tensor | None, num_tokens: int, check: bool
) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[-1])


def _save_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, token_idx, gates = inputs[:3]
    gates_want_grad = gates is not None and gates.requires_grad
    ctx.save_for_backward(token_idx, gates, rows if gates_want_grad else None)


def _scatter_backward(ctx: Any, grad: Tensor) -> Gradients:
    token_idx, gates, rows = ctx.saved_tensors
    grad_rows, grad_gates = gather_op(grad, token_idx, gates, rows)
    return grad_rows, None, None if rows is None else grad_gates, None, None


def _fake_gather(
    grad: Tensor, token_idx: Tensor, gates: Tensor | None, rows: Tensor | None
) -> tuple[Tensor, Tensor]:
    num_rows = token_idx.shape[0]
    grad_gates = (grad if gates is None else gates).new_empty(0 if rows is None else num_rows)
    return grad.new_empty(num_rows, grad.shape[-1]), grad_gates


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _gather_backward(ctx: Any, of_rows: Tensor, of_gates: Tensor) -> Gradients:
    tokens, token_idx, gates, rows = ctx.saved_tensors
    num_tokens = tokens.shape[0]
    grad_tokens = _scatter(of_rows, token_idx, gates, num_tokens, False)
    grad_gates = None if gates is None else gather_op(tokens, token_idx, gates, of_rows)[1]
    if rows is None:
        return grad_tokens, None, grad_gates, None
    grad_tokens = grad_tokens + _scatter(rows, token_idx, of_gates, num_tokens, False)
    return grad_tokens, None, grad_gates, gather_op(tokens, token_idx, of_gates, None)[0]


_scatter = bind("scatter_combine", _fake_scatter, _save_scatter, _scatter_backward)
gather_op = bind("scatter_combine_backward", _fake_gather, _save_gather, _gather_backward)


def scatter_combine(
    rows: Tensor, token_idx: Tensor, gates: Tensor | None, num_tokens: int, *, check: bool = False
) -> Tensor:
    """Computes `out[token_idx[r]] += gates[r] * rows[r]`, in row order, without a plan.

    Args:
        rows: `[R, H]` floats.
        token_idx: `[R]`, int32 or int64, in any order and with any number of rows per token.
            An id outside `[0, num_tokens)` is skipped.
        gates: `[R]` floats, or None for ones.
        num_tokens: T.
        check: wait for the device, and raise IndexError for an id that is neither a token nor -1.

    Returns:
        `[T, H]`, summed in float32 or wider and rounded once to the dtype of `rows`.

    >>> rows = torch.tensor([[1.0], [2.0], [4.0]])
    >>> scatter_combine(rows, torch.tensor([2, 0, 2]), None, 3).tolist()
    [[2.0], [0.0], [5.0]]
    """
    op = "scatter_combine"
    checks.tensor(op, "rows", rows)
    checks.tensor(op, "token_idx", token_idx)
    checks.optional_tensor(op, "gates", gates)
    num_tokens = checks.integer(op, "num_tokens", num_tokens)
    out: Tensor = _scatter(rows, token_idx, gates, num_tokens, bool(check))
    return out
