"""These drop-ins keep other libraries' names and arguments. None of them needs that library."""

from tokenyard.compat import colossalai, megatron, transformer_engine

__all__ = ["colossalai", "megatron", "transformer_engine"]
