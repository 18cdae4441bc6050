"""Trains a small byte-level language model with Mixture-of-Experts layers.

    python examples/train_language_model.py [TEXT_FILE]
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py

Under torchrun the ranks share out each batch and the experts. It needs tqdm and matplotlib.
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import tokenyard
from tokenyard import reference
from tokenyard.nn import MoE, RoutingStats

HIDDEN, WIDTH, EXPERTS, K, LAYERS, HEADS = 96, 64, 8, 2, 2, 4
BATCH, CONTEXT = 32, 64


class PlainMoE(MoE):
    """The same layer from tokenyard's plain PyTorch twins."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, RoutingStats]:
        logits = self.router(x)
        weights, ids = reference.route(logits, K, renormalize=True, bias=self.balance_bias)
        plan = reference.plan(ids, EXPERTS)
        balance = tokenyard.balance_loss(logits.softmax(-1), plan.demand)
        stats = RoutingStats(balance, tokenyard.z_loss(logits), plan.demand)
        return reference.expert_mlp(x, plan, weights, self.w_up, self.w_down), stats


class Block(nn.Module):
    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN)
        self.before_attention, self.before_moe = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.moe = moe

    def forward(self, x: Tensor) -> tuple[Tensor, RoutingStats]:
        q, k, v = (
            self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y, stats = self.moe(self.before_moe(x))
        return x + y, stats


class LanguageModel(nn.Module):
    def __init__(self, layers: list[MoE]) -> None:
        super().__init__()
        self.embed, self.places = (
            nn.Embedding(256, HIDDEN),
            nn.Parameter(torch.randn(CONTEXT, HIDDEN)),
        )
        self.blocks = nn.ModuleList(Block(moe) for moe in layers)
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss on each next byte, the routers' penalty, and each layer's demand."""
        x, layers = 0.1 * (self.embed(text[:, :-1]) + self.places), []
        for block in self.blocks:
            x, stats = block(x)
            layers.append(stats)
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
        balance, z, demand = map(torch.stack, zip(*layers, strict=True))
        return loss, (0.01 * balance + 0.001 * z).sum(), demand


def train(data: Tensor, steps: int, plain: bool, device: str) -> tuple[list[float], Tensor]:
    """Returns each step's loss, and its demand `[steps, layers, experts]`, over all ranks."""
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    torch.manual_seed(0)
    kind = PlainMoE if plain else MoE
    layers = [
        kind(HIDDEN, WIDTH, EXPERTS, K, renormalize=True, balance_bias=True, group=group)
        for _ in range(LAYERS)
    ]
    model: nn.Module = LanguageModel(layers).to(device)
    if group is not None:
        model = tokenyard.distributed.data_parallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    windows, losses, demands = data.unfold(0, CONTEXT + 1, 1), [], []
    for _ in (bar := trange(steps, disable=rank > 0, unit="step")):
        starts = torch.randint(len(windows), (BATCH,)).chunk(ranks)[rank]
        loss, penalty, demand = model(windows[starts].to(device, torch.int64))
        (loss + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / ranks
        if group is not None:
            dist.all_reduce(loss)
            dist.all_reduce(demand)
        for layer, asked in zip(layers, demand, strict=True):
            tokenyard.update_bias_(layer.get_buffer("balance_bias"), asked, 0.001)
        losses.append(loss.item())
        demands.append(demand.cpu())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, torch.stack(demands)


def plot(losses: list[float], demand: Tensor, path: Path) -> None:
    figure = Figure(figsize=(4 * (1 + LAYERS), 3.2), layout="constrained")
    first, *others = figure.subplots(1, 1 + LAYERS)
    first.plot(losses, linewidth=1)
    first.set(title="Loss", xlabel="step", ylabel="nats per byte")
    shares = 100 * demand / demand.sum(2, keepdim=True)
    for layer, axes in enumerate(others):
        axes.stackplot(range(len(losses)), shares[:, layer].T.numpy())
        axes.set(title=f"Load on each expert, layer {layer}", xlabel="step", ylabel="% of slots")
        axes.margins(0)
    figure.savefig(path, dpi=120)


def parse_arguments() -> tuple[argparse.Namespace, Tensor]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's built-in help topics")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--reference", action="store_true", help="build on tokenyard.reference")
    parser.add_argument("--out", type=Path, default=Path("build/training"), help="a folder")
    args = parser.parse_args()
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    if len(text) <= CONTEXT or args.steps < 1:
        parser.error(f"training needs at least one step, and a text of over {CONTEXT} bytes")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    if args.reference and dist.is_torchelastic_launched():
        parser.error("--reference runs in one process")
    return args, torch.frombuffer(bytearray(text), dtype=torch.uint8)


def main() -> None:
    args, data = parse_arguments()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(args.device == "cuda")  # for attention and the embedding
    if dist.is_torchelastic_launched():
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    losses, demand = train(data, args.steps, args.reference, args.device)
    if not dist.is_initialized() or dist.get_rank() == 0:
        plot(losses, demand, args.out / "training.png")
        (args.out / "losses.json").write_text(json.dumps(losses))
        print(
            f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. See {args.out}/training.png"
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
