"""The shapes to time, and the description of one thing to time on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

SETS = 4
"""Inputs and outputs rotate through this many copies, so that they do not stay in the cache."""

Contender = Callable[[int], Any]
"""Runs an operation on one of the sets of inputs, and returns a tensor or several."""


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    hidden: int
    experts: int
    k: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    def logits(self) -> Tensor:
        """Router logits that keep some experts much busier than others."""
        return torch.randn(self.tokens, self.experts) + 0.5 * torch.randn(self.experts)

    def routing(self) -> tuple[Tensor, Tensor]:
        """Weights and expert ids."""
        weights, ids = self.logits().softmax(-1).topk(self.k)
        return weights, ids

    def dense(self, ids: Tensor, values: Tensor) -> Tensor:
        """Values `[T, k]` in their experts' columns of `[T, E]` zeros."""
        return values.new_zeros(self.tokens, self.experts).scatter_(1, ids, values)

    def random_sets(self, rows: int) -> list[Tensor]:
        return [torch.randn(rows, self.hidden, dtype=self.dtype) for _ in range(SETS)]


@dataclass(frozen=True)
class Comparison:
    operation: str
    contenders: dict[str, Contender]
    """tokenyard comes first. The others' results are checked against its."""
    bytes_moved: int | None = None
    """What the operation must read and write, if a copy of that much is its floor."""
    floors: dict[str, Contender] = field(default_factory=dict)
    """Parts of the work, to measure it against. Their results are not checked."""
    in_graph: bool = True
    """Whether a GPU may replay it from a graph. If not, the host's time counts too."""
    graph_calls: int = 16
    """Calls in each graph."""
    calls: int = SETS
    """Eager calls in each sample on a GPU."""
    waiting: set[str] = field(default_factory=set)
    """Contenders that wait for the GPU, and so are timed as eager calls all the same."""
    readers: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    """For contenders whose result has another form: turns it into the first one's, untimed."""
    tolerance: float = 0.05
    """Some alternatives round to bf16 at every step. This only has to catch a wrong answer."""


MODELS = {
    model.name: model
    for model in [
        Workload("mixtral", 8192, 4096, 8, 2, 14336),
        Workload("qwen3-30b", 16384, 2048, 128, 8, 768),
        Workload("deepseek-v3", 4096, 7168, 256, 8, 2048),
        Workload("gpt-oss", 8192, 2880, 128, 4, 2880),
        Workload("qwen3-next", 8192, 2048, 512, 10, 512),
        Workload("gpt-oss-20b", 8192, 2880, 32, 4, 2880),
        Workload("fine-7b", 24576, 1536, 128, 8, 256),
    ]
}
