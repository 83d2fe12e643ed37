"""Write and move KV by cell, with no page table."""

import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.page_offsets import offset_of, offset_of_head
from headrace_kernels.gpu.attention.rotation import (
    await_turned,
    store_halves,
    store_in_cache,
    turning,
)
from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.operands import AttentionLayer

_HEADS_PER_PROGRAM = 16
_BLOCK_BYTES = 2048


def store_kv(
    qkv: Tensor, layer: AttentionLayer, cells: Tensor, angles: Tensor, turns_queries: bool = False
) -> None:
    """It reads nothing before it waits, so the kernel just before may make `cells` or `angles`."""
    page_size, kv_heads, size = layer.cache.shape[2:]
    first = 0 if turns_queries else layer.heads
    _store[len(qkv), triton.cdiv(layer.heads + 2 * kv_heads - first, _HEADS_PER_PROGRAM)](
        qkv, layer.cache[0], layer.cache[1], *turning(layer),
        cells.contiguous(), angles.contiguous(), first, layer.heads, kv_heads, size, page_size,
        _HEADS_PER_PROGRAM, triton.next_power_of_2(size // 2), **chained(qkv.device),
    )  # fmt: skip


def move_cells(cache: Tensor, sources: Tensor, targets: Tensor) -> None:
    layers, halves, pages, page_size, kv_heads, size = cache.shape
    rows, moves = sources.shape
    block = min(triton.next_power_of_2(kv_heads * size), _BLOCK_BYTES // cache.element_size())
    _move[rows, layers * halves, triton.cdiv(kv_heads * size, block)](
        cache, sources, targets, pages * page_size, *sources.stride(), *targets.stride(),
        moves, kv_heads, size, page_size, block,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["cells", "angles"])
def _store(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, rotation: tl.tensor, gain: tl.tensor,
    eps: float, cells: tl.tensor, angles: tl.tensor,
    FIRST: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = FIRST + tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    await_inputs(CHAINED)
    cell = tl.load(cells + row)
    if cell < 0:
        return
    inside = (head < HEADS + 2 * KV_HEADS) & (d < SIZE // 2)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + d
    angle = tl.load(angles + row)
    low, high = await_turned(
        source, head, inside, angle, rotation, gain, eps, HEADS, KV_HEADS, SIZE, False
    )
    store_in_cache(keys, values, cell, head - HEADS, low, high, inside, KV_HEADS, SIZE, PAGE)
    if FIRST == 0:
        store_halves(source, low, high, inside & (head < HEADS), SIZE // 2)


@triton.jit(
    do_not_specialize=["cells", "source_row", "source_step", "target_row", "target_step"],
    do_not_specialize_on_alignment=["sources", "targets"],
)
def _move(
    planes: tl.tensor, sources: tl.tensor, targets: tl.tensor, cells: int,
    source_row: int, source_step: int, target_row: int, target_step: int,
    MOVES: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A thread keeps to its own bytes of a cell, so it reads each before a later move writes it."""
    WIDTH: tl.constexpr = KV_HEADS * SIZE
    row, columns = tl.program_id(0), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    plane = planes + tl.program_id(1).to(tl.int64) * cells * WIDTH
    plane += offset_of_head(planes, columns // SIZE, SIZE, PAGE) + columns % SIZE
    for move in range(MOVES):
        source = tl.load(sources + row * source_row + move * source_step)
        target = tl.load(targets + row * target_row + move * target_step)
        if source != target:
            source_at = plane + offset_of(planes, source, 0, KV_HEADS, SIZE, PAGE)
            target_at = plane + offset_of(planes, target, 0, KV_HEADS, SIZE, PAGE)
            tl.store(target_at, tl.load(source_at, mask=columns < WIDTH), mask=columns < WIDTH)
