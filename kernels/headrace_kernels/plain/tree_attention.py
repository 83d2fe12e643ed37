"""Attention for trees of drafts, by gathering the cells that each sees."""

from functools import cache, partial

import torch
from torch import Tensor

from headrace_kernels.interface import Attend
from headrace_kernels.operands import AttentionLayer, Trees
from headrace_kernels.plain.attention import attend_to, rotate
from headrace_kernels.plain.cells import store_in_cells


def tree_attention(trees: Trees) -> Attend:
    in_sight = cache(partial(_in_sight, trees))
    count, each, _ = trees.sees.shape
    cells, angles = trees.cells[:, -each:].flatten(), trees.layout.model_positions

    def attend(qkv: Tensor, layer: AttentionLayer) -> Tensor:
        queries, keys_and_values = rotate(qkv, layer, angles)
        store_in_cells(layer, cells, keys_and_values)
        page_size = layer.cache.shape[2]
        seen, mask = in_sight(page_size, layer.window, layer.sinks)
        gathered = (half[seen // page_size, seen % page_size] for half in layer.cache)
        attended = attend_to(queries.unflatten(0, (count, each)), layer, gathered, mask)
        return attended.reshape(len(qkv), -1)

    return attend


def _in_sight(
    trees: Trees, page_size: int, window: int | None, sinks: int
) -> tuple[Tensor, Tensor]:
    """The cells to gather, tree after tree, and [trees, 1, rows of each, those of one tree]."""
    count, each, _ = trees.sees.shape
    pasts = trees.pasts[:, None]
    past = torch.arange(int(pasts.max())).expand(count, -1)
    if window:  # leave out what lies between the sinks and the window, whose entries are stale
        passed = (pasts + 1 - window - sinks).clamp(min=0)
        past = past[:, : window + sinks] + passed * (past[:, : window + sinks] >= sinks)
    within = torch.minimum(past, pasts - 1).clamp(min=0)
    pages = trees.page_table[trees.slots[:, None], within // page_size]
    nodes = trees.cells.clamp(min=0)  # of which the last pads a shorter past
    before = torch.where(past < pasts, pages * page_size + within % page_size, nodes[:, -1:])
    cells = torch.cat([before, nodes], dim=1)
    mask = torch.cat([(past < pasts)[:, None].expand(-1, each, -1), trees.sees], dim=2)
    if window:
        keys = torch.cat([past, trees.positions], dim=1)[:, None]
        mask &= (trees.positions[:, -each:, None] - keys < window) | (keys < sinks)
    return cells.flatten(), mask[:, None]
