"""tokenyard moves tokens to their experts and back in Mixture-of-Experts models."""

from tokenyard import compat, nn, reference
from tokenyard._library import build_info
from tokenyard._movement import combine, dispatch
from tokenyard._plan import Plan, plan
from tokenyard._scatter import scatter_combine

__version__ = build_info()["version"]

__all__ = [
    "Plan",
    "build_info",
    "combine",
    "compat",
    "dispatch",
    "nn",
    "plan",
    "reference",
    "scatter_combine",
]
