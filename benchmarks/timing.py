"""Clocks. Each returns the median microseconds per call."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

from benchmarks.workloads import SETS

Timed = Callable[[int], object]
WARM_UPS, SAMPLES = 2, 7


def graph_times(runs: list[Timed], calls: int = 16) -> list[float]:
    """The GPU's time alone. A card slows as it warms, so the runs take turns, in both orders."""
    graphs = [torch.cuda.CUDAGraph() for _ in runs]
    for run, graph in zip(runs, graphs, strict=True):
        alive = [run(0)] * SETS
        with torch.cuda.graph(graph):
            for call in range(calls):
                alive[call % SETS] = None
                alive[call % SETS] = run(call % SETS)
    samples: list[list[float]] = [[] for _ in runs]
    for sample in range(WARM_UPS + SAMPLES):
        for graph, own in list(zip(graphs, samples, strict=True))[:: (-1) ** sample]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # which hides the launch of the one that is timed
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(1e3 * float(start.elapsed_time(end)) / calls)
    return [statistics.median(own[WARM_UPS:]) for own in samples]


def wall_times(
    runs: list[Timed], device: str, calls: int = SETS, samples: int = SAMPLES
) -> list[float]:
    """Eager calls, with their allocations and any waiting. The runs take turns."""
    calls, wait = (calls, torch.cuda.synchronize) if device == "cuda" else (1, lambda: None)
    times: list[list[float]] = [[] for _ in runs]
    for sample in range(WARM_UPS + samples):
        for run, own in zip(runs, times, strict=True):
            wait()
            start = time.perf_counter()
            for call in range(calls):
                run((sample + call) % SETS)
            wait()
            own.append(1e6 * (time.perf_counter() - start) / calls)
    return [statistics.median(own[WARM_UPS:]) for own in times]


@cache
def copy_bytes_per_us(device: str) -> float:
    """Bytes read plus bytes written, by a large copy into memory that is already mapped."""
    buffers = [torch.rand(2**26, device=device) for _ in range(SETS)]

    def copy(i: int) -> object:
        return buffers[i].copy_(buffers[i - 2])

    [elapsed] = graph_times([copy]) if device == "cuda" else wall_times([copy], device)
    return 2 * buffers[0].nbytes / elapsed
