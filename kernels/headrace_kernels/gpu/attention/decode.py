"""Split-KV paged attention for one query a sequence.

A program takes one part of a context for one KV head. Of the programs that share a context, the
last to finish merges their results, so there is no second kernel. In a step of decodes alone,
the programs also rotate their queries and store the new keys and values.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels import fp8
from headrace_kernels.decode_parts import BLOCK_TOKENS, PART_FIELDS, UNCUT_TOKENS, are_few
from headrace_kernels.gpu.attention.page_offsets import offset_of, offset_of_head
from headrace_kernels.gpu.attention.paged_softmax import LOWEST, attend_over_pages, passed_pages
from headrace_kernels.gpu.attention.rotation import await_turned, store_in_cache, turning
from headrace_kernels.gpu.chaining import await_inputs, chained, tuned_for
from headrace_kernels.gpu.prefetch import prefetch_lines
from headrace_kernels.operands import AttentionLayer, Layout

_MAX_PROGRAMS = 2**21
_SHORT_FROM_PROGRAMS = 5120  # so many contexts fit in memory only if they are short
_BLOCK_TOKENS, _UNCUT_TOKENS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(UNCUT_TOKENS)


class Tile(NamedTuple):
    tokens: int
    warps: int
    stages: int
    ahead: int = 0  # how many positions a program asks for before it waits


def can_rotate(layer: AttentionLayer) -> bool:
    size = layer.cache.shape[-1]
    return size >= 16 and size == triton.next_power_of_2(size)


def choose_tile(layer: AttentionLayer, parts: int) -> Tile:
    kv_heads, size = layer.cache.shape[3:]
    head_bytes = triton.next_power_of_2(size) * layer.cache.element_size()
    if not tuned_for(layer.cache.device) or size > 128 or head_bytes > 256:
        return Tile(32, 4, 2)  # small enough for any GPU's shared memory
    if are_few(parts, kv_heads):  # one program to a processor, with many loads in flight
        tokens = 128 if head_bytes == 256 else 256
        return Tile(tokens, 4, 5, ahead=tokens)
    if layer.cache.dtype != fp8.DTYPE:
        return Tile(64, 2, 3, ahead=64)
    return Tile(64, 2, 5) if parts * kv_heads > _SHORT_FROM_PROGRAMS else Tile(128, 4, 3, 128)


def attend_decodes(
    out: Tensor, qkv: Tensor, layer: AttentionLayer, layout: Layout, rotate: bool
) -> None:
    """Write the decode rows of `out`, [rows, heads, head size]."""
    _, _, page_size, kv_heads, size = layer.cache.shape
    programs, group = len(layout.decode_parts) * kv_heads, layer.heads // kv_heads
    block_g, block_d = triton.next_power_of_2(group), max(triton.next_power_of_2(size), 16)
    partial = torch.empty(programs, block_g, block_d, dtype=torch.float32, device=out.device)
    log_totals = partial.new_empty(programs, block_g)
    tile = choose_tile(layer, len(layout.decode_parts))
    rows = max(triton.next_power_of_2(group + 2), 16)  # 16 is the least that `dot` takes
    is_paired = layer.cache.dtype == fp8.DTYPE and size % 32 == 0
    _attend[programs,](
        out, qkv, layer.cache[0], layer.cache[1], *turning(layer),
        partial, log_totals, _arrivals(out.device),
        layout.decode_parts, layout.page_table, layout.page_table.stride(0),
        kv_heads, group, size, page_size, layer.window, layer.sinks, layer.scale, layer.cap,
        PART_FIELDS, rotate, is_paired, tile.ahead, rows, block_g, block_d, tile.tokens,
        num_warps=tile.warps, num_stages=tile.stages, **chained(out.device),
    )  # fmt: skip


@cache
def _arrivals(device: torch.device) -> Tensor:
    """How many parts of each context are done. The last to arrive sets it back to zero."""
    return torch.zeros(_MAX_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor,
    rotation: tl.tensor, gain: tl.tensor, eps: float,
    partial: tl.tensor, log_totals: tl.tensor, arrivals: tl.tensor,
    parts: tl.tensor, page_table: tl.tensor, table_stride: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIELDS: tl.constexpr, ROTATE: tl.constexpr, PAIRED: tl.constexpr, AHEAD: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    part, kv_head = parts + program // KV_HEADS * FIELDS, program % KV_HEADS
    row, slot, start, end = tl.load(part), tl.load(part + 1), tl.load(part + 2), tl.load(part + 3)
    length, index, count = tl.load(part + 4), tl.load(part + 5), tl.load(part + 6)
    passed = 0
    if WINDOW is not None:
        passed = passed_pages(length - 1, WINDOW, SINKS, PAGE)
        start, end, count = cut_again(passed * PAGE, length, index, count)
    if count == 0 and program > 0:  # one program always waits, or the chain would be broken
        return

    HEADS: tl.constexpr = KV_HEADS * GROUP
    g, d = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    heads = (kv_head * GROUP + g) * SIZE + d
    inside = (g < GROUP) & (d < SIZE)
    qkv_row = qkv + row.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * SIZE)
    pages = page_table + slot * table_stride
    if CHAINED and AHEAD:
        prefetch_start(keys, values, pages, start, end, kv_head, KV_HEADS, SIZE, PAGE, AHEAD)
    if ROTATE:  # the key and the value take two of the rows that pad the queries
        head = tl.where(g < GROUP, kv_head * GROUP + g, HEADS + (g - GROUP) * KV_HEADS + kv_head)
        position = tl.maximum(length - 1, 0)
        page = tl.load(pages + position // PAGE)
        low, high = await_turned(
            qkv_row + head * SIZE + tl.arange(0, SIZE // 2)[None, :], head, g < GROUP + 2,
            position, rotation, gain, eps, HEADS, KV_HEADS, SIZE, CHAINED,
        )  # fmt: skip
        store_in_cache(
            keys, values, page.to(tl.int64) * PAGE + position % PAGE, head - HEADS, low, high,
            (g < GROUP + 2) & (start < length) & (end == length), KV_HEADS, SIZE, PAGE,
        )  # fmt: skip
        halves = tl.join(low, high).to(qkv.dtype.element_ty)
        group = tl.reshape(tl.permute(halves, (0, 2, 1)), (ROWS, SIZE))
        tl.debug_barrier()
    else:
        await_inputs(CHAINED)
        group = tl.load(qkv_row + heads, mask=inside, other=0.0)
    own = offset_of_head(keys, kv_head, SIZE, PAGE)
    sums, top, total = attend_over_pages(
        group, length - 1, keys + own, values + own,
        pages, start, end, passed, KV_HEADS, SIZE, PAGE, WINDOW, SINKS, SCALE, CAP, BLOCK_N, PAIRED,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a part may have nothing in sight
    mean = sums / total[:, None]
    out_row = out + row.to(tl.int64) * (KV_HEADS * GROUP * SIZE)
    if count == 1:
        tl.store(out_row + heads, mean, mask=inside)
    elif count > 1:
        tl.store(partial + (program * BLOCK_G + g) * BLOCK_D + d, mean, mask=g < BLOCK_G)
        tl.store(log_totals + program * BLOCK_G + g, (top + tl.log2(total))[:, None], g < BLOCK_G)
        tl.debug_barrier()  # every thread has stored before one of them says so
        first = program - index * KV_HEADS
        if tl.atomic_add(arrivals + first, 1) == count - 1:
            tl.store(arrivals + first, 0)
            merged = _merge(partial, log_totals, first, count, KV_HEADS, BLOCK_G, BLOCK_D)
            member = tl.arange(0, BLOCK_G)[:, None]
            at = (kv_head * GROUP + member) * SIZE + d
            tl.store(out_row + at, merged, mask=(member < GROUP) & (d < SIZE))


@triton.jit
def cut_again(first: tl.tensor, length: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Share what is in sight, from `first` on, among a context's parts. Spare ones get no count."""
    span = length - first
    ways = tl.where(span <= _UNCUT_TOKENS, 1, tl.maximum(count, 1))
    size = tl.maximum(tl.cdiv(span, ways * _BLOCK_TOKENS), 1) * _BLOCK_TOKENS
    start, needed = first + index * size, tl.cdiv(span, size)
    return start, tl.minimum(start + size, length), tl.where(index < needed, needed, 0)


@triton.jit
def prefetch_start(
    keys: tl.tensor, values: tl.tensor, pages: tl.tensor, start: tl.tensor, end: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    LINE: tl.constexpr = 1024 // keys.dtype.element_ty.primitive_bitwidth
    n = tl.maximum(tl.minimum(start + tl.arange(0, AHEAD), end - 1), 0)
    cell = tl.load(pages + n // PAGE).to(tl.int64) * PAGE + n % PAGE
    at = offset_of(keys, cell, kv_head, KV_HEADS, SIZE, PAGE)
    for line in tl.static_range(0, SIZE, LINE):
        prefetch_lines(keys + at + line)
        prefetch_lines(values + at + line)


@triton.jit
def _merge(
    partial: tl.tensor, log_totals: tl.tensor, first: tl.tensor, count: tl.tensor,
    KV_HEADS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean of the parts' means, each weighted by its share of the softmax's denominator."""
    AT_ONCE: tl.constexpr = 8
    sums = tl.zeros((BLOCK_G, BLOCK_D), tl.float32)
    top = tl.full((BLOCK_G,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_G,), tl.float32)
    for start in tl.range(0, count, AT_ONCE, num_stages=1):
        index = start + tl.arange(0, AT_ONCE)[:, None]
        at = (first + index * KV_HEADS) * BLOCK_G + tl.arange(0, BLOCK_G)[None, :]
        logs = tl.load(
            log_totals + at, mask=index < count, other=-float("inf"), cache_modifier=".cg"
        )
        where = partial + at[:, :, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :]
        means = tl.load(where, mask=(index < count)[:, :, None], other=0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, axis=0))
        weights, decay = tl.exp2(logs - new_top[None, :]), tl.exp2(top - new_top)
        sums = sums * decay[:, None] + tl.sum(means * weights[:, :, None], axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        top = new_top
    return sums / total[:, None]
