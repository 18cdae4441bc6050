"""AutoRound has settings of its own, and stores its weights as one of three other dialects does."""

import re
from collections.abc import Mapping

from torch import Tensor

from tokenyard._formats.weight import QuantizedWeight
from tokenyard.hf._dialects import gptq
from tokenyard.hf._dialects.awq import Awq
from tokenyard.hf._dialects.compressed_tensors import CompressedTensors
from tokenyard.hf._dialects.dialect import (
    OP,
    WHOLE,
    Config,
    Dialect,
    Scheme,
    Stored,
    lacking,
    setting,
    word,
)

_ANY_GROUP = {"group_0": {"weights": {"num_bits": 4}}}
# These serve only to read and write, since the schemes come from AutoRound's own settings.
_LAYOUTS: dict[str, Dialect] = {
    "auto_round:auto_gptq": gptq.Gptq({}),
    "auto_round:gptqmodel": gptq.Gptq({"format": "gptq_v2"}),
    "auto_round": gptq.Gptq({"format": "gptq_v2"}),
    "auto_round:auto_awq": Awq({}),
    "auto_round:llm_compressor": CompressedTensors({"config_groups": _ANY_GROUP}),
}


class AutoRound(Dialect):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        packing = word(setting(config, "packing_format", "backend", default="auto_round:auto_gptq"))
        if packing not in _LAYOUTS:
            raise lacking(f"auto-round with packing_format={packing!r}")
        self.layout = _LAYOUTS[packing]
        self.default = self._scheme(config)
        self.others = {
            name: self._scheme(config | changes)
            for name, changes in (config.get("extra_config") or {}).items()
        }
        self.patterns = [name for name in self.others if set(name) & set("*+\\$^[")]

    def _scheme(self, own: Config) -> Scheme | None:
        bits, size, kind = (
            own.get("bits", 4),
            own.get("group_size", 128),
            word(own.get("data_type", "int")),
        )
        if bits in (16, 32):
            return None
        if kind.startswith("int") and (bits == 4 or not isinstance(self.layout, Awq)):
            return gptq.scheme_of("auto-round", bits, size, own.get("sym", True))
        floats = {
            ("mx_fp", 4, 32): Scheme("mxfp4", (1, 32)),
            ("nv_fp", 4, 16): Scheme("nvfp4", (1, 16)),
            ("mx_fp", 8, 32): Scheme("fp8", (1, 32)),
            ("fp", 8, -1): Scheme("fp8", (1, WHOLE)),
            ("fp", 8, 0): Scheme("fp8", (WHOLE, WHOLE)),
        }
        scheme = floats.get((kind.removesuffix(str(bits)), bits, size))
        if scheme is None or not isinstance(self.layout, CompressedTensors):
            raise lacking(
                f"auto-round with data_type={kind!r}, bits={bits!r} and group_size={size!r}"
            )
        return scheme

    def endings(self) -> dict[str, tuple[str, ...]]:
        return self.layout.endings()

    def scheme(self, module: str, stored: Stored) -> Scheme:
        """An entry of `extra_config` is a module's name, or else a pattern."""
        patterns = (name for name in self.patterns if re.search(name, module))
        name = module if module in self.others else next(patterns, "")
        if (scheme := self.others.get(name, self.default)) is None:
            raise ValueError(f"{OP}: {stored.stem} is packed, but its settings say bits=16")
        return scheme

    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        return self.layout.read(scheme, stored)

    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return self.layout.write(scheme, weight, like)

    def with_dense(self, modules: list[str], were_packed: bool) -> Config:
        if not were_packed:
            return dict(self.config)
        dense = {name: {"bits": 16, "data_type": "float"} for name in modules}
        return self.config | {"extra_config": (self.config.get("extra_config") or {}) | dense}
