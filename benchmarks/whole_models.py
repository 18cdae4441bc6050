"""These are whole transformers models with random weights, and the steps that we time on them."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import cross_entropy

import tokenyard
from benchmarks import timing
from tokenyard.hf._offload import offload_block

STACKS = "gate_up_proj", "down_proj"
DEVICE = "cuda"
CONTEXT = 1024
FORMATS: dict[str, Any] = {"qwen3-30b": "int4", "gpt-oss-120b": "mxfp4"}
"""These are the formats in which people have each model."""


def config_of(name: str, layers: int | None = None) -> Any:
    if name == "gpt-oss-120b":
        return transformers.GptOssConfig(num_hidden_layers=layers or 36)
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers or 48,
        vocab_size=151936,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )
    config.head_dim = 128
    return config


def _random_weight(name: str, outline: Tensor) -> Tensor:
    return torch.empty_like(outline, device=DEVICE).normal_(float("norm" in name), 0.02)


def build(config: Any, format: Any = None, cache: tokenyard.ExpertCache | None = None) -> Any:
    """It makes, packs and offloads one block at a time, so the experts never exist together."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenyard.hf.patch(model)
    for prefix, module in model.named_modules():
        for name, outline in list(module.named_parameters(recurse=False)):
            weight = _random_weight(prefix, outline)
            if format and name in STACKS:
                flips = module.is_transposed
                weight = (
                    tokenyard.quantize(weight.mT, format).mT
                    if flips
                    else tokenyard.quantize(weight, format)
                )
            setattr(module, name, Parameter(weight, requires_grad=False))
        if cache is not None and prefix.endswith(".experts"):
            offload_block(module, cache)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    return model.eval()


def random_tokens(model: Any, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, count), device=DEVICE)


@torch.no_grad()
def prefill_us(model: Any, tokens: int) -> float:
    prompt = random_tokens(model, tokens)
    return timing.wall_times([lambda _: model(prompt, logits_to_keep=1)], DEVICE, calls=1)[0]


@torch.no_grad()
def decoding_step(model: Any) -> Callable[[], None]:
    """Gives a CUDA graph's replay, which generates one more token. It has room for 900 of them."""
    past = transformers.StaticCache(model.config, max_cache_len=CONTEXT)
    token = random_tokens(model, 1)

    def step() -> None:
        token.copy_(model(token, past_key_values=past, use_cache=True).logits.argmax(-1))

    step()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    vars(graph)["state"] = step  # The graph writes to its tensors.
    return graph.replay


def _backward_in_chunks(base: Any, batch: Tensor, chunk: int) -> None:
    """This backpropagates the model's own loss, with the logits of `chunk` tokens at a time."""
    hidden, labels = base.model(batch, use_cache=False).last_hidden_state[0, :-1], batch[0, 1:]
    leaves = [part.detach().requires_grad_() for part in hidden.split(chunk)]
    for leaf, own in zip(leaves, labels.split(chunk), strict=True):
        loss = cross_entropy(base.lm_head(leaf).float(), own, reduction="sum")
        (loss / len(labels)).backward()
    hidden.backward(torch.cat([leaf.grad for leaf in leaves]))


def lora_step_us(base: Any, tokens: int, rank: int, loss_chunk: int | None = None) -> float:
    """It trains adapters on all experts, with gradient checkpointing and AdamW."""
    base.gradient_checkpointing_enable({"use_reentrant": False})
    targets = [f"experts.{name}" for name in STACKS]
    with torch.device(DEVICE):
        config = LoraConfig(r=rank, target_modules=[], target_parameters=targets)
        model: Any = get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    batch = random_tokens(base, tokens)

    def step(_: int) -> None:
        if loss_chunk:
            _backward_in_chunks(base, batch, loss_chunk)
        else:
            model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    elapsed = timing.wall_times([step], DEVICE, calls=1, samples=3)[0]
    model.unload().eval().gradient_checkpointing_disable()
    return elapsed
