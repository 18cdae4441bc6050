"""Checks and times comparisons, and lays the results out."""

import sys
from collections.abc import Collection
from typing import TypedDict

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.workloads import Comparison, Workload


class Result(TypedDict):
    workload: str
    shape: list[int]
    operation: str
    microseconds: dict[str, float]
    untimed: dict[str, str]


def _outputs(case: Comparison, name: str) -> list[Tensor]:
    result = case.readers.get(name, lambda same: same)(case.contenders[name](0))
    return [result] if isinstance(result, Tensor) else list(result)


def _agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    if not a.is_floating_point():
        return torch.equal(a.long(), b.long())
    return bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())


def measure(load: Workload, case: Comparison, device: str, without: Collection[str]) -> Result:
    times, untimed, timed = {}, {}, dict(case.floors)
    if case.bytes_moved is not None:
        times["copy"] = case.bytes_moved / timing.copy_bytes_per_us(device)
    expected = _outputs(case, "tokenyard")
    for name, run in case.contenders.items():
        if name in without:
            continue
        print(f"{load.name}: {case.operation}: {name}", file=sys.stderr, flush=True)
        try:
            outputs = _outputs(case, name)
        except Exception as error:  # another project's code may not fit this torch, GPU or shape
            print(f"{name} failed: {error!r}", file=sys.stderr)
            untimed[name] = "fails"
            continue
        if not all(_agree(a, b, case.tolerance) for a, b in zip(outputs, expected, strict=True)):
            untimed[name] = "differs"
        else:
            timed[name] = run
    has_graphs = device == "cuda" and case.in_graph
    replayed = {name: run for name, run in timed.items() if has_graphs and name not in case.waiting}
    eager = {name: run for name, run in timed.items() if name not in replayed}
    times.update(
        zip(replayed, timing.graph_times([*replayed.values()], case.graph_calls), strict=True)
    )
    times.update(zip(eager, timing.wall_times([*eager.values()], device, case.calls), strict=True))
    return Result(
        workload=load.name,
        shape=[load.tokens, load.hidden, load.experts, load.k, load.width],
        operation=case.operation,
        microseconds={name: round(time, 2) for name, time in times.items()},
        untimed=untimed,
    )


def table(results: list[Result]) -> str:
    """Markdown, with a column for each contender."""
    found = [name for r in results for name in (*r["microseconds"], *r["untimed"])]
    names = sorted(dict.fromkeys(found), key=lambda name: name != "copy")
    lines = [["µs", "workload", *names]]
    for r in results:
        cells = {name: f"{time:.1f}" for name, time in r["microseconds"].items()}
        cells |= r["untimed"]
        lines.append([r["operation"], r["workload"], *(cells.get(name, "") for name in names)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| "
        + " | ".join(
            cell.ljust(width) if i < 2 else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        + " |"
        for line in lines
    )
