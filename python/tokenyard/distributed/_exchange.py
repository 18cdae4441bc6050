"""Ranks tell each other their sizes, settings and failures before any row travels."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tokenyard._runtime import checks


def process_group(op: str, group: Any) -> Any:
    """Gives `group`, or the process group of a mesh with one dimension."""
    if dist.is_available() and isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"{op}: group is a mesh of {group.ndim} dimensions, but must have one")
        return group.get_group()
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise checks.wrong_type(op, "group", group, "a ProcessGroup that this rank belongs to")
    return group


def _backends(group: Any) -> dict[str, str]:
    """Gives the group's back end for each type of device."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def compares_arguments(group: Any, device: torch.device, capacity: object) -> bool:
    """Says whether a call starts by swapping numbers. With a capacity, only gloo needs no wait."""
    return not torch.compiler.is_compiling() and (
        capacity is None or _backends(group).get(device.type) == "gloo"
    )


class Settings(NamedTuple):
    """All ranks must agree on these."""

    local_experts: int = 0
    hidden: int = 0
    dtype: int = 0
    k: int = 0
    capacity: int = 0


_SETTING_NAMES = (
    "the number of local experts",
    "the hidden width",
    "the dtype (0 to 3: bfloat16, float32, float16, float64)",
    "k",
    "capacity (-1: None)",
)
# The numbers that a rank tells each other one. Every swap has as many, so any two can meet.
NUMBERS = 5


def _swap(group: Any, header: list[int], numbers: Tensor) -> list[list[list[int]]]:
    values = torch.tensor(header, device="cpu", pin_memory=numbers.is_cuda)
    own = values.to(numbers.device, non_blocking=True).expand(len(numbers), -1)
    tables = torch.cat([own, numbers], 1).repeat(2, 1, 1)
    dist.all_to_all_single(tables[1], tables[0], group=group)
    return tables.mT.tolist()


def no_numbers(group: Any, device: torch.device) -> Tensor:
    return torch.zeros(group.size(), NUMBERS, dtype=torch.int64, device=device)


def swap_numbers(op: str, group: Any, numbers: Tensor, settings: Settings) -> list[list[list[int]]]:
    """Sends row r of `numbers` to rank r, and waits for the device, once.

    Returns the columns sent and the columns received. If a rank has failed, or the ranks disagree
    on the settings, all of them raise.
    """
    sent, (failures, *received) = _swap(group, [False, *settings], numbers)
    if any(failures):
        ranks = [rank for rank, has_failed in enumerate(failures) if has_failed]
        raise ValueError(
            f"{op}: the call failed on the group's ranks {ranks}, whose errors say why"
        )
    for name, by_rank in zip(_SETTING_NAMES, received, strict=False):
        if len(set(by_rank)) > 1:
            raise ValueError(f"{op}: {name} must be the same on all ranks, but is {by_rank}")
    return [sent[-NUMBERS:], received[-NUMBERS:]]


def report_failure(group: Any, capacity: object, *tensors: object) -> None:
    """Takes the place of `swap_numbers` on a rank that cannot get there, so that none waits.

    It uses the device of the first of `tensors` that the group serves.
    """
    if torch.compiler.is_compiling():
        return
    served = _backends(group)
    devices = [t.device for t in tensors if isinstance(t, Tensor) and t.device.type in served]
    device = devices[0] if devices else torch.device(next(iter(served)))
    if compares_arguments(group, device, capacity):
        _swap(group, [True, *Settings()], no_numbers(group, device))
