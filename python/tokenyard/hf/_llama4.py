"""Llama 4's blocks take no back end, and would run every expert on every token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from tokenyard._experts.layer import expert_mlp
from tokenyard.hf._forward import Adapter, adapter_of, allows_fp8
from tokenyard.hf._gates import plain_gate_of


class RoutedExperts(Llama4TextExperts):
    runs_on_tokenyard = True

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, expert_ids: Tensor, adapters: Sequence[Adapter] = ()
    ) -> Tensor:
        """Each row goes to its one expert."""
        return expert_mlp(
            hidden_states,
            expert_ids,
            torch.ones_like(expert_ids, dtype=hidden_states.dtype),
            self.gate_up_proj.mT,
            self.down_proj.mT,
            plain_gate_of(self),
            lora_up=adapter_of(adapters, "gate_up_proj", is_transposed=True),
            lora_down=adapter_of(adapters, "down_proj", is_transposed=True),
            allow_fp8=allows_fp8(self),
        )


class RoutedBlock(Llama4TextMoe):
    def forward(self, hidden_states: Any) -> Any:
        """A routing weight scales an expert's input here, and not its result."""
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k, dim=1).indices
        scaled = x[:, None] * scores.gather(1, ids)[..., None]
        routed = self.experts(scaled.flatten(0, 1), ids.reshape(-1, 1))
        return self.shared_expert(x) + routed.view(scaled.shape).sum(1), logits


def take_over(block: Any, experts: Any) -> str | None:
    """Returns why the block is left alone, if it is."""
    if type(block) not in (Llama4TextMoe, RoutedBlock) or type(experts) not in (
        Llama4TextExperts,
        RoutedExperts,
    ):
        return f"{type(block).__name__} with {type(experts).__name__} is not Llama 4's own code"
    if any("forward" in vars(module) for module in (block, experts)):
        return "another library has replaced its forward"
    block.__class__, experts.__class__ = RoutedBlock, RoutedExperts
    return None
