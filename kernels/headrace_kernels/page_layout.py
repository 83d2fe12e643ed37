"""How a cache, [..., pages, page size, KV heads, head size], lies in memory.

A page holds token after token, as flash-attn needs. An FP8 page holds head after head instead,
since a token's head is so few bytes that it is read more slowly on its own.
"""

import torch
from torch import Tensor

from headrace_kernels import fp8


def laid_out(memory: Tensor) -> Tensor:
    """A cache with the shape of `memory`, which is contiguous. Its values may change places."""
    if memory.dtype != fp8.DTYPE:
        return memory
    *outer, tokens, heads, size = memory.shape
    return memory.view(*outer, heads, tokens, size).transpose(-3, -2)


def as_bytes(cache: Tensor) -> Tensor:
    """Contiguous, in the same memory. An FP8 page is like one token with long heads."""
    if cache.dtype == fp8.DTYPE:
        *outer, _, heads, _ = cache.shape
        cache = cache.transpose(-3, -2).view(*outer, 1, heads, -1)
    return cache.view(torch.uint8)
