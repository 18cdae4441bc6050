"""These are tokenyard's modules."""

import torch
from torch import Tensor

from tokenyard._ops.scatter import scatter_combine
from tokenyard.nn._moe import MoE, RoutingStats

__all__ = ["MoE", "RoutingStats", "ScatterCombine"]


class ScatterCombine(torch.nn.Module):
    """This is `tokenyard.scatter_combine` as a module without parameters.

    >>> ScatterCombine()(torch.ones(3, 1), torch.tensor([1, 0, 1]), torch.full((3,), 0.5), 2)
    tensor([[0.5000],
            [1.0000]])
    """

    def forward(
        self, expert_hidden: Tensor, token_idx: Tensor, gates: Tensor | None, num_tokens: int
    ) -> Tensor:
        """`[R, H]` rows, `[R]` ids and `[R]` gates give `[num_tokens, H]`."""
        return scatter_combine(expert_hidden, token_idx, gates, num_tokens)
