"""The inner loop that decode and prompt attention share."""

import triton
import triton.language as tl

from headrace_kernels.gpu.chaining import INTERPRETED
from headrace_kernels.gpu.soft_cap import soft_capped

# Stands for minus infinity in running maxima, where subtracting two infinities would give NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def passed_pages(
    position: tl.tensor, WINDOW: tl.constexpr, SINKS: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """How many pages lie between the sinks and the window of a query at `position`."""
    SINK_PAGES: tl.constexpr = (SINKS + PAGE - 1) // PAGE
    return tl.maximum(tl.maximum(position + 1 - WINDOW, 0) // PAGE - SINK_PAGES, 0)


@triton.jit
def attend_over_pages(
    queries: tl.tensor, positions: tl.tensor, keys: tl.tensor, values: tl.tensor,
    pages: tl.tensor, start: tl.tensor, end: tl.tensor, passed: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    BLOCK_N: tl.constexpr, PAIRED: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Attend from queries at `positions`, [queries, 1], to positions `start` up to `end`.

    `keys` and `values` point at one KV head of page 0. Returns each query's weighted sum of values,
    the highest score (in base 2) that the weights are relative to, and the sum of the weights.

    The `passed` pages are never read. `start` and `end` count as if the sinks' pages came after
    them, next to the window, so that what is seen is one range.

    Hopper cannot transpose bytes as it reads them from shared memory. So with `PAIRED`, FP8 values
    are read two at a time, and the even and the odd dimensions are summed apart.
    """
    TO_BASE_2: tl.constexpr = LOG2_E / SIZE**0.5 if SCALE is None else LOG2_E * SCALE
    STRIDE: tl.constexpr = KV_HEADS * SIZE
    IN_PAGE: tl.constexpr = SIZE if keys.dtype.element_ty.is_fp8() else STRIDE  # see `page_layout`
    QUERIES: tl.constexpr = queries.shape[0]
    if keys.dtype.element_ty.is_fp8():  # which one instruction widens to float16
        queries = queries.to(tl.float16)
    d = tl.arange(0, queries.shape[1])[None, :]
    pair = tl.arange(0, queries.shape[1] // 2)[None, :]
    out = tl.zeros((QUERIES, queries.shape[1] // (2 if PAIRED else 1)), tl.float32)
    odd_out = tl.zeros_like(out)
    top = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    within = tl.arange(0, BLOCK_N)
    for index in range(start // PAGE, tl.cdiv(end, PAGE), BLOCK_N // PAGE):
        n, exists = index * PAGE + within, within < end - index * PAGE
        entries = pages + index + within // PAGE
        if SINKS:
            back = tl.where((index + within // PAGE - passed) * PAGE < SINKS, passed, 0)
            n, entries = n - back * PAGE, entries - back
        page = tl.load(entries, mask=exists, other=0).to(tl.uint32)
        at = (page.to(tl.int64) * (PAGE * STRIDE) + within % PAGE * IN_PAGE)[:, None]
        inside = exists[:, None] & (d < SIZE)
        block = tl.load(keys + at + d, mask=inside, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(block), input_precision="ieee") * TO_BASE_2
        if CAP is not None:
            scores = soft_capped(scores, CAP * LOG2_E)
        seen = n[None, :] <= tl.minimum(positions, end - 1)
        if SINKS:
            seen &= exists[None, :] & ((n[None, :] > positions - WINDOW) | (n[None, :] < SINKS))
        elif WINDOW is not None:
            seen &= n[None, :] > positions - WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, axis=1)
        top, weights = new_top, weights.to(queries.dtype)
        if PAIRED:
            pairs = (values + at).to(tl.pointer_type(tl.uint16)) + pair
            both = tl.load(pairs, mask=exists[:, None] & (pair < SIZE // 2), other=0)
            out = tl.dot(weights, _widened(both, 0), out * decay[:, None])
            odd_out = tl.dot(weights, _widened(both, 1), odd_out * decay[:, None])
        else:
            block = tl.load(values + at + d, mask=inside, other=0.0).to(queries.dtype)
            out = tl.dot(weights, block, out * decay[:, None], input_precision="ieee")
    if PAIRED:
        out = tl.interleave(out, odd_out)
    return out, top, total


@triton.jit
def _widened(pairs: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One FP8 value of each pair. Triton's own casts take three times as many instructions."""
    if INTERPRETED:
        return (pairs >> 8 * BYTE).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return tl.inline_asm_elementwise(
        f"""{{
        .reg .b32 sorted;
        .reg .b16 bytes<2>;
        prmt.b32 sorted, $1, 0, 0x3120;
        mov.b32 {{bytes0, bytes1}}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, bytes{BYTE};
        }}""",
        "=r,r",
        [pairs],
        tl.float16,
        is_pure=True,
        pack=2,
    )
