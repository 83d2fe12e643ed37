"""Paged causal attention for prompt chunks, where flash-attn cannot be used."""

import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.page_offsets import offset_of_head
from headrace_kernels.gpu.attention.paged_softmax import attend_over_pages, passed_pages
from headrace_kernels.operands import AttentionLayer, Layout

_CHUNKS_AT_ONCE = 128


def chunk_block(chunks: int) -> int:
    return int(max(_CHUNKS_AT_ONCE, triton.next_power_of_2(chunks)))


def attend_chunks(queries: Tensor, layer: AttentionLayer, layout: Layout) -> Tensor:
    """Shaped like `queries`, with only the chunks' rows written."""
    out = queries.new_empty(queries.shape)
    _, _, page_size, kv_heads, size = layer.cache.shape
    chunks, block_d = len(layout.chunk_slots), max(triton.next_power_of_2(size), 16)
    block = 64 if block_d * queries.element_size() <= 256 else 32
    _attend[len(queries) // block + chunks, layer.heads](
        out, queries, layer.cache[0], layer.cache[1],
        layout.chunk_rows, layout.chunk_slots, layout.chunk_ends, chunks,
        layout.page_table, layout.page_table.stride(0),
        queries.stride(0), layer.heads, kv_heads, size, page_size,
        layer.window, layer.sinks, layer.scale, layer.cap,
        chunk_block(chunks), block, block_d,
        num_stages=2,
    )  # fmt: skip
    return out


@triton.jit
def find_tile(
    chunk_rows: tl.tensor, chunks: tl.tensor, ROWS: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tensor:
    """Tiles are numbered through all the chunks. This program's chunk, and its first row there."""
    tile, c = tl.program_id(0), tl.arange(0, BLOCK_C)
    firsts = tl.load(chunk_rows + c, mask=c < chunks, other=0)
    tiles = tl.cdiv(tl.load(chunk_rows + c + 1, mask=c < chunks, other=0) - firsts, ROWS)
    is_before = tl.cumsum(tiles) <= tile
    return tl.sum(is_before.to(tl.int32)), (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS


@triton.jit(do_not_specialize=["chunks", "table_stride"])
def _attend(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    chunk_rows: tl.tensor, chunk_slots: tl.tensor, chunk_ends: tl.tensor,
    chunks: int, page_table: tl.tensor, table_stride: int,
    ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    chunk, row_in_chunk = find_tile(chunk_rows, chunks, BLOCK, BLOCK_C)
    if chunk >= chunks:
        return
    first_row = tl.load(chunk_rows + chunk) + row_in_chunk
    end_row, end = tl.load(chunk_rows + chunk + 1), tl.load(chunk_ends + chunk)
    first_position = end - (end_row - first_row)
    end = tl.minimum(end, first_position + BLOCK)
    passed = 0
    if WINDOW is not None:
        passed = passed_pages(first_position, WINDOW, SINKS, PAGE)
    start = passed * PAGE
    if start >= end:
        return

    m, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_D)[None, :]
    rows = (first_row + m).to(tl.int64)
    inside = (rows < end_row) & (d < SIZE)
    block = tl.load(queries + rows * ROW_STRIDE + head * SIZE + d, mask=inside, other=0.0)
    kv_offset = offset_of_head(keys, head // (HEADS // KV_HEADS), SIZE, PAGE)
    sums, _, total = attend_over_pages(
        block, first_position + m, keys + kv_offset, values + kv_offset,
        page_table + tl.load(chunk_slots + chunk) * table_stride, start, end, passed,
        KV_HEADS, SIZE, PAGE, WINDOW, SINKS, SCALE, CAP, BLOCK,
    )  # fmt: skip
    means = sums / tl.maximum(total, 1e-30)[:, None]
    tl.store(out + (rows * HEADS + head) * SIZE + d, means, mask=inside)
