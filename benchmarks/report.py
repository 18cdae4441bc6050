"""This runs a whole-model benchmark, and writes its results with the command and the card."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import tokenyard


def report(
    parser: argparse.ArgumentParser,
    measurements: Callable[[argparse.Namespace], Iterable[dict[str, Any]]],
) -> None:
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    whole: dict[str, Any] = {
        "command": " ".join([parser.prog, *(a for a in sys.argv[1:] if "json" not in a)]),
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tokenyard": tokenyard.build_info(),
        "results": [],
    }
    print(whole["device"])
    for result in measurements(args):
        print(", ".join(f"{key}: {value}" for key, value in result.items()), flush=True)
        whole["results"].append(result)
        if args.json:
            args.json.write_text(json.dumps(whole, indent=1) + "\n")
