"""Head norm, rotation and the cache write: as one kernel, and for another to begin with."""

import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.page_offsets import offset_of, offset_of_head
from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.operands import AttentionLayer, Layout

_HEADS_PER_PROGRAM = 16


def rotate_and_store(qkv: Tensor, layer: AttentionLayer, layout: Layout) -> None:
    """Queries are turned in place."""
    _, _, page_size, kv_heads, size = layer.cache.shape
    blocks = triton.cdiv(layer.heads + 2 * kv_heads, _HEADS_PER_PROGRAM)
    _rotate_and_store[len(qkv) * blocks,](
        qkv, layer.cache[0], layer.cache[1], *turning(layer),
        layout.slots, layout.positions, layout.page_table, layout.page_table.stride(0),
        layout.position_ids,
        layer.heads, kv_heads, size, page_size,
        blocks, _HEADS_PER_PROGRAM, triton.next_power_of_2(size // 2), **chained(qkv.device),
    )  # fmt: skip


def turning(layer: AttentionLayer) -> tuple[Tensor | None, Tensor | None, float]:
    """The arguments `rotation`, `gain` and `eps`."""
    norm = layer.head_norm
    return (layer.rotation, norm.weight, norm.eps) if norm else (layer.rotation, None, 0.0)


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_store(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, rotation: tl.tensor, gain: tl.tensor,
    eps: float, slots: tl.tensor, positions: tl.tensor, page_table: tl.tensor, table_stride: int,
    position_ids: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BLOCKS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    head = tl.program_id(0) % BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    page = tl.load(page_table + slot * table_stride + position // PAGE, mask=slot >= 0, other=0)
    inside = (head < HEADS + 2 * KV_HEADS) & (d < HALF) & (slot >= 0)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + d
    angle = position
    if position_ids is not None:
        angle = tl.load(position_ids + row)
    low, high = await_turned(
        source, head, inside, angle, rotation, gain, eps, HEADS, KV_HEADS, SIZE, CHAINED
    )
    cell = page.to(tl.int64) * PAGE + position % PAGE
    store_in_cache(keys, values, cell, head - HEADS, low, high, inside, KV_HEADS, SIZE, PAGE)
    store_halves(source, low, high, inside & (head < HEADS), HALF)


@triton.jit
def await_turned(
    source: tl.tensor, head: tl.tensor, inside: tl.tensor, position: tl.tensor,
    rotation: tl.tensor, gain: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, CHAINED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Both halves, in float32, of the heads of one row whose first halves are at `source`."""
    HALF: tl.constexpr = SIZE // 2
    d = tl.arange(0, source.shape[1])[None, :]
    if rotation is not None:
        cos = tl.load(rotation + position * SIZE + d, mask=d < HALF)
        sin = tl.load(rotation + position * SIZE + HALF + d, mask=d < HALF)
    if gain is not None:
        gains = gain + tl.where(head < HEADS, 0, SIZE) + d
        low_gain = tl.load(gains, mask=inside, other=0.0)
        high_gain = tl.load(gains + HALF, mask=inside, other=0.0)
    await_inputs(CHAINED)

    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    new_low, new_high = low, high
    if gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / SIZE + eps)[:, None]
        new_low, new_high = low * scale * low_gain, high * scale * high_gain
    if rotation is not None:
        new_low, new_high = new_low * cos - new_high * sin, new_high * cos + new_low * sin
    is_value = head >= HEADS + KV_HEADS
    return tl.where(is_value, low, new_low), tl.where(is_value, high, new_high)


@triton.jit
def store_in_cache(
    keys: tl.tensor, values: tl.tensor, cell: tl.tensor, head: tl.tensor,
    low: tl.tensor, high: tl.tensor, inside: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """`head` counts from the first key, so queries are below zero."""
    at = offset_of(keys, cell, head, KV_HEADS, SIZE, PAGE) + tl.arange(0, low.shape[1])[None, :]
    new_low, new_high = low.to(keys.dtype.element_ty), high.to(keys.dtype.element_ty)
    is_key, is_value = inside & (head >= 0) & (head < KV_HEADS), inside & (head >= KV_HEADS)
    store_halves(keys + at, new_low, new_high, is_key, SIZE // 2)
    value_at = values + at - offset_of_head(values, KV_HEADS, SIZE, PAGE)
    store_halves(value_at, new_low, new_high, is_value, SIZE // 2)


@triton.jit
def store_halves(
    to: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(to, low, mask=mask)
    tl.store(to + HALF, high, mask=mask)
