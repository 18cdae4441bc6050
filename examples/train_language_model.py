"""Trains a small byte-level language model with Mixture-of-Experts layers.

    python examples/train_language_model.py [TEXT_FILE]
    torchrun --standalone --nproc-per-node 4 examples/train_language_model.py --mesh 2 2

Under torchrun the ranks share out each batch and all weights. It needs tqdm and matplotlib.
"""

import argparse
import json
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from tqdm import trange

import tokenyard
from tokenyard import reference
from tokenyard.nn import MoE, RoutingStats

HIDDEN, WIDTH, EXPERTS, K, LAYERS, HEADS = 96, 64, 8, 2, 2, 4
BATCH, CONTEXT = 32, 64


class PlainMoE(MoE):
    """The same layer from tokenyard's plain PyTorch twins."""

    def forward(
        self, x: Tensor, mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, RoutingStats]:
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


def build(args: argparse.Namespace) -> LanguageModel:
    torch.manual_seed(0)
    kind = PlainMoE if args.reference else MoE
    layers = [
        kind(HIDDEN, WIDTH, EXPERTS, K, renormalize=True, balance_bias=True) for _ in range(LAYERS)
    ]
    model = LanguageModel(layers).to(args.device)
    if dist.is_initialized():
        mesh = init_device_mesh(args.device, tuple(args.mesh), mesh_dim_names=("dp", "ep"))
        for module in *model.blocks, model:
            tokenyard.distributed.fully_shard(module, mesh=mesh)
    return model


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Returns the number of steps done. They may have been under any other mesh."""
    state = state_of(model, optimizer, 0)
    load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return int(state["step"])


def train(data: Tensor, args: argparse.Namespace) -> tuple[list[float], Tensor]:
    """Returns each step's loss, and its demand `[steps, layers, experts]`, over all ranks."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = build(args)
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    resumes = args.checkpoint is not None and (args.checkpoint / ".metadata").exists()
    done = resume(model, optimizer, args.checkpoint) if resumes else 0
    if done >= args.steps:
        raise SystemExit(f"{args.checkpoint} has had {done} steps already. Ask for more --steps.")
    windows, losses, demands = data.unfold(0, CONTEXT + 1, 1), [], []
    for step in (bar := trange(done, args.steps, disable=rank > 0, unit="step")):
        starts = torch.randint(
            len(windows), (BATCH,), generator=torch.Generator().manual_seed(step)
        )
        text = windows[starts.tensor_split(ranks)[rank]].to(args.device, torch.int64)
        loss, penalty, demand = model(text)
        (loss + penalty).backward()
        tokenyard.distributed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / ranks
        if dist.is_initialized():
            dist.all_reduce(loss)
            dist.all_reduce(demand)
        for layer, asked in zip(layers, demand, strict=True):
            tokenyard.update_bias_(layer.get_buffer("balance_bias"), asked, 0.001)
        losses.append(loss.item())
        demands.append(demand.cpu())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    if args.checkpoint is not None:
        save(state_of(model, optimizer, args.steps), checkpoint_id=args.checkpoint)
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
    ranks = int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
    parser.add_argument(
        "--mesh",
        type=int,
        nargs=2,
        default=[1, ranks],
        metavar=("DP", "EP"),
        help="experts are split EP ways, and each part sharded DP ways; default: 1 and all ranks",
    )
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to")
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
    if min(args.mesh) < 1 or args.mesh[0] * args.mesh[1] != ranks:
        parser.error(f"--mesh must multiply to the number of ranks, which is {ranks}")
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
    losses, demand = train(data, args)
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
