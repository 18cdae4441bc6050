"""A model that release 0.2 pickled has a quantizer with other records. This converts them."""

import sys
from types import ModuleType
from typing import Any

from tokenyard.hf._dialects import dialect_of
from tokenyard.hf._dialects.dialect import Scheme
from tokenyard.hf._saving import Layout
from tokenyard.hf._stacks import Piece, Stack, to_be_packed


class _Record(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Record":
        return super().__new__(cls, fields)


for _name, _record in ("_schemes", "Scheme"), ("_checkpoint", "Stack"):
    _module = sys.modules[f"tokenyard.hf.{_name}"] = ModuleType(f"tokenyard.hf.{_name}")
    setattr(_module, _record, _Record)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if "stacks" not in state:
        return state
    state, request = dict(state), vars(state["quantization_config"])
    method, format, block, has_zeros = request.pop("scheme")
    scheme = Scheme(format, (1, 32) if format == "mxfp4" else block, has_zeros, format == "int4")
    stacks = {}
    for name, (shape, is_transposed, stems) in state.pop("stacks").items():
        pieces = [[Piece(stem, {}, {}, scheme) for stem in own] for own in stems]
        stack = Stack(shape, is_transposed, pieces, len(stems) * len(stems[0]) > 1)
        stacks[name] = to_be_packed(name, stack, scheme) if state["packs"] else stack
    is_hidden = method != "mxfp4" and not all(stack.is_by_expert for stack in stacks.values())
    dialect = dialect_of(request.pop("published"))
    layout = Layout(dialect, None, stacks, {}, state.pop("conversions"), is_hidden)
    return state | {"layout": layout}
