"""This writes a model with packed experts, as the inverse of its manifest."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tokenyard._formats.frozen import is_packed
from tokenyard.distributed._shards import is_dtensor
from tokenyard.hf._dialects import hidden_from_others
from tokenyard.hf._dialects.compressed_tensors import CompressedTensors
from tokenyard.hf._dialects.dialect import Config, Dialect
from tokenyard.hf._dialects.fp8 import Fp8
from tokenyard.hf._dialects.mxfp4 import Mxfp4
from tokenyard.hf._places import Places
from tokenyard.hf._stacks import Stack, write_stack


@dataclass
class Layout:
    """This is all that saving needs to know of the checkpoint."""

    dialect: Dialect
    config: Config | None
    """This is the `quantization_config` to save. None stands for the model's own."""
    stacks: dict[str, Stack]
    """These are the packed ones, by their parameters' names."""
    carried: dict[str, Tensor]
    conversions: list[Any]
    """transformers' rules turned the other keys into the model's."""
    is_hidden: bool = False
    """It is true if transformers would misread the checkpoint, which must then make it raise."""

    def __deepcopy__(self, memo: Any) -> "Layout":
        """It is large, and holds for every copy of the model."""
        return self

    def _reverted(self, model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
        model._weight_conversions = self.conversions
        try:
            return dict(loading.revert_weight_conversion(model, state))
        finally:
            model._weight_conversions = []

    def state(self, model: Any) -> dict[str, Tensor]:
        """Gives the tensors to save, and puts the matching `quantization_config` on the model.

        A stack that has become dense, as by merging an adapter, is saved dense.
        """
        state = {name: _whole(model, name, t) for name, t in model.state_dict().items()}
        packed = {name: state.pop(name) for name, t in list(state.items()) if is_packed(t)}
        stored = dict(self.carried) if packed else {}
        for name, weight in packed.items():
            if name not in self.stacks:
                raise ValueError(
                    f"save_pretrained: {name} is packed, but was not loaded by that name. Call "
                    "model.dequantize() to save a plain checkpoint, which quantize= can pack."
                )
            stored |= write_stack(name, self.stacks[name], self.dialect, weight)
        own = vars(model.config).pop("quantization_config", None)
        self.config = self.config or own
        if packed and self.config:
            hides = self.is_hidden or packed.keys() != self.stacks.keys()
            model.config.quantization_config = (
                hidden_from_others(self.config) if hides else self.config
            )
        return self._reverted(model, remove_tied_weights_from_state_dict(state, model)) | stored


def _whole(model: Any, name: str, tensor: Any) -> Any:
    """Fetches a tensor that is offloaded, or split over ranks."""
    if tensor.is_meta and hasattr(model, "hf_device_map"):
        return load_offloaded_parameter(model, name)
    if not is_dtensor(tensor):
        return tensor
    if getattr(model.config, "distributed_config", None) is None:
        raise ValueError(
            f"save_pretrained: {name} is sharded. Save an adapter alone, or the whole state with "
            "torch.distributed.checkpoint."
        )
    return tensor.full_tensor().cpu()


def is_misread(layout: Layout, places: Places, is_new: bool) -> bool:
    """Says whether transformers would load other values from such a checkpoint, without an error.

    It reads packed experts only by its own rules, and in whole blocks. A published checkpoint is
    saved as it came, unless it has the whole stacks that only packed format 1 has.
    """
    dialect = layout.dialect
    for stack in layout.stacks.values():
        piece = stack.pieces[0][0]
        assert piece.scheme is not None
        if not stack.is_by_expert:
            is_ours = isinstance(dialect, CompressedTensors) or (
                isinstance(dialect, Fp8) and dialect.block
            )
            if not isinstance(dialect, Mxfp4) and (
                is_new or (is_ours and not stack.is_stored_transposed)
            ):
                return True
        elif is_new:
            sides = stack.shape[1] // len(stack.pieces[0]), stack.shape[2]
            is_whole = all(n % side == 0 for n, side in zip(sides, piece.scheme.block, strict=True))
            if not (is_whole and places.has_rule_for(piece.stem)):
                return True
    return False
