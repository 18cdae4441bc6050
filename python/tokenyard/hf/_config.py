"""This finds a checkpoint's configuration, its `quantization_config` and its model's class."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import find_adapter_config_file

from tokenyard.hf._dialects.dialect import Config

# Older releases keep their quantization_config in these files, which need not name the method.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def _named_class(architectures: list[str] | None) -> Any:
    return getattr(transformers, architectures[0], None) if architectures else None


def find_base(name: str, hub: dict[str, Any]) -> str | None:
    """If `name` holds an adapter, this gives its base model, which may lie in the same folder."""
    if not is_peft_available() or (path := find_adapter_config_file(name, **hub)) is None:
        return None
    if (Path(name) / hub.get("subfolder", "") / "config.json").exists():
        return name
    if not (base := json.loads(Path(path).read_text()).get("base_model_name_or_path")):
        raise ValueError(f"hf.load: {path} has no base_model_name_or_path")
    return str(base)


def read_config(
    name: str, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Gives the configuration, and the options that changing it has not used up."""
    options = dict(options)
    source = options.pop("config", None) or name
    if isinstance(source, transformers.PreTrainedConfig):
        return copy.deepcopy(source), options
    own = "dtype", "torch_dtype", "trust_remote_code", "experts_implementation"
    kept = {option: options.pop(option) for option in own if option in options}
    trusts = kept.get("trust_remote_code")
    settings, rest = transformers.PreTrainedConfig.get_config_dict(source, **options)
    model_class = _named_class(settings.get("architectures"))
    if model_class and not trusts and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        # Kimi-K2, for one, has a type of its own and another model's architecture.
        known = {k: v for k, v in settings.items() if k not in ("model_type", "auto_map")}
        config, options = model_class.config_class.from_dict(
            known, return_unused_kwargs=True, **rest
        )
    else:
        config, options = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, trust_remote_code=trusts, **options
        )
    options.pop("name_or_path", None)
    return config, options | hub | kept


def take_quantization(config: Any, name: str, hub: dict[str, Any]) -> Config | None:
    """Removes it from the configuration, so that transformers does not act on it too."""
    found = None
    for owner in (config.get_text_config(decoder=True), config):
        found = vars(owner).pop("quantization_config", None) or found
    if found is not None:
        return found if isinstance(found, dict) else dict(found.to_dict())
    for file, method in _SIDE_FILES.items():
        quietly = dict(
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if path := cached_file(name, file, **quietly, **hub):
            return {"quant_method": method} | dict(json.loads(Path(path).read_text()))
    return None


def default_class(config: Any) -> Any:
    auto = transformers.AutoModelForCausalLM
    has_entry = type(config) in auto._model_mapping or auto.__name__ in getattr(
        config, "auto_map", ()
    )
    return auto if has_entry else _named_class(config.architectures) or auto


def concrete_class(model_class: Any, config: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """An auto class needs a name, and `from_pretrained` takes none beside a state dict.

    This gives the class that it would choose, and that class's part of the configuration.
    """
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class, config
    remote = {o: options[o] for o in ("trust_remote_code", "code_revision") if o in options}
    with torch.device("meta"):
        outline = model_class.from_config(copy.deepcopy(config), **remote)
    return type(outline), config if type(outline.config) is type(
        config
    ) else config.get_text_config()
