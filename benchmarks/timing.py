"""Clocks. Each returns the median microseconds per call."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

from benchmarks.workloads import SETS

Timed = Callable[[int], object]
CALLS_PER_GRAPH = 16
WARM_UPS, SAMPLES = 2, 7


def graph_time(run: Timed) -> float:
    """The GPU's time alone."""
    graph, alive = torch.cuda.CUDAGraph(), [run(0)] * SETS
    with torch.cuda.graph(graph):
        for call in range(CALLS_PER_GRAPH):
            alive[call % SETS] = None
            alive[call % SETS] = run(call % SETS)
    samples = []
    for _ in range(WARM_UPS + SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(1e3 * float(start.elapsed_time(end)) / CALLS_PER_GRAPH)
    return statistics.median(samples[WARM_UPS:])


def wall_time(run: Timed, device: str, calls: int = SETS) -> float:
    """Eager calls, with their allocations and any waiting."""
    calls, wait = (calls, torch.cuda.synchronize) if device == "cuda" else (1, lambda: None)
    samples = []
    for sample in range(WARM_UPS + SAMPLES):
        wait()
        start = time.perf_counter()
        for call in range(calls):
            run((sample + call) % SETS)
        wait()
        samples.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(samples[WARM_UPS:])


def best_clock(run: Timed, device: str, in_graph: bool = True, calls: int = SETS) -> float:
    return graph_time(run) if device == "cuda" and in_graph else wall_time(run, device, calls)


@cache
def copy_bytes_per_us(device: str) -> float:
    """Bytes read plus bytes written, by a large copy into memory that is already mapped."""
    buffers = [torch.rand(2**26, device=device) for _ in range(SETS)]
    elapsed = best_clock(lambda i: buffers[i].copy_(buffers[i - 2]), device)
    return 2 * buffers[0].nbytes / elapsed
