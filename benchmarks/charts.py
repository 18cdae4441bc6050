"""Draws docs/images from benchmarks/results. Run `python -m benchmarks.charts`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.runner import Result

HERE = Path(__file__).parent
COLOURS = {
    "tokenyard": "#0b5cad",
    "SonicMoE": "#e69f00",
    "triton_kernels": "#7a52a1",
    "FlashInfer": "#8c6d31",
    "TransformerEngine": "#009e73",
    "Liger": "#cc79a7",
    "transformers": "#d55e00",
    "GEMMs alone": "#56b4e9",
    "eager": "#b5b5b5",
}
LABELS = {"eager": "PyTorch eager", "copy": "a plain copy"}


def report(name: str) -> Any:
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def read(name: str) -> list[Result]:
    """Of transformers' back ends, the faster one counts."""
    results: list[Result] = report(name)["results"]
    for times in (result["microseconds"] for result in results):
        if theirs := [time for key, time in times.items() if key.startswith("transformers")]:
            times["transformers"] = min(theirs)
    return results


def bare(axes: Axes, title: str) -> None:
    """The bars carry their values, so they need no scale."""
    axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def bars(
    axes: Axes, title: str, values: dict[str, float], colours: dict[str, str], places: int
) -> None:
    """Draws the values that have a colour, with the smallest on top, in room for `places` bars."""
    names = sorted((n for n in values if n in colours), key=values.__getitem__, reverse=True)
    drawn = axes.barh(
        [LABELS.get(name, name) for name in names],
        [values[name] for name in names],
        color=[colours[name] for name in names],
    )
    axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
    axes.set(ylim=(len(names) - places - 0.5, len(names) - 0.5), xmargin=0.3)
    bare(axes, title)


class Race(NamedTuple):
    """These name a forward pass in the results, our entry in it, and the peers that do the same."""

    operation: str
    ours: str
    peers: tuple[str, ...]


RACES = {
    "bf16": Race("layer", "tokenyard", ("SonicMoE", "triton_kernels", "FlashInfer")),
    "FP8 weights": Race("fp8", "tokenyard", ("Marlin",)),
    "FP8 products": Race("fp8", "allow_fp8", ("DeepGEMM", "vLLM's Triton")),
    "int4, GPTQ": Race("symmetric int4", "tokenyard", ("Marlin",)),
    "MXFP4": Race("mxfp4", "tokenyard", ("Marlin", "triton_kernels")),
}


def beside_best_peers(axes: Axes, tokens: int) -> None:
    results = [r for r in read("layer") + read("packed") if r["shape"][0] == tokens]
    by_operation = {r["operation"]: r["microseconds"] for r in results}
    for row, race in enumerate(RACES.values()):
        times = by_operation[race.operation]
        peer = min((name for name in race.peers if name in times), key=times.__getitem__)
        pair = times[race.ours], times[peer]
        colours = COLOURS["tokenyard"], COLOURS["eager"]
        drawn = axes.barh([row - 0.2, row + 0.2], pair, height=0.38, color=colours)
        axes.bar_label(drawn, [f"{pair[0]:,.0f}", f"{pair[1]:,.0f} {peer}"], padding=3, fontsize=9)
    axes.set_yticks(range(len(RACES)), list(RACES))
    axes.set(ylim=(len(RACES) - 0.5, -0.5), xmargin=0.75)
    bare(axes, f"{tokens:,} token{'s' * (tokens > 1)}, µs")


def formats() -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    card = report("packed")["hardware"]
    figure.suptitle(f"A layer of Qwen3-30B-A3B on an {card}: tokenyard, and the best peer\n")
    panels = figure.subplot_mosaic("ABC;DDD", height_ratios=[10, 3], gridspec_kw={"hspace": 0.1})
    for key, tokens in zip("ABC", (1, 2048, 16384), strict=True):
        beside_best_peers(panels[key], tokens)
        panels[key].tick_params(labelleft=key == "A")
    resident = {r["experts"]: r["LoRA peak GB"] for r in report("model")["results"]}
    offloaded = {r["tokens"]: r["peak GB"] for r in report("qlora_offloaded")["results"]}
    memory = {
        "transformers, bf16": resident["transformers"],
        "int4": resident["int4"],
        "int4, offloaded": offloaded[2048],
    }
    colours = dict.fromkeys(memory, COLOURS["tokenyard"])
    colours["transformers, bf16"] = COLOURS["eager"]
    title = "the GPU's memory for a LoRA step of the whole model on 2,048 tokens, GB"
    bars(panels["D"], title, memory, colours, len(memory))
    return figure


def overview() -> Figure:
    results = [
        r
        for r in read("layer") + read("movement")
        if r["workload"] in ("qwen3-30b", "qwen3-30b T=16384")
    ]
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle("Microseconds for 16,384 tokens of Qwen3-30B-A3B, in bf16 on an H100\n")
    panels = figure.subplots(2, 3, gridspec_kw={"hspace": 0.1}).flat
    colours = COLOURS | {"copy": COLOURS["GEMMs alone"]}
    for axes, result in zip(panels, results, strict=True):
        bars(axes, result["operation"], result["microseconds"], colours, places=6)
    return figure


def offloading() -> Figure:
    measured = report("offload")
    *cached, resident = measured["results"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"Qwen3-30B-A3B with 17 GB of int4 experts, on an {measured['hardware']}")
    panels = {
        "generating": {"skewed tokens/s": "skewed routing", "even tokens/s": "even routing"},
        "a prompt of 4,096 tokens": {"prefill tokens/s": "offloaded"},
    }
    for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for key, label in curves.items():
            axes.plot([r["cache GB"] for r in cached], [r[key] for r in cached], "o-", label=label)
        axes.axhline(resident[key], color="#666666", linestyle="--", label="all on the GPU")
        axes.set(title=title, xlabel="cache, GB", ylabel="tokens a second", xlim=0, ylim=0)
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    for draw in formats, overview, offloading:
        draw().savefig(HERE.parent / "docs" / "images" / f"{draw.__name__}.png", dpi=100)
