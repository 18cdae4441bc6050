"""This finds each stack of experts in a checkpoint, puts it together, and takes it apart."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading

from tokenyard._formats.formats import Block
from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf import _schemes
from tokenyard.hf._schemes import Scheme, common_rows, spread_rows


class Stack(NamedTuple):
    """This is one weight of an experts module."""

    shape: tuple[int, int, int]
    """`[E, out, in]`, even if the module holds it transposed."""
    is_transposed: bool
    stems: list[list[str]]
    """For each expert, its gate and up, or its one matrix. Or else one entry for all experts."""

    @property
    def is_by_expert(self) -> bool:
        return len(self.stems) > 1 or len(self.stems[0]) > 1


class Files:
    """These are the tensors of safetensors files, which are read only when they are asked for."""

    def __init__(self, paths: Iterable[str]) -> None:
        opened = [safe_open(path, framework="pt") for path in paths]
        self.owners: dict[str, Any] = {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def tensor(self, key: str) -> Tensor:
        tensor: Tensor = self.owners[key].get_tensor(key)
        return tensor

    def is_narrow(self, key: str) -> bool:
        return bool(self.owners[key].get_slice(key).get_dtype().startswith(("F8", "I8")))


@dataclass
class Pending:
    """transformers takes `[...]` of each value of a state dict, when it comes to load that."""

    make: Callable[[], Tensor]

    def __getitem__(self, everything: Any) -> Tensor:
        return self.make()


def find_stems(
    model: Any, transforms: list[Any], stems: Iterable[str]
) -> dict[str, list[list[str]]]:
    """Gives `Stack.stems`, by the name of a parameter, as transformers' own rules would fill it."""
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, dict[int, dict[int, str]]] = {}
    for stem in stems:
        name, pattern = loading.rename_source_key(stem, renamings, converters, prefix, state)
        if name not in state and stem in state:
            name, pattern = stem, None
        expert = part = 0
        if pattern is not None:
            converter = by_pattern[pattern]
            steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
            if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                expert = int(re.findall(r"\.(\d+)\.", stem)[-1])
                part = converter.source_patterns.index(pattern)
            elif [step for step, _ in steps] != ["Transpose"]:
                continue  # We cannot do the same to packed weights.
        found.setdefault(name, {}).setdefault(expert, {})[part] = stem
    return {
        name: [[parts[i] for i in sorted(parts)] for _, parts in sorted(experts.items())]
        for name, experts in found.items()
    }


def _joined(parts: list[QuantizedWeight]) -> QuantizedWeight:
    """Gates and then ups, each of which keeps its own scales."""
    first = parts[0]
    if len(parts) == 1:
        return first
    rows, block = first.shape[1], first.block

    def join(tensors: list[Any]) -> Tensor:
        return torch.cat([spread_rows(t, rows, block[0]) for t in tensors], 1)

    return QuantizedWeight(
        first.format,
        torch.cat([part.codes for part in parts], 1),
        join([part.scales for part in parts]),
        None if first.zeros is None else join([part.zeros for part in parts]),
        block=(common_rows(rows, block[0]), block[1]),
    )


def read_stack(name: str, stack: Stack, read: Callable[[str], QuantizedWeight]) -> Tensor:
    """It holds one expert at a time beside the result."""
    experts, outputs, inputs = stack.shape
    whole = None
    for expert, stems in enumerate(stack.stems):
        parts = [read(stem) for stem in stems]
        expected = experts // len(stack.stems), outputs // len(stems), inputs
        for stem, part in zip(stems, parts, strict=True):
            if part.shape != expected or expected[0] * len(stack.stems) != experts:
                raise ValueError(
                    f"hf.load: {name} has shape {list(stack.shape)}, but the checkpoint has "
                    f"{len(stack.stems) * len(stems)} of {list(part.shape)} for it, such as {stem}"
                )
        own = _joined(parts)
        if whole is None:
            whole = own._mapped(lambda t: t.new_empty(experts, *t.shape[1:]))
        whole[expert * len(own) : (expert + 1) * len(own)].copy_(own)
    assert whole is not None
    return whole.mT if stack.is_transposed else whole


def _apart(weight: QuantizedWeight, count: int, block: Block) -> list[QuantizedWeight]:
    """Undoes `_joined`."""
    if count == 1:
        return [weight]
    rows = weight.shape[1] // count
    firsts = torch.arange(0, rows, block[0], device=weight.device)
    return [
        QuantizedWeight(
            weight.format,
            weight.codes[:, top : top + rows],
            weight.scales[:, (top + firsts) // weight.block[0]],
            None if weight.zeros is None else weight.zeros[:, (top + firsts) // weight.block[0]],
            block=block,
        )
        for top in range(0, weight.shape[1], rows)
    ]


def write_stack(scheme: Scheme, name: str, stack: Stack, weight: Any) -> dict[str, Tensor]:
    """Writes it under the keys that it came from, unless a block spans its gates and its ups."""
    weight = (weight.mT if stack.is_transposed else weight).cpu()
    if not stack.is_by_expert:
        return _schemes.write(scheme, stack.stems[0][0], weight, is_stack=True)
    count = len(stack.stems[0])
    if count > 1 and weight.shape[1] // count % weight.block[0] != 0:
        return _schemes.write(scheme, name, weight, is_stack=True)
    stored: dict[str, Tensor] = {}
    parts = _apart(weight, count, weight.block if weight.format == "mxfp4" else scheme.block)
    for expert, stems in enumerate(stack.stems):
        for stem, part in zip(stems, parts, strict=True):
            one: Any = part[expert : expert + 1]
            stored |= _schemes.write(scheme, stem, one, is_stack=False)
    return stored


def state_of(
    scheme: Scheme,
    files: Files,
    packed: dict[str, _schemes.Keys],
    stacks: dict[str, Stack],
    dtype: torch.dtype,
) -> dict[str, Any]:
    """Gives the checkpoint as transformers should see it: `stacks` packed, and all else dense."""

    def read(stem: str) -> QuantizedWeight:
        if stem not in packed:
            raise ValueError(f"hf.load: {stem} is not packed, but other experts of its layer are")
        return _schemes.read(scheme, packed[stem], files.tensor)

    def unpacked(stem: str) -> Tensor:
        return read(stem).dequantize(dtype).squeeze(0)

    used = {key for keys in packed.values() for key in keys}
    in_stacks = {stem for stack in stacks.values() for stems in stack.stems for stem in stems}
    plain = [k for k in files.owners if k not in used and not _schemes.is_for_activations(k)]
    makers = {key: partial(files.tensor, key) for key in plain if key not in in_stacks}
    makers |= {stem: partial(unpacked, stem) for stem in packed if stem not in in_stacks}
    makers |= {name: partial(read_stack, name, stack, read) for name, stack in stacks.items()}
    return {key: Pending(make) for key, make in makers.items()}
