"""These convert between int32 words, their bytes and their 4-bit fields, lowest first."""

import torch
from torch import Tensor


def as_bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def as_words(octets: Tensor) -> Tensor:
    """Zeros fill the last word."""
    words = octets.new_zeros(*octets.shape[:-1], -(-octets.shape[-1] // 4), dtype=torch.int32)
    as_bytes(words)[..., : octets.shape[-1]] = octets.view(torch.uint8)
    return words


def split(words: Tensor) -> Tensor:
    """The last dimension may be of any integers, which count as their bytes."""
    octets = as_bytes(words)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def join(fields: Tensor) -> Tensor:
    """A zero fills the last byte."""
    fields = torch.nn.functional.pad(fields, (0, fields.shape[-1] % 2))
    return fields[..., ::2] | fields[..., 1::2] << 4


def flip_sign(octets: Tensor) -> Tensor:
    """Converts between signed bytes and those that hold their value plus 128."""
    return octets.view(torch.uint8) ^ 128
