"""tokenyard moves tokens to their experts and back in Mixture-of-Experts models."""

# _library comes first: it says so plainly if torch is too old for the rest.
from tokenyard import _library, compat, distributed, hf, nn, reference
from tokenyard._activation import Activation
from tokenyard._balance import balance_loss, update_bias_, z_loss
from tokenyard._fp8 import dispatch_fp8
from tokenyard._layer import expert_mlp
from tokenyard._library import build_info
from tokenyard._linear import grouped_linear
from tokenyard._movement import combine, dispatch
from tokenyard._plan import Plan, plan, plan_from_mask
from tokenyard._route import route
from tokenyard._scatter import scatter_combine

__version__ = _library.build_info()["version"]

__all__ = [
    "Activation",
    "Plan",
    "balance_loss",
    "build_info",
    "combine",
    "compat",
    "dispatch",
    "dispatch_fp8",
    "distributed",
    "expert_mlp",
    "grouped_linear",
    "hf",
    "nn",
    "plan",
    "plan_from_mask",
    "reference",
    "route",
    "scatter_combine",
    "update_bias_",
    "z_loss",
]
