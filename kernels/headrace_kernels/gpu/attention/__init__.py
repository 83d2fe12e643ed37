"""A step's attention: rotate and store every row, then attend for chunks and for decodes."""

from functools import cache

from torch import Tensor

from headrace_kernels import fp8
from headrace_kernels.gpu import flash as flash_attention
from headrace_kernels.gpu.attention import decode, prompt, short_chunks
from headrace_kernels.gpu.attention.rotation import rotate_and_store
from headrace_kernels.interface import Attend
from headrace_kernels.operands import AttentionLayer, Layout

# flash-attn cannot read FP8 pages, so it gets each chunk's own keys and values alone, and a second
# kernel adds the past. That pays for chunks of about this many rows and more.
LONG_CHUNK_ROWS = 512


def attention(layout: Layout, flash: bool) -> Attend:
    has_chunks = len(layout.chunk_slots) > 0
    has_long_chunks = len(layout.slots) >= LONG_CHUNK_ROWS * len(layout.chunk_slots)
    has_flash, may_fuse = has_chunks and flash, not has_chunks and layout.position_ids is None

    @cache
    def live_pages(page_size: int, window: int | None) -> Tensor:
        pages = layout.page_table.index_select(0, layout.chunk_slots)
        return (
            flash_attention.without_stale_pages(pages, layout, page_size, window)
            if window
            else pages
        )

    def attend(qkv: Tensor, layer: AttentionLayer) -> Tensor:
        by_head = qkv.view(len(qkv), -1, layer.cache.shape[-1])
        queries = by_head[:, : layer.heads]
        is_fp8 = layer.cache.dtype == fp8.DTYPE
        in_two = has_flash and is_fp8 and has_long_chunks
        decodes_rotate = may_fuse and decode.can_rotate(layer)
        if not decodes_rotate:
            rotate_and_store(qkv, layer, layout, keep=in_two)
        if in_two:
            out, log_totals = flash_attention.attend_within_chunks(by_head, layer, layout)
            prompt.add_the_past(out, log_totals, queries, layer, layout)
        elif has_chunks and (parts := short_chunks.count_parts(len(qkv), layer)) > 1:
            out = short_chunks.attend_chunks(queries, layer, layout, parts)
        elif has_flash and not is_fp8:
            live = live_pages(layer.cache.shape[2], layer.window)
            out = flash_attention.attend_chunks(queries, layer, layout, live)
        elif has_chunks:
            out = prompt.attend_chunks(queries, layer, layout)
        else:
            out = queries.new_empty(queries.shape)
        if len(layout.decode_parts):
            decode.attend_decodes(out, qkv, layer, layout, decodes_rotate)
        return out.flatten(1)

    return attend
