"""These are a checkpoint's files. Their headers are read at once, and tensors only on request."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils

_DTYPES = modeling_utils.str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}


class Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def find_files(name: str, config: Any, hub: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """Gives the files that `from_pretrained` would read, and downloads them."""
    paths, _ = modeling_utils._get_resolved_checkpoint_files(
        name,
        variant=options.get("variant"),
        gguf_file=None,
        use_safetensors=options.get("use_safetensors"),
        user_agent=None,
        is_remote_code=bool(options.get("trust_remote_code")),
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=hub,  # type: ignore[arg-type]
        tqdm_class=options.get("tqdm_class"),
    )
    return list(paths or ())


class Files:
    def __init__(self, paths: Iterable[str]) -> None:
        self.headers: dict[str, Header] = {}
        self._owners: dict[str, Any] = {}
        for path in paths:
            if path.endswith(".safetensors"):
                # A mapped file's pages would count as this process's memory until it was closed.
                file: Any = safe_open(path, framework="pt", backend="pread")
                headers = {key: self._header(key, file.get_slice(key)) for key in file.keys()}  # noqa: SIM118
            else:
                file = modeling_utils.load_state_dict(path)
                headers = {key: Header(t.dtype, tuple(t.shape)) for key, t in file.items()}
            if twice := headers.keys() & self.headers.keys():
                raise ValueError(f"hf.load: {min(twice)} is in two of the checkpoint's files")
            self.headers |= headers
            self._owners |= dict.fromkeys(headers, file)

    @staticmethod
    def _header(key: str, lazy: Any) -> Header:
        if (dtype := lazy.get_dtype()) not in _DTYPES:
            raise ValueError(f"hf.load: {key} has dtype {dtype}, which tokenyard lacks")
        return Header(_DTYPES[dtype], tuple(lazy.get_shape()))

    def tensor(self, key: str) -> Tensor:
        owner = self._owners[key]
        tensor: Tensor = owner[key] if isinstance(owner, dict) else owner.get_tensor(key)
        return tensor
