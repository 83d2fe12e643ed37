"""Copy what a step's chunks see from FP8 pages, which flash-attn cannot read, to 16-bit rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.page_offsets import offset_of
from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.operands import Layout

_BLOCK_VALUES = 4096


class InSight(NamedTuple):
    cells: Tensor  # [chunk_context]: page * page size + offset, chunk after chunk, and then -1
    bounds: Tensor  # int32 [chunks + 1]: where each chunk's begin


def in_sight(layout: Layout, page_size: int, window: int | None) -> InSight:
    ends = counts = layout.chunk_ends
    if window:
        counts = ends.minimum(layout.chunk_rows.diff() + (window - 1))
    bounds = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    at = torch.arange(layout.chunk_context, dtype=torch.int32, device=ends.device)
    chunks, exists = torch.bucketize(at, bounds[1:-1], right=True), at < bounds[-1]
    positions = torch.where(exists, at + (ends - bounds[1:])[chunks], 0)
    pages = layout.page_table[layout.chunk_slots[chunks], positions // page_size]
    return InSight(torch.where(exists, pages * page_size + positions % page_size, -1), bounds)


def widen(cache: Tensor, cells: Tensor, dtype: torch.dtype) -> Tensor:
    """[keys and values, cells, KV heads, head size].

    Cell -1 gives zeros, because flash-attn still multiplies a position that it has masked out.
    """
    page_size, kv_heads, size = cache.shape[2:]
    out = cache.new_empty(2, len(cells), kv_heads, size, dtype=dtype)
    block = triton.next_power_of_2(kv_heads * size)
    at_once = max(_BLOCK_VALUES // block, 1)
    _widen[triton.cdiv(len(cells), at_once),](
        out[0], out[1], cache[0], cache[1], cells, len(cells),
        kv_heads, size, page_size, at_once, block, **chained(out.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _widen(
    wide_keys: tl.tensor, wide_values: tl.tensor, keys: tl.tensor, values: tl.tensor,
    cells: tl.tensor, count: int,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    AT_ONCE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = KV_HEADS * SIZE
    rows = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    await_inputs(CHAINED)
    cell = tl.load(cells + rows, mask=rows < count, other=-1)
    source = offset_of(keys, cell, columns // SIZE, KV_HEADS, SIZE, PAGE) + columns % SIZE
    is_read = inside & (cell >= 0)
    key = tl.load(keys + source, mask=is_read, other=0.0).to(tl.float32)
    value = tl.load(values + source, mask=is_read, other=0.0).to(tl.float32)
    tl.store(wide_keys + rows * WIDTH + columns, key, mask=inside)
    tl.store(wide_values + rows * WIDTH + columns, value, mask=inside)
