"""`hf.load` loads a transformers model whose experts run on tokenyard."""

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from tokenyard._formats.formats import FormatName, format_named
from tokenyard._runtime import checks
from tokenyard.hf import _schemes
from tokenyard.hf._forward import register
from tokenyard.hf._patch import patch

_OP = "hf.load"
# The options of from_pretrained that say where files come from.
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_OPTIONS = {
    "gguf_file": "tokenyard does not read GGUF",
    "quantization_config": "pass quantize= instead",
    "state_dict": "it reads a checkpoint",
}


def _weight_files(name: str, variant: str | None, hub: dict[str, Any]) -> list[str]:
    from transformers.utils.hub import cached_file, cached_files

    ending = "" if variant is None else f".{variant}"
    index = cached_file(
        name,
        f"model.safetensors.index{ending}.json",
        _raise_exceptions_for_missing_entries=False,
        **hub,
    )
    shards = [f"model{ending}.safetensors"]
    if index is not None:
        shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
    return list(cached_files(name, shards, **hub) or [])


def _take_quantization(config: Any) -> dict[str, Any] | None:
    """Removes it, so that transformers does not act on it too."""
    found = None
    for owner in (config.get_text_config(decoder=True), config):
        found = vars(owner).pop("quantization_config", None) or found
    return found if found is None or isinstance(found, dict) else dict(found.to_dict())


def load(
    name: str | os.PathLike[str],
    *,
    quantize: FormatName | None = None,
    model_class: Any = None,
    allow_fp8: bool = False,
    **from_pretrained_options: Any,
) -> Any:
    """Loads a transformers model that runs on tokenyard, and keeps its packed experts packed.

    Experts in FP8, MXFP4 or compressed-tensors' int4 become `QuantizedWeight`s. Other packed
    linears are unpacked to the model's dtype. Any other method is refused before a weight is read.
    The model's `save_pretrained` writes the same codes back.

    Args:
        name: a model on the Hugging Face hub, or a folder.
        quantize: "fp8", "mxfp4" or "int4" packs a dense checkpoint's experts as they are loaded.
        model_class: by default `AutoModelForCausalLM`.
        allow_fp8: as in `expert_mlp`.
        from_pretrained_options: such as `dtype` and `device_map`.
    """
    register()
    import transformers

    from tokenyard.hf._quantizer import Request

    name, options = os.fspath(name), dict(from_pretrained_options)
    checks.boolean(_OP, "allow_fp8", allow_fp8)
    if quantize is not None:
        format_named(_OP, quantize)
    for option, reason in _REFUSED_OPTIONS.items():
        if options.get(option) is not None:
            raise ValueError(f"{_OP}: {option} is not supported: {reason}")
    if (backend := options.setdefault("experts_implementation", "tokenyard")) != "tokenyard":
        raise ValueError(f"{_OP}: experts_implementation is {backend!r}, but must be 'tokenyard'")
    options.setdefault("use_kernels", False)  # A hub kernel would take the experts' place.
    model_class = model_class or transformers.AutoModelForCausalLM
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:  # The options that change the configuration are used up here.
        kept = {
            o: options.pop(o) for o in ("dtype", "torch_dtype", "trust_remote_code") if o in options
        }
        config, options = transformers.AutoConfig.from_pretrained(
            config or name,
            return_unused_kwargs=True,
            trust_remote_code=kept.get("trust_remote_code"),
            **options,
        )
        options.pop("name_or_path", None)
        options |= hub | kept | {"experts_implementation": "tokenyard"}
    published = _take_quantization(config)
    if published is None and quantize is None:
        loaded = model_class.from_pretrained(name, config=config, **options)
        patch(loaded[0] if isinstance(loaded, tuple) else loaded, allow_fp8=allow_fp8)
        return loaded

    is_packed = published is not None
    if published is None:
        published = _schemes.new_config(quantize or "fp8", config.model_type == "gpt_oss")
    request = Request(
        published,
        _schemes.scheme_of(published, getattr(config, "expert_dtype", None) if is_packed else None),
    )
    if quantize not in (None, request.scheme.format):
        raise ValueError(
            f"{_OP}: quantize is {quantize!r}, but {name} is {request.scheme.format} already"
        )
    request.key_mapping = options.get("key_mapping")
    if is_packed:
        request.paths = _weight_files(name, options.pop("variant", None), hub)
        request.state = options["state_dict"] = {}
        config.dtype = config.dtype or torch.bfloat16
        if "generation_config" not in options:
            with contextlib.suppress(OSError):  # The file is optional.
                options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                    name, **hub
                )
            options.setdefault(
                "generation_config", transformers.GenerationConfig.from_model_config(config)
            )
    if is_packed and not issubclass(model_class, transformers.PreTrainedModel):
        # An auto class needs a name, and from_pretrained takes none beside a state dict.
        with torch.device("meta"):
            remote = (
                {"trust_remote_code": options["trust_remote_code"]}
                if "trust_remote_code" in options
                else {}
            )
            outline = model_class.from_config(copy.deepcopy(config), **remote)
        model_class, config = (
            type(outline),
            config if type(outline.config) is type(config) else config.get_text_config(),
        )
    try:
        loaded = model_class.from_pretrained(
            None if is_packed else name, config=config, quantization_config=request, **options
        )
    except RuntimeError:
        if request.errors:
            raise request.errors[0] from None
        raise
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    patch(model, allow_fp8=allow_fp8)
    return loaded
