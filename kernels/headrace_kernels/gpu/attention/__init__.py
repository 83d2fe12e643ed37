"""A step's attention: rotate and store every row, then attend for chunks and for decodes."""

from functools import cache, partial

from torch import Tensor

from headrace_kernels import fp8
from headrace_kernels.gpu import flash as flash_attention
from headrace_kernels.gpu.attention import decode, prompt, short_chunks, widening
from headrace_kernels.gpu.attention.rotation import rotate_and_store
from headrace_kernels.interface import Attend
from headrace_kernels.operands import AttentionLayer, Layout


def attention(layout: Layout, flash: bool) -> Attend:
    has_chunks = len(layout.chunk_slots) > 0
    has_flash, may_fuse = has_chunks and flash, not has_chunks and layout.position_ids is None
    in_sight = cache(partial(widening.in_sight, layout))

    @cache
    def live_pages(page_size: int, window: int | None) -> Tensor:
        pages = layout.page_table.index_select(0, layout.chunk_slots)
        return (
            flash_attention.without_stale_pages(pages, layout, page_size, window)
            if window
            else pages
        )

    def attend(qkv: Tensor, layer: AttentionLayer) -> Tensor:
        queries = qkv.view(len(qkv), -1, layer.cache.shape[-1])[:, : layer.heads]
        sight = layer.cache.shape[2], layer.window
        decodes_rotate = may_fuse and decode.can_rotate(layer)
        if not decodes_rotate:
            rotate_and_store(qkv, layer, layout)
        if has_chunks and (parts := short_chunks.count_parts(len(qkv), layer)) > 1:
            out = short_chunks.attend_chunks(queries, layer, layout, parts)
        elif has_flash and layer.cache.dtype != fp8.DTYPE:
            out = flash_attention.attend_to_pages(queries, layer, layout, live_pages(*sight))
        elif has_flash and layout.chunk_context:
            cells, bounds = in_sight(*sight)
            kv = widening.widen(layer.cache, cells, qkv.dtype)
            out = flash_attention.attend_to_rows(queries, layer, layout, kv, bounds)
        elif has_chunks:
            out = prompt.attend_chunks(queries, layer, layout)
        else:
            out = queries.new_empty(queries.shape)
        if len(layout.decode_parts):
            decode.attend_decodes(out, qkv, layer, layout, decodes_rotate)
        return out.flatten(1)

    return attend
