"""transformers calls these while it loads and saves a model with packed experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tokenyard._cache.host import check_room
from tokenyard._formats.formats import FORMATS, FormatName
from tokenyard._formats.frozen import FrozenWeight, is_packed
from tokenyard._formats.weight import QuantizedWeight, quantize
from tokenyard.distributed._shards import is_dtensor
from tokenyard.hf import _dialects
from tokenyard.hf._dialects.dialect import OP, Config, Dialect, Scheme
from tokenyard.hf._files import Files
from tokenyard.hf._manifest import Manifest
from tokenyard.hf._old_pickles import upgraded
from tokenyard.hf._patch import patch
from tokenyard.hf._places import Places
from tokenyard.hf._saving import Layout, is_misread
from tokenyard.hf._stacks import Piece, Stack, read_stack, to_be_packed


@dataclass
class Source:
    """This is a checkpoint while it is loaded."""

    files: Files
    dialect: Dialect | None
    is_hidden: bool
    quantize: FormatName | None
    key_mapping: dict[str, str] | None
    any_size: bool
    cache_device: torch.device | None
    """With an expert cache, the model is loaded on the CPU, but this device packs it."""
    state: dict[str, Any] = field(default_factory=dict)
    """The quantizer fills this state dict, once the model's outline exists."""
    errors: list[ValueError] = field(default_factory=list)


class Request(QuantizationConfigMixin):
    """Carries the checkpoint to the quantizer."""

    def __init__(self, source: Source) -> None:
        self.quant_method: Any = "tokenyard"
        self.source: Source | None = source

    def __deepcopy__(self, memo: Any) -> "Request":
        """transformers copies the configuration, but the source must stay shared."""
        return self

    def to_dict(self) -> Config:
        return {"quant_method": self.quant_method}


@dataclass
class Pending:
    """transformers slices each value of a state dict, when it comes to load that."""

    shape: tuple[int, ...]
    make: Callable[[slice], Tensor]
    """It is given the range of the first dimension."""

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else [slice(None)]
        tensor = self.make(first)
        if all(len(range(n)[own]) == n for n, own in zip(self.shape[1:], rest, strict=False)):
            return tensor
        if isinstance(tensor, QuantizedWeight):
            raise ValueError(f"{OP}: packed experts can be split over ranks only by expert")
        return tensor[(slice(None), *rest)].clone()


def _first_scheme(stack: Stack) -> Scheme | None:
    return stack.pieces[0][0].scheme if stack.pieces else None


@register_quantizer("tokenyard")
class Quantizer(HfQuantizer):
    """It stays on the model, and remembers the checkpoint's layout for `save_pretrained`."""

    quantization_config: Request
    layout: Layout

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        source = self.quantization_config.source
        assert source is not None
        places = Places(model, source.key_mapping)
        if not places.stacks:
            raise ValueError(
                f"{OP}: {type(model).__name__} has no experts that tokenyard can keep packed"
            )
        patch(model)  # Llama 4's blocks must change before accelerate hooks them.
        manifest = Manifest(source.files, places, source.dialect, source.any_size)
        source.state |= self._state(source, manifest, model.config.dtype)
        stacks = {name: stack for name, stack in manifest.stacks.items() if _first_scheme(stack)}
        formats = {
            getattr(_first_scheme(stack), "format", None) for stack in manifest.stacks.values()
        }
        conversions = [rule for rule in places.transforms if rule.was_used()]
        self.packs = source.quantize is not None and formats - {None} != {source.quantize}
        dialect, carried = source.dialect, manifest.carried
        if source.quantize is not None and self.packs:
            is_gpt_oss = model.config.model_type == "gpt_oss"
            (dialect, scheme), carried = _dialects.new_layout(source.quantize, is_gpt_oss), {}
            stacks = {name: to_be_packed(name, s, scheme) for name, s in manifest.stacks.items()}
        assert dialect is not None
        config = dialect.with_dense(manifest.dense_modules(stacks), bool(manifest.unpacked))
        self.layout = Layout(dialect, config, stacks, carried, conversions)
        self.layout.is_hidden = is_misread(self.layout, places, self.packs) or (
            source.is_hidden and not self.packs
        )
        self.validate_environment(device_map=options.get("device_map"))
        if source.cache_device is not None:
            weights = model.named_parameters()
            sizes = (w.numel() * self.param_element_size(model, name, w) for name, w in weights)
            check_room(OP, int(sum(sizes)))

    @staticmethod
    def _state(source: Source, manifest: Manifest, dtype: torch.dtype) -> dict[str, Pending]:
        """Gives the checkpoint as transformers should see it: stacks whole, and all else dense."""
        files = source.files
        read = partial(Piece.read, dialect=source.dialect, tensor=files.tensor)

        def rows(make: Callable[[], Tensor], first: slice) -> Tensor:
            return make() if first == slice(None) else make()[first].clone()

        def unpacked(piece: Any) -> Tensor:
            weight: Any = read(piece)
            dense: Tensor = weight.dequantize(dtype)
            return dense.squeeze(0)

        state = {
            key: Pending(files.headers[key].shape, partial(rows, partial(files.tensor, key)))
            for key in manifest.plain
        }
        for piece in manifest.unpacked:
            assert piece.outline is not None
            shape = piece.outline.shape[len(piece.outline) == 1 :]
            state[piece.stem] = Pending(shape, partial(rows, partial(unpacked, piece)))
        for name, stack in manifest.stacks.items():
            if stack.is_by_expert or _first_scheme(stack):
                experts, *sides = stack.shape
                held = experts, *(sides[::-1] if stack.is_transposed else sides)
                state[name] = Pending(held, partial(read_stack, stack, read))
        return state

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """transformers calls this before the model is built, and after it has made a map itself."""
        if not isinstance(device_map, dict) or not hasattr(self, "layout"):
            return
        for name in self.layout.stacks:
            if get_device(device_map, name) == "disk":
                raise ValueError(f"{OP}: {name} is packed, and so cannot be offloaded to disk")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        stack = self.layout.stacks.get(param_name)
        if stack is None or (scheme := _first_scheme(stack)) is None:
            return param.element_size()
        traits = FORMATS[scheme.format]
        per_block = traits.fitted_scales.itemsize + bool(scheme.has_zeros)
        return 1 / traits.per_byte + per_block / (scheme.block[0] * scheme.block[1])

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self.packs and param_name in self.layout.stacks

    def get_quantize_ops(self) -> Any:
        return SimpleNamespace(convert=self._pack)

    def _pack(self, tensors: dict[str, Any], full_layer_name: str, **options: Any) -> Any:
        (weight,), stack = tensors.values(), self.layout.stacks[full_layer_name]
        weight, source = (
            weight[0] if isinstance(weight, list) else weight,
            self.quantization_config.source,
        )
        assert source is not None and source.quantize is not None
        try:
            weight = weight.mT if stack.is_transposed else weight
            if weight.shape[1:] != stack.shape[1:]:
                raise ValueError(f"it has shape {list(weight.shape)}, not {list(stack.shape)}")
            home, weight = weight.device, weight.to(source.cache_device or weight.device)
            dense = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
            packed = quantize(dense, source.quantize).to(home)
        except ValueError as error:  # transformers would only log this.
            source.errors.append(ValueError(f"{OP}: {full_layer_name}: {error}"))
            raise
        return {full_layer_name: packed.mT if stack.is_transposed else packed}

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name in self.layout.stacks:
            model.get_parameter(name).requires_grad_(False)
        self.quantization_config.source = None
        model.config.quantization_config = self.layout.config
        # This is the one flag by which PEFT's prepare_model_for_kbit_training knows a packed model
        # without taking its layers for another library's.
        model.hqq_quantized = True
        model._weight_conversions = []  # transformers' own do not fit packed keys.
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        has_adapter = getattr(model, "_hf_peft_config_loaded", False)
        return model.state_dict() if has_adapter else self.layout.state(model), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The whole model takes the dtype, as its experts need that of their tokens."""
        if any(is_packed(w) and (w.is_meta or is_dtensor(w)) for w in model.parameters()):
            raise ValueError("dequantize: the experts are offloaded or sharded. Load them whole.")
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, FrozenWeight):
                    dense = weight._dense(dtype).contiguous()
                    setattr(module, name, torch.nn.Parameter(dense, False))
        return model if dtype == model.dtype else torch.nn.Module.to(model, dtype)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return super().dequantize(model, dtype or model.dtype)

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        vars(model).pop("hqq_quantized", None)
        model._weight_conversions = self.layout.conversions

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Trainer would otherwise refuse to train the model's other parameters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True
