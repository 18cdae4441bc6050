"""Runs Hugging Face transformers models on tokenyard."""

from tokenyard.hf._forward import register
from tokenyard.hf._load import load
from tokenyard.hf._patch import patch

__all__ = ["load", "patch", "register"]
