"""Size the KV cache from free memory, and allocate it."""

import logging
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from headrace_kernels.page_layout import laid_out
from headrace_protocol.errors import HeadraceError
from headrace_protocol.replica.plan import Capacity
from headrace_worker.decoding.memory import working_bytes
from headrace_worker.models.decoder import Decoder
from headrace_worker.step.moves import staging_pages

PAGE_SIZE = 16
_log = logging.getLogger(__name__)


class Sidecar(NamedTuple):
    """What a second cache with the same page numbers takes, such as a drafter's."""

    page_bytes: int
    fixed_bytes: int
    has_host_tier: bool


def fit_cache(
    model: Decoder,
    wanted: Capacity,
    tokens: int | None,
    fraction: float,
    sidecar: Sidecar | None = None,
) -> Capacity:
    """`wanted` with its pages set: as many as hold `tokens`, or a `fraction` of free memory."""
    page_bytes = model.page_bytes(PAGE_SIZE)
    tiers = [page_bytes, *([sidecar.page_bytes] if sidecar and sidecar.has_host_tier else [])]
    free = free_bytes(model.device) - host_tier_bytes(wanted, tiers, model.device)
    if sidecar:
        page_bytes, free = page_bytes + sidecar.page_bytes, free - sidecar.fixed_bytes
    share = int(free * fraction)
    if model.device.type == "cuda":  # what the fraction leaves over is usually enough for controls
        free -= working_bytes(wanted, model.vocab_size)
    groups = len(wanted.windows)
    if tokens is None:
        most_usable = wanted.slots * wanted.pages_for(wanted.max_seq_len) * groups
        pages = min(min(share, free) // page_bytes, most_usable)
    else:
        pages = tokens // PAGE_SIZE * groups
    capacity = wanted._replace(pages=pages)
    if pages < groups or pages * page_bytes > free:
        raise HeadraceError(
            f"A KV cache of {max(cached_tokens(capacity), PAGE_SIZE)} tokens does not fit in the "
            f"{max(free, 0) >> 20} MiB that are free; lower kv_cache_tokens or max_num_tokens."
        )
    longest = bisect_right(range(1, wanted.max_seq_len + 1), pages, key=wanted.pages_to_run)
    if longest < wanted.max_seq_len:
        _log.warning(
            "The KV cache holds %d tokens, so the longest sequence shrinks from %d to %d.",
            cached_tokens(capacity),
            wanted.max_seq_len,
            longest,
        )
    return capacity._replace(max_seq_len=longest)


def cached_tokens(capacity: Capacity) -> int:
    """How many tokens the cache holds, if it holds them for every layer."""
    return capacity.pages // len(capacity.windows) * PAGE_SIZE


def allocate_cache(model: Decoder, pages: int) -> Tensor:
    return laid_out(zeroed(model.cache_shape(pages, PAGE_SIZE), model.cache_dtype, model.device))


def zeroed(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As a cache must be: a masked-out position is still multiplied, and zero times NaN is NaN."""
    if device.type == "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Unlike torch's, numpy's zeros take no memory until they are written.
    untouched = np.zeros(shape.numel() * dtype.itemsize, np.uint8)
    return torch.from_numpy(untouched).view(dtype).view(shape)


def host_tier_bytes(wanted: Capacity, page_bytes: list[int], device: torch.device) -> int:
    """What the host tiers of caches with these pages take of the device's memory."""
    needed, free = wanted.host_pages * sum(page_bytes), free_bytes(torch.device("cpu"))
    if needed > free:
        setting = "host_states" if wanted.holds_states else "host_cache_tokens"
        raise HeadraceError(
            f"A host cache of {needed >> 20} MiB does not fit in the {free >> 20} MiB of host "
            f"memory that are free; lower {setting}."
        )
    staging = sum(staging_pages(wanted, each) * each for each in page_bytes)
    return staging + (needed if device.type == "cpu" else 0)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)
