"""transformers calls these while it loads and saves a model with packed experts."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tokenyard._formats.formats import FORMATS
from tokenyard._formats.weight import QuantizedWeight, quantize
from tokenyard.hf import _checkpoint, _schemes
from tokenyard.hf._checkpoint import Files, Stack
from tokenyard.hf._forward import has_hook, weight_names


class Request(QuantizationConfigMixin):
    """Carries `load`'s arguments to the quantizer."""

    def __init__(self, published: dict[str, Any], scheme: _schemes.Scheme) -> None:
        self.quant_method: Any = "tokenyard"
        self.published, self.scheme = published, scheme
        self.key_mapping: dict[str, str] | None = None
        self.state: dict[str, Any] | None = None
        """For a packed checkpoint, the state dict that the quantizer is to fill."""
        self.paths: list[str] = []
        self.errors: list[ValueError] = []

    def __deepcopy__(self, memo: Any) -> "Request":
        """transformers copies the configuration, but `state` and `errors` must stay shared."""
        return self

    def to_dict(self) -> dict[str, Any]:
        return dict(self.published)


def _stacks_of(model: Any) -> dict[str, Stack]:
    """Each has its own name as its stem so far."""
    stacks = {}
    for prefix, module in model.named_modules():
        for own in weight_names(module) if has_hook(module) else ():
            weight, name = getattr(module, own), f"{prefix}.{own}"
            experts, outputs, inputs = (weight.mT if module.is_transposed else weight).shape
            stacks[name] = Stack((experts, outputs, inputs), module.is_transposed, [[name]])
    return stacks


@register_quantizer("tokenyard")
class Quantizer(HfQuantizer):
    """It stays on the model, and remembers the checkpoint's keys for `save_pretrained`."""

    quantization_config: Request

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        request, self.stacks = self.quantization_config, _stacks_of(model)
        if not self.stacks:
            raise ValueError(
                f"hf.load: {type(model).__name__} has no experts that tokenyard can keep packed"
            )
        paths = request.paths or options.get("checkpoint_files") or []
        files = Files(path for path in paths if str(path).endswith(".safetensors"))
        is_packed = request.state is not None
        packed = (
            _schemes.find_packed(request.scheme, files.owners, files.is_narrow) if is_packed else {}
        )
        used = {key for keys in packed.values() for key in keys}
        stems = [*packed, *(key for key in files.owners if key not in used)]
        transforms = get_model_conversion_mapping(model, request.key_mapping)
        found = _checkpoint.find_stems(model, transforms, stems)
        for name, stack in self.stacks.items():
            if is_packed and name not in found:
                raise ValueError(f"hf.load: the checkpoint has no {name} that tokenyard can read")
            self.stacks[name] = stack._replace(stems=found.get(name, stack.stems))
        if request.state is not None:
            self.stacks = {
                name: stack
                for name, stack in self.stacks.items()
                if any(stem in packed for stems in stack.stems for stem in stems)
            }
            dtype = model.config.dtype
            request.state |= _checkpoint.state_of(request.scheme, files, packed, self.stacks, dtype)
        self.packs = not is_packed

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("hf.load: packed experts cannot be offloaded to disk")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self.stacks:
            return param.element_size()
        scheme = self.quantization_config.scheme
        return 1 / FORMATS[scheme.format].per_byte + (0 if scheme.format == "fp8" else 3 / 32)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self.packs and param_name in self.stacks

    def get_quantize_ops(self) -> Any:
        return SimpleNamespace(convert=self._pack)

    def _pack(self, tensors: dict[str, Any], full_layer_name: str, **options: Any) -> Any:
        (weight,), stack = tensors.values(), self.stacks[full_layer_name]
        weight = weight[0] if isinstance(weight, list) else weight
        try:
            weight = weight.mT if stack.is_transposed else weight
            if weight.shape != stack.shape:
                raise ValueError(f"it has shape {list(weight.shape)}, not {list(stack.shape)}")
            packed = quantize(weight, self.quantization_config.scheme.format)
        except ValueError as error:  # transformers would only log this.
            self.quantization_config.errors.append(
                ValueError(f"hf.load: {full_layer_name}: {error}")
            )
            raise
        return {full_layer_name: packed.mT if stack.is_transposed else packed}

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name in self.stacks:
            model.get_parameter(name).requires_grad_(False)
        request = self.quantization_config
        request.state, request.paths = None, []
        dense = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear)
            or (has_hook(module) and f"{name}.down_proj" not in self.stacks)
        ]
        model.config.quantization_config = _schemes.with_dense_modules(request.published, dense)
        # Saving gives the keys their old names here, as transformers' rules do not fit packed ones.
        self.conversions, model._weight_conversions = model._weight_conversions, []
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = model.state_dict()
        if getattr(model, "_hf_peft_config_loaded", False):
            return state, {}
        stored: dict[str, Tensor] = {}
        for name in [name for name, tensor in state.items() if isinstance(tensor, QuantizedWeight)]:
            if name not in self.stacks:
                raise ValueError(
                    f"save_pretrained: {name} is packed, but was not loaded by that name"
                )
            scheme = self.quantization_config.scheme
            stored |= _checkpoint.write_stack(scheme, name, self.stacks[name], state.pop(name))
        state = remove_tied_weights_from_state_dict(state, model)
        model._weight_conversions = self.conversions
        try:
            state = revert_weight_conversion(model, state)
        finally:
            model._weight_conversions = []
        return state | stored, {}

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
