"""A dialect says how one family of checkpoints describes, names and stores packed weights.

A weight's stem is the key that it would have unpacked, such as `...up_proj.weight`. Each of its
tensors has a role, such as "codes" or "scales".
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tokenyard._formats.formats import FORMATS, Block, FormatName, grid_of
from tokenyard._formats.weight import QuantizedWeight

OP = "hf.load"
WHOLE = 2**31 - 2  # This side of a block is as long as any weight's.
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
Config = dict[str, Any]


class Scheme(NamedTuple):
    """This is what a configuration says of one module's weight."""

    format: FormatName
    block: Block
    has_zeros: bool | None = False
    """None leaves it to the tensors."""
    in_words: bool = False
    """Integer codes share int32 words, where they could be stored one to a byte."""


def lacking(what: str) -> ValueError:
    return ValueError(f"{OP}: the checkpoint uses {what}, which tokenyard lacks")


def word(value: Any) -> str:
    """Gives a setting that is a name, whether it came as text in any case or as an enum."""
    return "" if value is None else str(getattr(value, "value", value)).lower()


def setting(config: Config, *names: str, default: Any = None) -> Any:
    """Gives the first of a setting's names that is set."""
    return next((config[name] for name in names if config.get(name) is not None), default)


def checked_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ValueError(
            f"{OP}: the checkpoint's {name} is {size!r}, but must be a positive integer"
        )
    return size


def checked_sides(name: str, block: Any) -> Block:
    if not isinstance(block, (list, tuple)) or len(block) != 2:
        raise ValueError(f"{OP}: the checkpoint's {name} is {block!r}, but must be two sizes")
    return checked_size(name, block[0]), checked_size(name, block[1])


class Stored:
    """These are one weight's tensors by role. It names the key of any that does not fit.

    While a manifest is made, all but the small ones are on the meta device.
    """

    def __init__(self, stem: str, keys: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
        self.stem, self.keys, self.tensors = stem, keys, tensors
        self.unread = set(keys)

    def fault(self, role: str, reason: str) -> ValueError:
        return ValueError(f"{OP}: {self.keys[role]} {reason}")

    def take(self, role: str, *dtypes: torch.dtype) -> Tensor:
        if role not in self.keys:
            known = ", ".join(self.keys.values())
            raise ValueError(f"{OP}: {self.stem} lacks its {role}. The checkpoint has only {known}")
        self.unread.discard(role)
        if (tensor := self.tensors[role]).dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise self.fault(role, f"has dtype {tensor.dtype}, but its scheme needs {allowed}")
        return tensor

    def matrices(self, role: str, *dtypes: torch.dtype) -> Tensor:
        """A single matrix comes as a stack of one."""
        tensor = self.take(role, *dtypes)
        if tensor.dim() not in (2, 3):
            raise self.fault(role, f"has shape {list(tensor.shape)}, which is no matrix")
        return tensor if tensor.dim() == 3 else tensor[None]

    def shaped(self, role: str, shape: Sequence[int], *dtypes: torch.dtype) -> Tensor:
        """Dimensions of size 1 may be missing or spare."""
        tensor = self.take(role, *dtypes)
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.fault(role, f"has shape {list(tensor.shape)}, but must be {list(shape)}")
        return tensor.reshape(shape)

    def expect(self, role: str, is_right: Tensor, reason: str) -> None:
        if not is_right.is_meta and not is_right.all():
            raise self.fault(role, reason)

    def weight(
        self,
        scheme: Scheme,
        codes: Tensor,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
    ) -> QuantizedWeight:
        """Completes `[E, out, in]` codes with their scales, which may have any float dtype."""
        traits = FORMATS[scheme.format]
        grid = grid_of((*codes.shape[:2], codes.shape[2] * traits.per_byte), scheme.block)
        is_e4m3 = traits.byte_scales == torch.float8_e4m3fn
        dtypes = (torch.float8_e4m3fn,) if is_e4m3 else traits.scales
        scales = self.shaped("scales", grid, *dict.fromkeys((*FLOATS, *dtypes)))
        if traits.byte_scales and scales.dtype not in traits.scales:
            given, scales = scales, scales.to(traits.byte_scales)
            is_exact = (scales.to(given.dtype) == given) | given.isnan()
            self.expect("scales", is_exact, f"holds a scale that {traits.byte_scales} lacks")
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        return QuantizedWeight(
            scheme.format, codes, scales, zeros, block=scheme.block, row_scales=row_scales
        )


def plain_groups(inputs: int, size: int) -> Tensor:
    return (torch.arange(inputs, device="cpu") // size).int()


def check_groups(stored: Stored, inputs: int, size: int) -> None:
    """GPTQ's `desc_act` scatters each group over the inputs, differently for every expert."""
    groups = stored.shaped("groups", (inputs,), torch.int32, torch.int64)
    if not torch.equal(groups.int(), plain_groups(inputs, size)):
        raise lacking(f"reordered groups, from desc_act or actorder ({stored.keys['groups']})")


class Dialect(ABC):
    """The constructor refuses a `quantization_config` that has a setting which we lack."""

    ENDINGS: ClassVar[dict[str, tuple[str, ...]]]
    """For each role, what follows the stem. An ending with a dot takes the place of `.weight`."""
    DENSE_LISTS: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)
    """These settings list the modules that are not packed. Others read at least the first."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def scheme(self, module: str, stored: Stored) -> Scheme:
        """Gives the scheme of a module whose tensors are packed."""

    @abstractmethod
    def read(self, scheme: Scheme, stored: Stored) -> QuantizedWeight:
        """It must also work on the meta device."""

    @abstractmethod
    def write(
        self, scheme: Scheme, weight: QuantizedWeight, like: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Undoes `read`, by role and with the experts first. `like` is what was read."""

    def endings(self) -> dict[str, tuple[str, ...]]:
        return self.ENDINGS

    def new_ending(self, scheme: Scheme, role: str) -> str:
        return self.endings()[role][0]

    def with_dense(self, modules: list[str], were_packed: bool) -> Config:
        """Gives the configuration, saying that these modules are not packed.

        Its own lists stay as they are, unless some of the modules have been unpacked.
        """
        config = dict(self.config)
        for name in self.DENSE_LISTS:
            own = config.get(name)
            if (were_packed and own is not None) or (own is None and name == self.DENSE_LISTS[0]):
                config[name] = list(dict.fromkeys([*(own or ()), *modules]))
        return config
