"""These extend functions of accelerate and transformers that have no hook for a tensor subclass.

None of them changes for a model without packed weights.
"""

import importlib.util
from collections import OrderedDict
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tokenyard._formats.frozen import FrozenWeight, is_packed
from tokenyard._formats.weight import QuantizedWeight


def _in_parts(state: dict[str, Any]) -> dict[str, Any]:
    """safetensors holds only plain tensors, so each part of a packed weight gets a key."""
    flat: dict[str, Any] = OrderedDict()
    for key, value in state.items():
        if isinstance(value, QuantizedWeight):
            flat |= {
                f"{key}.{part}": getattr(value, part) for part in value.__tensor_flatten__()[0]
            }
        else:
            flat[key] = value
    return flat


def _from_parts(flat: dict[str, Tensor], like: dict[str, Any]) -> dict[str, Tensor]:
    state = dict(flat)
    for key, own in like.items():
        if not isinstance(own, QuantizedWeight):
            continue
        keys = [f"{key}.{part}" for part in own.__tensor_flatten__()[0]]
        if all(
            k in state and state[k].dtype == t.dtype
            for k, t in zip(keys, own._tensors(), strict=True)
        ):
            state[key] = own._with_tensors(state.pop(part) for part in keys)
    return state


def _extend_accelerate() -> None:
    from accelerate import checkpointing
    from accelerate.utils import other

    clean, load_model = other.clean_state_dict_for_safetensors, checkpointing.load_model

    @wraps(load_model)
    def load_parts(model: Any, *arguments: Any, **options: Any) -> Any:
        if not any(map(is_packed, model.parameters())):
            return load_model(model, *arguments, **options)
        own = model.state_dict()
        stand_in: Any = SimpleNamespace(
            state_dict=lambda: _in_parts(own),
            load_state_dict=lambda flat, strict: model.load_state_dict(
                _from_parts(flat, own), strict
            ),
        )
        return load_model(stand_in, *arguments, **options)

    other.clean_state_dict_for_safetensors = wraps(clean)(lambda state: clean(_in_parts(state)))
    checkpointing.load_model = load_parts


def _extend_footprint() -> None:
    from transformers import PreTrainedModel

    footprint = PreTrainedModel.get_memory_footprint

    @wraps(footprint)
    def packed_footprint(model: Any, *arguments: Any, **options: Any) -> int:
        packed = [w for w in model.parameters() if isinstance(w, FrozenWeight)]
        saving = sum(w.numel() * w.element_size() - w.nbytes for w in packed)
        return int(footprint(model, *arguments, **options) - saving)

    PreTrainedModel.get_memory_footprint = packed_footprint  # type: ignore[assignment,method-assign]


@cache
def extend_tools() -> None:
    _extend_footprint()
    if importlib.util.find_spec("accelerate") is not None:
        _extend_accelerate()
