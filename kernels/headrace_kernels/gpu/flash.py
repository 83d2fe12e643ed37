"""Prompt chunks by flash-attn, which is an optional package."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from headrace_kernels.operands import AttentionLayer, Layout

# Its compiler warns of one of its own arguments, about which a user can do nothing.
warnings.filterwarnings("ignore", "Argument aux_data", UserWarning)
# Or it compiles again at every start. Its own folder is in /tmp, where others could plant code.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(Path.home() / ".cache/flash-attn"))


def obstacle(
    device: torch.device, dtype: torch.dtype, head_size: int, sinks: int, cap: float | None
) -> str | None:
    """Why flash-attn cannot attend over pages here, or None if it can."""
    if not (find_spec("flash_attn") and find_spec("flash_attn.cute")):
        return "flash-attn-4 is not installed"
    if torch.cuda.get_device_capability(device)[0] != 9:
        return "it is used on Hopper GPUs only"
    if dtype == torch.float32:
        return "it does not compute in float32"
    if head_size not in (64, 128):
        return f"it is used for heads of size 64 and 128, not {head_size}"
    if sinks:
        return "it cannot keep sink tokens in sight"
    if cap:
        return "it is not used for soft-capped scores"
    return None


def without_stale_pages(pages: Tensor, layout: Layout, page_size: int, window: int) -> Tensor:
    """It multiplies whole blocks, so what lies out of sight must still be the sequence's own."""
    first = (layout.chunk_ends - layout.chunk_rows.diff() - (window - 1)).clamp(min=0)
    last = (layout.chunk_ends - 1).clamp(min=0)
    columns = torch.arange(pages.shape[1], device=pages.device)
    columns = columns.maximum(first[:, None] // page_size).minimum(last[:, None] // page_size)
    return pages.gather(1, columns)


def attend_to_pages(
    queries: Tensor, layer: AttentionLayer, layout: Layout, pages: Tensor
) -> Tensor:
    """Shaped like `queries`, with only the chunks' rows written. `pages` has a row a chunk."""
    where = {"seqused_k": layout.chunk_ends, "page_table": pages}
    return _attend(queries, layer, layout, layer.cache, **where)


def attend_to_rows(
    queries: Tensor, layer: AttentionLayer, layout: Layout, kv: Tensor, bounds: Tensor
) -> Tensor:
    """The same, where a chunk sees the rows of `kv` between its two `bounds`, up to its own."""
    return _attend(queries, layer, layout, kv, cu_seqlens_k=bounds)


def _attend(
    queries: Tensor, layer: AttentionLayer, layout: Layout, kv: Tensor, **where: Tensor
) -> Tensor:
    from flash_attn.cute import flash_attn_varlen_func

    out: Tensor
    out, _ = flash_attn_varlen_func(
        queries,
        kv[0],
        kv[1],
        cu_seqlens_q=layout.chunk_rows,
        softmax_scale=layer.scale,
        causal=True,
        window_size=(None, None) if layer.window is None else (layer.window - 1, 0),
        **where,
    )
    return out
