"""tokenyard moves tokens to their experts and back in Mixture-of-Experts models."""

from tokenyard import compat, nn, reference
from tokenyard._balance import balance_loss, update_bias_, z_loss
from tokenyard._library import build_info
from tokenyard._movement import combine, dispatch
from tokenyard._plan import Plan, plan, plan_from_mask
from tokenyard._route import route
from tokenyard._scatter import scatter_combine

__version__ = build_info()["version"]

__all__ = [
    "Plan",
    "balance_loss",
    "build_info",
    "combine",
    "compat",
    "dispatch",
    "nn",
    "plan",
    "plan_from_mask",
    "reference",
    "route",
    "scatter_combine",
    "update_bias_",
    "z_loss",
]
