"""Split-KV attention for the chunks of a short step, such as a question after a cached prefix.

Uncut, its few tiles would each read a whole past while most processors stood idle. A program takes
some rows, with all the heads that share a KV head, and one part of their past.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.decode import cut_again
from headrace_kernels.gpu.attention.page_offsets import offset_of_head
from headrace_kernels.gpu.attention.paged_softmax import LOWEST, attend_over_pages, passed_pages
from headrace_kernels.gpu.attention.prompt import chunk_block, find_tile
from headrace_kernels.gpu.chaining import processors
from headrace_kernels.operands import AttentionLayer, Layout

MOST_ROWS = 128
_MOST_PARTS, _PROGRAMS_PER_PROCESSOR = 16, 2


def count_parts(rows: int, layer: AttentionLayer) -> int:
    """1 if cutting would gain nothing."""
    if rows > MOST_ROWS:
        return 1
    _, _, tile_rows = _tile(layer)
    uncut = triton.cdiv(rows, tile_rows) * layer.cache.shape[3]
    wanted = _PROGRAMS_PER_PROCESSOR * processors(layer.cache.device)
    return int(min(max(wanted // uncut, 1), _MOST_PARTS))


def attend_chunks(queries: Tensor, layer: AttentionLayer, layout: Layout, parts: int) -> Tensor:
    """Shaped like `queries`, with only the chunks' rows written."""
    (rows, heads, size), chunks = queries.shape, len(layout.chunk_slots)
    _, _, page_size, kv_heads, _ = layer.cache.shape
    (block, block_g, tile_rows), block_d = _tile(layer), max(triton.next_power_of_2(size), 16)
    out = queries.new_empty(queries.shape)
    means = queries.new_empty(rows, heads, parts, size, dtype=torch.float32)
    log_totals = means.new_empty(rows, heads, parts)
    _attend[rows // tile_rows + chunks, kv_heads, parts](
        means, log_totals, queries, layer.cache[0], layer.cache[1],
        layout.chunk_rows, layout.chunk_slots, layout.chunk_ends, chunks,
        layout.page_table, layout.page_table.stride(0),
        queries.stride(0), heads, kv_heads, size, page_size,
        layer.window, layer.sinks, layer.scale, layer.cap,
        chunk_block(chunks), tile_rows, block_g, block_d, block,
        num_stages=3 if block == 64 else 2,
    )  # fmt: skip
    _merge[rows, heads](
        out, means, log_totals, layout.chunk_rows, chunks, parts,
        size, _MOST_PARTS, block_d, num_warps=1,
    )  # fmt: skip
    return out


def _tile(layer: AttentionLayer) -> tuple[int, int, int]:
    """Its keys at a time, its heads, and its rows."""
    kv_heads, size = layer.cache.shape[3:]
    block = 64 if size <= 128 and layer.cache.element_size() <= 2 else 32
    block_g = triton.next_power_of_2(layer.heads // kv_heads)
    return block, block_g, max(block // block_g, 1)


@triton.jit(do_not_specialize=["chunks", "table_stride"])
def _attend(
    means: tl.tensor, log_totals: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    chunk_rows: tl.tensor, chunk_slots: tl.tensor, chunk_ends: tl.tensor,
    chunks: int, page_table: tl.tensor, table_stride: int,
    ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, BLOCK_C: tl.constexpr, ROWS: tl.constexpr, BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    chunk, row_in_chunk = find_tile(chunk_rows, chunks, ROWS, BLOCK_C)
    if chunk >= chunks:
        return
    first_row, end_row = tl.load(chunk_rows + chunk) + row_in_chunk, tl.load(chunk_rows + chunk + 1)
    length = tl.load(chunk_ends + chunk)
    first_position = length - (end_row - first_row)
    passed = 0
    if WINDOW is not None:
        passed = passed_pages(first_position, WINDOW, SINKS, PAGE)
    start, end, count = cut_again(
        passed * PAGE, tl.minimum(length, first_position + ROWS), part, parts
    )

    GROUP: tl.constexpr = HEADS // KV_HEADS
    m, d = tl.arange(0, ROWS * BLOCK_G)[:, None], tl.arange(0, BLOCK_D)[None, :]
    row, head = first_row + m // BLOCK_G, kv_head * GROUP + m % BLOCK_G
    is_query, at = (row < end_row) & (m % BLOCK_G < GROUP), (row * HEADS + head) * parts + part
    if count == 0:
        tl.store(log_totals + at, -float("inf"), mask=is_query)
        return
    inside = is_query & (d < SIZE)
    block = tl.load(queries + row * ROW_STRIDE + head * SIZE + d, mask=inside, other=0.0)
    own = offset_of_head(keys, kv_head, SIZE, PAGE)
    sums, top, total = attend_over_pages(
        block, first_position + m // BLOCK_G, keys + own, values + own,
        page_table + tl.load(chunk_slots + chunk) * table_stride, start, end, passed,
        KV_HEADS, SIZE, PAGE, WINDOW, SINKS, SCALE, CAP, BLOCK_N,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)[:, None]  # a row may have nothing of a part in sight
    tl.store(means + at * SIZE + d, sums / total, mask=inside)
    tl.store(log_totals + at, top[:, None] + tl.log2(total), mask=is_query)


@triton.jit(do_not_specialize=["chunks", "parts"])
def _merge(
    out: tl.tensor, means: tl.tensor, log_totals: tl.tensor, chunk_rows: tl.tensor,
    chunks: int, parts: int, SIZE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) >= tl.load(chunk_rows + chunks):
        return
    query = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    part, d = tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_D)
    at = query * parts + part
    logs = tl.load(log_totals + at, mask=part < parts, other=-float("inf"))
    its = tl.load(means + at * SIZE + d[None, :], (logs > LOWEST) & (d < SIZE)[None, :], other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + query * SIZE + d, tl.sum(its * weights, axis=0) / tl.sum(weights), mask=d < SIZE)
