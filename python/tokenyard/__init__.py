"""tokenyard moves tokens to their experts and back in Mixture-of-Experts models."""

import sys as _sys

import torch as _torch

# The library comes first: it says so plainly if torch is too old for the rest.
from tokenyard._runtime.library import build_info  # isort: skip

from tokenyard import compat, distributed, hf, nn, reference
from tokenyard._cache.cache import ExpertCache
from tokenyard._experts.activation import Activation
from tokenyard._experts.layer import expert_mlp, explain
from tokenyard._experts.linear import grouped_linear
from tokenyard._experts.lora import LoRA
from tokenyard._formats.weight import QuantizedWeight, quantize
from tokenyard._ops.balance import balance_loss, update_bias_, z_loss
from tokenyard._ops.fp8 import dispatch_fp8
from tokenyard._ops.movement import combine, dispatch
from tokenyard._ops.plan import Plan, plan, plan_from_mask
from tokenyard._ops.route import route
from tokenyard._ops.scatter import scatter_combine
from tokenyard._runtime import pickles as _pickles

__version__ = build_info()["version"]

__all__ = [
    "Activation",
    "ExpertCache",
    "LoRA",
    "Plan",
    "QuantizedWeight",
    "balance_loss",
    "build_info",
    "combine",
    "compat",
    "dispatch",
    "dispatch_fp8",
    "distributed",
    "expert_mlp",
    "explain",
    "grouped_linear",
    "hf",
    "nn",
    "plan",
    "plan_from_mask",
    "quantize",
    "reference",
    "route",
    "scatter_combine",
    "update_bias_",
    "z_loss",
]

_pickles.use_public_names(_sys.modules[__name__], nn, distributed)
_pickles.open_old_pickles()
_torch.serialization.add_safe_globals([QuantizedWeight])
