"""Draws docs/images from benchmarks/results. Run `python -m benchmarks.charts`."""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.runner import Result

HERE = Path(__file__).parent
COLOURS = {
    "tokenyard": "#0b5cad",
    "SonicMoE": "#e69f00",
    "triton_kernels": "#7a52a1",
    "TransformerEngine": "#009e73",
    "Liger": "#cc79a7",
    "transformers": "#d55e00",
    "GEMMs alone": "#56b4e9",
    "torch.compile": "#666666",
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
    axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
    axes.set(xticks=[], ylim=(len(names) - places - 0.5, len(names) - 0.5), xmargin=0.3)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def layer_by_format(tokens: int) -> dict[str, float]:
    """Gives the forward pass's times. That of bf16 is FP8's unpacked twin's, as in the docs."""
    own = [r for r in read("packed") if r["shape"][0] == tokens and "," not in r["operation"]]
    times = {r["operation"]: r["microseconds"] for r in own}
    return {format: of["tokenyard"] for format, of in times.items()} | {
        "bf16": times["fp8"]["unpacked"],
        "fp8, allow_fp8": times["fp8"]["allow_fp8"],
    }


def formats() -> Figure:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle(f"Qwen3-30B-A3B on an {report('packed')['hardware']}\n")
    panels = figure.subplot_mosaic("ABC;DDD", height_ratios=[7, 3], gridspec_kw={"hspace": 0.1})
    for key, tokens in zip("ABC", (32, 2048, 16384), strict=True):
        times = layer_by_format(tokens)
        colours = dict.fromkeys(times, COLOURS["tokenyard"]) | {"bf16": COLOURS["GEMMs alone"]}
        bars(panels[key], f"a layer, {tokens:,} tokens, µs", times, colours, len(times))
    resident = {r["experts"]: r["LoRA peak GB"] for r in report("model")["results"]}
    offloaded = {r["tokens"]: r["peak GB"] for r in report("qlora_offloaded")["results"]}
    memory = {
        "transformers, bf16": resident["transformers"],
        "int4": resident["int4"],
        "int4, offloaded": offloaded[2048],
    }
    colours = dict.fromkeys(memory, COLOURS["tokenyard"])
    colours["transformers, bf16"] = COLOURS["transformers"]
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
    places = [5, 7]  # for bars, in each row of panels
    panels = figure.subplots(2, 3, height_ratios=places, gridspec_kw={"hspace": 0.1}).flat
    colours = COLOURS | {"copy": COLOURS["GEMMs alone"]}
    for index, (axes, result) in enumerate(zip(panels, results, strict=True)):
        bars(axes, result["operation"], result["microseconds"], colours, places[index // 3])
    return figure


def by_batch() -> Figure:
    results = sorted(read("batches") + read("layer"), key=lambda result: result["shape"][0])
    operations = ["plan", "dispatch", "combine", "combine backward", "layer", "layer, both passes"]
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle("Qwen3-30B-A3B's shapes by batch size, in bf16 on an H100")
    lines = {}
    for axes, operation in zip(figure.subplots(2, 3).flat, operations, strict=True):
        own = [result for result in results if result["operation"] == operation]
        for name, colour in reversed(COLOURS.items()):
            if name in own[0]["microseconds"]:
                points = [r["shape"][0] for r in own], [r["microseconds"][name] for r in own]
                lines[LABELS.get(name, name)] = axes.loglog(*points, ".-", color=colour)[0]
        axes.set(title=operation, xlabel="tokens", ylabel="µs")
        axes.grid(alpha=0.25)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4)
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
    for draw in formats, overview, by_batch, offloading:
        draw().savefig(HERE.parent / "docs" / "images" / f"{draw.__name__}.png", dpi=100)
