"""Times tokenyard beside a plain copy and its alternatives, all in one run."""

import argparse
import ctypes
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import drop_ins, layer, lora, movement, packed, peers, routing, runner
from benchmarks.report import best_device, setting
from benchmarks.workloads import MODELS, Workload

SUITES = {
    "movement": movement.comparisons,
    "routing": routing.comparisons,
    "layer": layer.comparisons,
    "packed": packed.comparisons,
    "lora": lora.comparisons,
    "drop-ins": drop_ins.comparisons,
}
PROGRAM = "python -m benchmarks"
CPU_TOKENS = 2048
PR_SET_THP_DISABLE = 41


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def own_shape(text: str) -> Workload:
    sizes = [positive(part.strip()) for part in text.split(",")]
    if len(sizes) not in (4, 5) or sizes[3] > sizes[2]:
        raise argparse.ArgumentTypeError(f"{text!r} is not T,H,E,k or T,H,E,k,I with k <= E")
    tokens, hidden, experts, k = sizes[:4]
    return Workload(text, tokens, hidden, experts, k, sizes[4] if len(sizes) == 5 else hidden)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["movement"])
    add("--model", nargs="+", choices=MODELS, default=[], help="default: all, without --shape")
    add("--shape", nargs="+", type=own_shape, default=[], metavar="T,H,E,k[,I]")
    add("--tokens", nargs="+", type=positive, help=f"for the models; {CPU_TOKENS} on a CPU")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--device", choices=["cuda", "cpu"], help="default: cuda, if it can be used")
    add("--gemm", choices=["auto", "portable", "torch"], help="sets TOKENYARD_GEMM")
    add("--without", nargs="+", default=[], metavar="COLUMN", help="such as torch.compile")
    add("--all-configs", action="store_true", help="autotune the peers fully: minutes a shape")
    add("--small-pages", action="store_true", help="switch huge pages off for this process")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if args.gemm:  # before the library first reads it
        os.environ["TOKENYARD_GEMM"] = args.gemm
    args.device = args.device or best_device()
    if args.device == "cuda" and best_device() != "cuda":
        parser.error("--device cuda needs a GPU, and a build of tokenyard with CUDA")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    return args


def workloads(args: argparse.Namespace) -> list[Workload]:
    loads = [MODELS[name] for name in args.model or ([] if args.shape else MODELS)]
    if counts := args.tokens or ([CPU_TOKENS] if args.device == "cpu" else None):
        loads = [
            dataclasses.replace(load, name=f"{load.name} T={count}", tokens=count)
            for load in loads
            for count in counts
        ]
    return [dataclasses.replace(w, dtype=getattr(torch, args.dtype)) for w in loads + args.shape]


def measurements(args: argparse.Namespace) -> Iterator[runner.Result]:
    for suite in args.suite:
        for load in workloads(args):
            torch.manual_seed(0)
            torch.compiler.reset()
            cases = SUITES[suite](load)
            while True:
                with torch.device(args.device):  # this slows every call, so it ends before timing
                    case = next(cases, None)
                if case is None:
                    break
                yield runner.measure(load, case, args.device, args.without)


def main() -> None:
    args = parse_arguments()
    if args.small_pages and ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) != 0:
        raise SystemExit("this system cannot switch huge pages off")
    if args.device == "cuda" and not args.all_configs:
        peers.thin_autotuning()
    results: list[runner.Result] = []
    report = setting(PROGRAM, args.device)
    report |= {"dtype": args.dtype, "missing": peers.missing, "results": results}
    for result in measurements(args):
        results.append(result)
        if args.json:  # each time, as the peers' autotuning makes a run long enough to interrupt
            args.json.write_text(json.dumps(report).replace(' {"workload"', '\n{"workload"') + "\n")
    print(", ".join(f"{key}: {report[key]}" for key in ("hardware", "torch", "dtype")))
    print(runner.table(results))
    for name, reason in peers.missing.items():
        print(f"Missing: {name} ({reason}). docs/performance.md says how to install it.")


if __name__ == "__main__":
    main()
