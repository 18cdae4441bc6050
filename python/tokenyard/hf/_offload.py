"""This moves a loaded model's experts behind a cache, and the rest of it to the cache's device."""

import os
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int
from torch.nn import Parameter
from transformers.integrations.accelerate import check_and_set_device_map
from transformers.utils.logging import tqdm

from tokenyard._cache.cache import ExpertCache
from tokenyard._cache.weight import on_host
from tokenyard._runtime.library import build_info
from tokenyard.hf._dialects.dialect import OP
from tokenyard.hf._forward import has_hook, is_llama4_experts, takes_factors, weight_names


def _one_device(device_map: Any) -> torch.device:
    if device_map in (None, "auto"):
        has_gpu = torch.cuda.is_available() and build_info()["cuda_architectures"]
        device_map = (
            int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if has_gpu else "cpu"
        )
    places = check_and_set_device_map(device_map)
    devices = set(places.values()) if isinstance(places, dict) else ()
    if len(devices) != 1 or "disk" in devices:
        raise ValueError(
            f"{OP}: expert_memory needs one device for each process, but device_map is "
            f"{device_map!r}"
        )
    return torch.device(*devices)


def open_cache(expert_memory: int | str, options: dict[str, Any]) -> ExpertCache:
    """It takes `device_map` over, and has the model loaded on the CPU."""
    for option in "distributed_config", "tp_plan", "max_memory":
        if options.get(option) is not None:
            raise ValueError(f"{OP}: {option} cannot go with expert_memory")
    size = (
        convert_file_size_to_int(expert_memory) if isinstance(expert_memory, str) else expert_memory
    )
    cache = ExpertCache(size, _one_device(options.get("device_map")))
    options["device_map"] = "cpu"
    return cache


def state_on_host(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Whatever saves a state dict then meets ordinary weights. Pickled models name this hook."""
    for name in weight_names(module):
        if prefix + name in state:
            state[prefix + name] = on_host(state[prefix + name])


def offload_block(module: Any, cache: ExpertCache) -> None:
    names, flips = weight_names(module), getattr(module, "is_transposed", True)
    weights = [getattr(module, name).detach() for name in names]
    offloaded = cache.offload(*(weight.mT if flips else weight for weight in weights))
    for name, weight in zip(names, offloaded, strict=True):
        setattr(module, name, Parameter(weight.mT if flips else weight, False))
    module.register_state_dict_post_hook(state_on_host)


def offload(model: Any, cache: ExpertCache) -> None:
    """Each layer is freed once it is copied, so the host never holds the experts twice."""
    blocks = [module for module in model.modules() if has_hook(module) or is_llama4_experts(module)]
    if not blocks or not all(map(takes_factors, blocks)):
        raise ValueError(
            f"{OP}: expert_memory needs experts that run on tokenyard, but those of "
            f"{type(model).__name__} do not. hf.patch(model) says why."
        )
    for module in tqdm(blocks, desc="Offloading experts"):
        offload_block(module, cache)
    model.to(cache.device)
