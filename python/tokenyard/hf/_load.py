"""`hf.load` loads a transformers model whose experts run on tokenyard."""

import contextlib
import math
import os
from typing import Any

import torch

from tokenyard._cache.host import check_room
from tokenyard._formats.formats import FormatName, format_named
from tokenyard._runtime import checks
from tokenyard.hf import _dialects
from tokenyard.hf._dialects.dialect import FLOATS, Config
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


def _load_dense(
    name: str, model_class: Any, config: Any, options: dict[str, Any], offloads: bool
) -> Any:
    from tokenyard.hf import _files, _manifest

    with contextlib.suppress(OSError):  # transformers knows other kinds of folder, and the errors.
        files = _files.Files(_files.find_files(name, config, _hub_of(options), options))
        _manifest.refuse_packed(files)
        if offloads:  # No dtype has fewer than two bytes.
            check_room(_OP, sum(2 * math.prod(header.shape) for header in files.headers.values()))
    return model_class.from_pretrained(name, config=config, **options)


def _load_packed(
    name: str,
    model_class: Any,
    config: Any,
    options: dict[str, Any],
    published: Config | None,
    quantize: FormatName | None,
    cache_device: torch.device | None,
) -> Any:
    """transformers loads a state dict, whose tensors are made as it asks for them."""
    from transformers import GenerationConfig

    from tokenyard.hf import _config, _files, _manifest
    from tokenyard.hf._quantizer import Request, Source

    dialect, hub = None if published is None else _dialects.dialect_of(published), _hub_of(options)
    files = _files.Files(_files.find_files(name, config, hub, options))
    if dialect is None:
        _manifest.refuse_packed(files)
    source = Source(
        files,
        dialect,
        _dialects.is_hidden(published or {}),
        quantize,
        options.get("key_mapping"),
        bool(options.get("ignore_mismatched_sizes")),
        cache_device,
    )
    floats = (
        h.dtype for key, h in files.headers.items() if h.dtype in FLOATS and key.endswith(".weight")
    )
    config.dtype = config.dtype or next(floats, torch.bfloat16)
    if options.get("generation_config") is None:
        try:
            options["generation_config"] = GenerationConfig.from_pretrained(name, **hub)
        except OSError:  # The file is optional.
            options["generation_config"] = GenerationConfig.from_model_config(config)
    model_class, config = _config.concrete_class(model_class, config, options)
    options.pop("code_revision", None)
    options |= dict(state_dict=source.state, quantization_config=Request(source))
    try:
        return model_class.from_pretrained(None, config=config, **options)
    except RuntimeError:
        if source.errors:
            raise source.errors[0] from None
        raise


def _hub_of(options: dict[str, Any]) -> dict[str, Any]:
    return {option: options[option] for option in _HUB_OPTIONS if option in options}


def load(
    name: str | os.PathLike[str],
    *,
    quantize: FormatName | None = None,
    model_class: Any = None,
    allow_fp8: bool = False,
    expert_memory: int | str | None = None,
    **from_pretrained_options: Any,
) -> Any:
    """Loads a transformers model that runs on tokenyard, and keeps its packed experts packed.

    It reads FP8, MXFP4, compressed-tensors, ModelOpt, GPTQ, AWQ and AutoRound. Their experts become
    `QuantizedWeight`s, and other packed linears are unpacked to the model's dtype. Any other
    layout, and any missing or spare tensor, is refused before a weight is read. The model's
    `save_pretrained` writes the same codes back.

    Args:
        name: a model on the Hugging Face hub, or a folder. An adapter there is applied, to the
            model beside it or else to the one that it names.
        quantize: a format, in which the experts are packed as they are loaded. They may be dense,
            or packed in another format.
        model_class: by default `AutoModelForCausalLM`, or where that has no entry the class that
            the configuration names.
        allow_fp8: as in `expert_mlp`.
        expert_memory: bytes, or a size such as "8GiB". The experts are then frozen, and stay in
            host memory behind an `ExpertCache` of that size. `device_map` names the one device for
            it and for the rest of the model, which by default is the GPU.
        from_pretrained_options: such as `dtype` and `device_map`.
    """
    register()
    from tokenyard.hf import _config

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
    cache = None
    if expert_memory is not None:
        from tokenyard.hf import _offload

        cache = _offload.open_cache(expert_memory, options)
    hub = _hub_of(options)
    base = _config.find_base(name, hub)
    if base not in (None, name):  # These two said where the adapter lies.
        options.pop("revision", None), options.pop("subfolder", None)
    adapter = {o: options.pop(o) for o in ("adapter_name", "adapter_kwargs") if o in options}
    config, options = _config.read_config(base or name, _hub_of(options), options)
    published = _config.take_quantization(config, base or name, _hub_of(options))
    model_class = model_class or _config.default_class(config)
    if published is None and quantize is None:
        loaded = _load_dense(
            base or name, model_class, config, options | adapter, cache is not None
        )
    else:
        loaded = _load_packed(
            base or name,
            model_class,
            config,
            options,
            published,
            quantize,
            cache.device if cache else None,
        )
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = base or name
    if base is not None and not getattr(model, "_hf_peft_config_loaded", False):
        adapter["adapter_kwargs"] = hub | (adapter.get("adapter_kwargs") or {})
        model.load_adapter(name, **adapter)
    patch(model, allow_fp8=allow_fp8)
    if cache is not None:
        _offload.offload(model, cache)
    return loaded
