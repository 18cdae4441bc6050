"""This says where in a model each key of a checkpoint belongs, by transformers' own rules."""

import re
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from tokenyard.hf._forward import has_hook, is_llama4_experts, weight_names
from tokenyard.hf._stacks import Stack

# llm-compressor stores every model's experts like this, also where transformers has no such rule.
_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
_MERGE, _JOIN = ("MergeModulelist", 0), ("Concatenate", 1)


class Place(NamedTuple):
    names: tuple[str, ...]
    """These are the parameters or buffers that the key fills."""
    expert: int | None = None
    """This is set if the key is one expert's matrix."""
    part: int = 0
    parts: int = 1
    """A gate and its up are two parts."""
    is_converted: bool = False
    """It is true if only transformers knows how the tensor becomes the parameter."""


def _stacks_of(model: Any) -> dict[str, Stack]:
    stacks = {}
    for prefix, module in model.named_modules():
        if not has_hook(module) and not is_llama4_experts(module):
            continue
        is_transposed = getattr(module, "is_transposed", True)
        for own in weight_names(module):
            weight = getattr(module, own)
            experts, outputs, inputs = (weight.mT if is_transposed else weight).shape
            stacks[f"{prefix}.{own}"] = Stack((experts, outputs, inputs), is_transposed, [])
    return stacks


class Places:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        self.model, self.state, self.stacks = model, model.state_dict(), _stacks_of(model)
        self.modules = dict(model.named_modules())
        self.transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [t for t in self.transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in self.transforms if isinstance(t, loading.WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}

    def _rename(self, key: str) -> tuple[str, Any]:
        prefix = self.model.base_model_prefix
        name, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, prefix, self.state
        )
        return (key, None) if name not in self.state and key in self.state else (name, pattern)

    def find(self, key: str) -> Place | None:
        name, pattern = self._rename(key)
        if name not in self.state:
            return self._find_expert(key)
        if pattern is None:
            return Place((name,))
        converter = self._by_pattern[pattern]
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        sources, targets = converter.source_patterns, converter.target_patterns
        if name in self.stacks and steps in ([_MERGE], [_MERGE, _JOIN]):
            expert = int(re.findall(r"\.(\d+)\.", key)[-1])
            return Place((name,), expert, sources.index(pattern), len(sources))
        names = tuple(name.replace(targets[0], target) for target in targets)
        may_transpose = all(getattr(op, "check_dims", False) for op in converter.operations)
        return Place(names, is_converted=not (name in self.stacks and may_transpose))

    def has_rule_for(self, key: str) -> bool:
        """Says whether transformers merges or transposes this key into a parameter."""
        name, pattern = self._rename(key)
        return pattern is not None and name in self.state

    def _find_expert(self, key: str) -> Place | None:
        if (match := _ONE_EXPERT.fullmatch(key)) is None:
            return None
        down = self._rename(f"{match[1]}.down_proj")[0]
        if down not in self.stacks:
            return None
        prefix, expert = down.removesuffix(".down_proj"), int(match[2])
        if match[3] in ("down_proj", "w2"):
            return Place((down,), expert)
        is_up, module = match[3] in ("up_proj", "w3"), self.modules[prefix]
        if f"{prefix}.up_proj" in self.stacks:
            return Place((f"{prefix}.up_proj",), expert) if is_up else None
        in_halves = getattr(module, "is_concatenated", True)
        return Place((f"{prefix}.gate_up_proj",), expert, int(is_up), 2) if in_halves else None

    def is_foreign(self, key: str) -> bool:
        """Says whether a key without a place belongs to a part of the model that was not built,
        such as a vision tower or a layer that predicts further tokens."""
        name = self._rename(key)[0]
        ignored = [r"rotary_emb\.inv_freq", r"position_ids$"]
        if any(
            re.search(p, name)
            for p in [*ignored, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        ):
            return True
        layer = re.match(r".*?\.\d+(?=\.)", name)
        owner, base = layer[0] if layer else name.rpartition(".")[0], self.model.base_model_prefix
        names = owner, f"{base}.{owner}", owner.removeprefix(f"{base}.")
        return not owner or not any(own in self.modules for own in names)

    def missing(self, filled: set[str]) -> list[str]:
        """A tied weight may be missing, and so may a new head for another task."""
        model, tied = self.model, self.model.all_tied_weights_keys
        ignored = model._keys_to_ignore_on_load_missing or ()
        present = filled | {s for t, s in tied.items() if t in filled}
        needed = {id(m) for m in (*model.base_model.modules(), model.get_output_embeddings())}
        return [
            name
            for name in self.state
            if name not in present
            and tied.get(name) not in present
            and id(self.modules[name.rpartition(".")[0]]) in needed
            and not any(re.search(pattern, name) for pattern in ignored)
        ]
