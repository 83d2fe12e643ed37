"""Attention for trees of drafts, in one launch a layer.

A program takes a block of one tree's queries that share a KV head, and one part of the tree's past.
The program of the last part also stores the new keys and values, and attends to the nodes. Parts
are merged as in decode attention, but cut on the device, since the host knows no lengths.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels import fp8
from headrace_kernels.decode_parts import are_few, even_parts
from headrace_kernels.gpu.attention.cells import store_kv
from headrace_kernels.gpu.attention.decode import Tile, can_rotate, cut_again, prefetch_start
from headrace_kernels.gpu.attention.page_offsets import offset_of, offset_of_head
from headrace_kernels.gpu.attention.paged_softmax import (
    LOG2_E,
    LOWEST,
    attend_over_pages,
    passed_pages,
)
from headrace_kernels.gpu.attention.rotation import await_turned, store_in_cache, turning
from headrace_kernels.gpu.chaining import await_inputs, chained, tuned_for
from headrace_kernels.gpu.soft_cap import soft_capped
from headrace_kernels.interface import Attend
from headrace_kernels.operands import AttentionLayer, Trees

_MOST_CUT = 1024  # `even_parts` cuts no more contexts than this


def tree_attention(trees: Trees) -> Attend:
    count, each, nodes = trees.sees.shape
    given = trees.slots, trees.pasts, trees.cells, trees.positions, trees.sees
    layout = [tensor.contiguous() for tensor in given]
    ids = None if trees.position_ids is None else trees.position_ids.contiguous()
    # This launch is not chained, so the layout is complete for those that read it before they wait.
    arrivals = trees.slots.new_zeros(_MOST_CUT)

    @cache
    def cells_and_angles() -> tuple[Tensor, Tensor]:
        angles = trees.positions[:, -each:] if ids is None else ids
        return trees.cells[:, -each:].flatten(), angles.flatten()

    def attend(qkv: Tensor, layer: AttentionLayer) -> Tensor:
        _, _, page_size, kv_heads, size = layer.cache.shape
        group, block_d = layer.heads // kv_heads, max(triton.next_power_of_2(size), 16)
        most_queries = 64 if block_d * qkv.element_size() <= 256 else 32
        block_m = min(max(triton.next_power_of_2(each * group), 16), most_queries)
        blocks = triton.cdiv(each * group, block_m)
        uncut = count * blocks * kv_heads
        parts = even_parts(uncut)
        tile = choose_tile(layer, block_m, uncut * parts)
        if not can_rotate(layer):
            store_kv(qkv, layer, *cells_and_angles(), turns_queries=True)
        out = qkv.new_empty(len(qkv), layer.heads * size)
        partial = qkv.new_empty(uncut * parts if parts > 1 else 1, block_m, block_d)
        log_totals = partial.new_empty(partial.shape[:2], dtype=torch.float32)
        _attend[uncut, parts](
            out, qkv, layer.cache[0], layer.cache[1], *turning(layer),
            partial, log_totals, arrivals, *layout, ids,
            trees.page_table, trees.page_table.stride(0), each, nodes, blocks,
            kv_heads, group, size, page_size, layer.window, layer.sinks, layer.scale, layer.cap,
            can_rotate(layer), layer.cache.dtype == fp8.DTYPE and size % 32 == 0, tile.ahead,
            block_m, block_d, tile.tokens, 16 if nodes <= 16 else 32,
            num_warps=tile.warps, num_stages=tile.stages, **chained(qkv.device),
        )  # fmt: skip
        return out

    return attend


def choose_tile(layer: AttentionLayer, queries: int, programs: int) -> Tile:
    """Those of decode attention, changed until the queries fit in registers. None was timed."""
    size = layer.cache.shape[-1]
    head_bytes = triton.next_power_of_2(size) * layer.cache.element_size()
    if not tuned_for(layer.cache.device) or size > 128 or head_bytes > 256:
        return Tile(32, 4, 2)
    if not are_few(programs, 1):
        return Tile(64, 4, 3, ahead=64)
    return Tile(64, 4, 7, ahead=128) if queries == 64 else Tile(128, queries // 4, 5, ahead=128)


@triton.jit(
    do_not_specialize=["table_stride", "each", "nodes", "blocks"],
    do_not_specialize_on_alignment=["slots", "pasts", "cells", "positions", "sees", "ids"],
)
def _attend(
    out: tl.tensor, qkv: tl.tensor, keys: tl.tensor, values: tl.tensor,
    rotation: tl.tensor, gain: tl.tensor, eps: float,
    partial: tl.tensor, log_totals: tl.tensor, arrivals: tl.tensor,
    slots: tl.tensor, pasts: tl.tensor, cells: tl.tensor, positions: tl.tensor, sees: tl.tensor,
    ids: tl.tensor, page_table: tl.tensor, table_stride: int, each: int, nodes: int, blocks: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    ROTATE: tl.constexpr, PAIRED: tl.constexpr, AHEAD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    context, index, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tree, kv_head = context // KV_HEADS // blocks, context % KV_HEADS
    slot = tl.load(slots + tree)
    past = tl.where(slot >= 0, tl.load(pasts + tree), 0)
    passed = 0
    if WINDOW is not None:
        passed = passed_pages(past, WINDOW, SINKS, PAGE)
    start, end, count = cut_again(passed * PAGE, past, index, parts)
    if count == 0 and index > 0:
        return
    count = tl.maximum(count, 1)  # with no past, there are still the nodes
    has_nodes = index == count - 1

    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    first_row, first_node = tree.to(tl.int64) * each, tree * nodes
    qkv, cells, positions = qkv + first_row * WIDTH, cells + first_node, positions + first_node
    angles = positions + nodes - each if ids is None else ids + first_row
    m = context // KV_HEADS % blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row, head, d = m // GROUP, kv_head * GROUP + m % GROUP, tl.arange(0, BLOCK_D)[None, :]
    is_real = (row < each) & (slot >= 0)
    position = tl.load(positions + nodes - each + row, mask=is_real, other=0)
    pages = page_table + tl.maximum(slot, 0) * table_stride
    if CHAINED and AHEAD:
        prefetch_start(keys, values, pages, start, end, kv_head, KV_HEADS, SIZE, PAGE, AHEAD)
    source = qkv + row * WIDTH + head * SIZE
    if ROTATE:
        low, high = await_turned(
            source + tl.arange(0, SIZE // 2)[None, :], head, is_real,
            tl.load(angles + row, mask=is_real, other=0),
            rotation, gain, eps, HEADS, KV_HEADS, SIZE, CHAINED,
        )  # fmt: skip
        if has_nodes:
            _store_rows(
                qkv, keys, values, rotation, gain, eps, cells + nodes - each, angles, each, kv_head,
                HEADS, KV_HEADS, SIZE, PAGE, BLOCK_T,
            )  # fmt: skip
        halves = tl.join(low, high).to(qkv.dtype.element_ty)
        queries = tl.reshape(tl.permute(halves, (0, 2, 1)), (BLOCK_M, SIZE))
    else:
        await_inputs(CHAINED)
        queries = tl.load(source + d, mask=is_real & (d < SIZE), other=0.0)
    own = offset_of_head(keys, kv_head, SIZE, PAGE)
    keys, values = keys + own, values + own
    sums, top, total = attend_over_pages(
        queries, position, keys, values, pages, start, end, passed,
        KV_HEADS, SIZE, PAGE, WINDOW, SINKS, SCALE, CAP, BLOCK_N, PAIRED,
    )  # fmt: skip
    if has_nodes:
        tl.debug_barrier()  # they are all stored
        sums, top, total = _add_nodes(
            sums, top, total, queries, position, keys, values,
            cells, positions, sees + (first_row + row) * nodes, is_real, nodes,
            KV_HEADS, SIZE, PAGE, WINDOW, SINKS, SCALE, CAP, BLOCK_T,
        )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # a part may have nothing in sight
    mean = sums / total[:, None]
    out += ((first_row + row) * HEADS + head) * SIZE + d
    inside = (row < each) & (d < SIZE)
    if count == 1:
        tl.store(out, mean, mask=inside)
    else:
        first = context * parts * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        means, logs = partial + first * BLOCK_D + d, log_totals + first
        tl.store(means + index * (BLOCK_M * BLOCK_D), mean, mask=row < each)
        tl.store(logs + index * BLOCK_M, (top + tl.log2(total))[:, None])
        tl.debug_barrier()  # every thread has stored before one of them says so
        if tl.atomic_add(arrivals + context, 1) == count - 1:
            tl.store(arrivals + context, 0)
            tl.store(out, _merge(means, logs, count, row < each), mask=inside)


@triton.jit
def _store_rows(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor,
    rotation: tl.tensor, gain: tl.tensor, eps: float,
    cells: tl.tensor, angles: tl.tensor, rows: int, kv_head: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Of one KV head. Each block of queries stores them all, so that it waits for no other."""
    both = tl.arange(0, BLOCK)[:, None]
    head = HEADS + both % 2 * KV_HEADS + kv_head
    for first in tl.range(0, rows, BLOCK // 2, num_stages=1):
        row = first + both // 2
        cell = tl.load(cells + row, mask=row < rows, other=-1)
        source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
        low, high = await_turned(
            source + tl.arange(0, SIZE // 2)[None, :], head, row < rows,
            tl.load(angles + row, mask=cell >= 0, other=0),
            rotation, gain, eps, HEADS, KV_HEADS, SIZE, False,
        )  # fmt: skip
        store_in_cache(keys, values, cell, head - HEADS, low, high, cell >= 0, KV_HEADS, SIZE, PAGE)


@triton.jit
def _add_nodes(
    sums: tl.tensor, top: tl.tensor, total: tl.tensor, queries: tl.tensor, position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, cells: tl.tensor, positions: tl.tensor, sees: tl.tensor,
    is_real: tl.tensor, nodes: int, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Go on from what `attend_over_pages` returned."""
    TO_BASE_2: tl.constexpr = LOG2_E / SIZE**0.5 if SCALE is None else LOG2_E * SCALE
    if keys.dtype.element_ty.is_fp8():
        queries = queries.to(tl.float16)
    d = tl.arange(0, queries.shape[1])[None, :]
    for first in tl.range(0, nodes, BLOCK, num_stages=1):
        node = first + tl.arange(0, BLOCK)
        cell = tl.load(cells + node, mask=node < nodes, other=-1)
        seen = tl.load(sees + node[None, :], mask=is_real & (node < nodes)[None, :], other=0) != 0
        if WINDOW is not None:
            n = tl.load(positions + node, mask=node < nodes, other=0)[None, :]
            seen &= (n > position - WINDOW) | (n < SINKS)
        at = offset_of(keys, cell[:, None], 0, KV_HEADS, SIZE, PAGE) + d
        inside = (cell >= 0)[:, None] & (d < SIZE)
        their_keys = tl.load(keys + at, mask=inside, other=0.0).to(queries.dtype)
        their_values = tl.load(values + at, mask=inside, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(their_keys), input_precision="ieee") * TO_BASE_2
        if CAP is not None:
            scores = soft_capped(scores, CAP * LOG2_E)
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, axis=1)
        weights = weights.to(queries.dtype)
        sums = tl.dot(weights, their_values, sums * decay[:, None], input_precision="ieee")
    return sums, top, total


@triton.jit
def _merge(
    partial: tl.tensor, log_totals: tl.tensor, count: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """From the first part's addresses. Decode attention's way would spill so many queries."""
    QUERIES: tl.constexpr = partial.shape[0]
    sums = tl.zeros(partial.shape, tl.float32)
    top, total = tl.full((QUERIES, 1), LOWEST, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    for start in tl.range(0, count, 128 // QUERIES, num_stages=1):
        for step in tl.static_range(128 // QUERIES):  # whose loads are in flight together
            at, exists = (start + step) * QUERIES, start + step < count
            log = tl.load(log_totals + at, mask=exists, other=-float("inf"), cache_modifier=".cg")
            mean = tl.load(
                partial + at * partial.shape[1], is_row & exists, other=0.0, cache_modifier=".cg"
            )
            new_top = tl.maximum(top, log)
            weight, decay = tl.exp2(log - new_top), tl.exp2(top - new_top)
            sums, total, top = sums * decay + mean * weight, total * decay + weight, new_top
    return sums / total
