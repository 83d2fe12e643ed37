"""Paged attention with a mask or a relative bias: a program for each row and head.

No two heads share keys, and a decoder's prompt is short, so there is nothing for `dot` to gain.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.page_offsets import offset_of
from headrace_kernels.gpu.attention.paged_softmax import LOWEST
from headrace_kernels.sights import AttendRows, Sights

_BLOCK_VALUES = 8192


def row_attention(sights: Sights) -> AttendRows:
    return partial(_attend_rows, sights)


def _attend_rows(
    sights: Sights, queries: Tensor, kv: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    page_size, heads, size = kv.shape[2:]
    out, block_d = queries.new_empty(queries.shape), triton.next_power_of_2(size)
    _attend[len(queries), heads](
        out, queries, kv[0], kv[1], bias, *sights,
        sights.page_table.stride(0), 0 if sights.masks is None else sights.masks.stride(0),
        queries.stride(0), heads, size, page_size, scale,
        0 if bias is None else bias.shape[1] // 2, min(_BLOCK_VALUES // block_d, 128), block_d,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride", "mask_stride"])
def _attend(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, bias: tl.tensor,
    slots: tl.tensor, lengths: tl.tensor, page_table: tl.tensor, masks: tl.tensor,
    mask_starts: tl.tensor, table_stride: int, mask_stride: int,
    ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, REACH: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(lengths + row)
    query = tl.load(queries + row * ROW_STRIDE + head * SIZE + d, mask=d < SIZE, other=0.0)
    query = query.to(tl.float32)[None, :] * SCALE
    sums = tl.zeros((BLOCK_D,), tl.float32)
    top, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, length, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        seen = n < length
        page = tl.load(page_table + slot * table_stride + n // PAGE, mask=seen, other=0)
        if masks is not None:
            first = tl.load(mask_starts + row)
            byte_at = masks + slot * mask_stride + (first + n) // 8
            byte = tl.load(byte_at, mask=seen & (first >= 0), other=255).to(tl.int32)
            seen &= (byte >> ((first + n) & 7) & 1) > 0
        cell = page.to(tl.int64) * PAGE + n % PAGE
        at = offset_of(keys, cell, head, HEADS, SIZE, PAGE)[:, None] + d[None, :]
        inside = seen[:, None] & (d < SIZE)[None, :]
        scores = tl.sum(tl.load(keys + at, mask=inside, other=0.0).to(tl.float32) * query, axis=1)
        if bias is not None:
            place = REACH + tl.maximum(n + 1 - length, -REACH)
            scores += tl.load(bias + head * (2 * REACH + 1) + place, mask=seen, other=0.0)
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        block = tl.load(values + at, mask=inside, other=0.0).to(tl.float32)
        sums = sums * decay + tl.sum(block * weights[:, None], axis=0)
        top, total = new_top, total * decay + tl.sum(weights)
    tl.store(out + (row * HEADS + head) * SIZE + d, sums / tl.maximum(total, 1e-30), mask=d < SIZE)
