"""This prints a whole-model benchmark's results, and writes them with the command and the card."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import tokenyard


def report(program: str, results: Iterable[dict[str, Any]], path: Path | None) -> None:
    whole: dict[str, Any] = {
        "command": " ".join([program, *(a for a in sys.argv[1:] if "json" not in a)]),
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tokenyard": tokenyard.build_info(),
        "results": [],
    }
    print(whole["device"])
    for result in results:
        print(", ".join(f"{key}: {value}" for key, value in result.items()), flush=True)
        whole["results"].append(result)
        if path:
            path.write_text(json.dumps(whole, indent=1) + "\n")
