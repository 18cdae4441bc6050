"""This runs a whole-model benchmark, and writes its results with the command and the hardware."""

import argparse
import json
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import tokenyard

Measurements = Callable[[argparse.Namespace], Iterable[dict[str, Any]]]


def best_device() -> str:
    has_gpu = torch.cuda.is_available() and tokenyard.build_info()["cuda_architectures"]
    return "cuda" if has_gpu else "cpu"


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def setting(program: str, device: str) -> dict[str, Any]:
    """Every results file begins with this."""
    return {
        "command": " ".join([program, *(a for a in sys.argv[1:] if "json" not in a)]),
        "hardware": _hardware(device),
        "torch": torch.__version__,
        "tokenyard": tokenyard.build_info(),
    }


def report(parser: argparse.ArgumentParser, measurements: Measurements) -> None:
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    whole: dict[str, Any] = setting(parser.prog, best_device()) | {"results": []}
    print(whole["hardware"])
    for result in measurements(args):
        print(", ".join(f"{key}: {value}" for key, value in result.items()), flush=True)
        whole["results"].append(result)
        if args.json:
            args.json.write_text(json.dumps(whole, indent=1) + "\n")


def report_on_random_weights(parser: argparse.ArgumentParser, measurements: Measurements) -> None:
    parser.add_argument("--layers", type=int, help="fewer than the model has")

    def on_gpu(args: argparse.Namespace) -> Iterable[dict[str, Any]]:
        if best_device() != "cuda":
            parser.error("there is no GPU")
        return measurements(args)

    report(parser, on_gpu)
