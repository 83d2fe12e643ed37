"""Write and move KV by cell, with no page table."""

import torch
from torch import Tensor

from headrace_kernels.operands import AttentionLayer
from headrace_kernels.plain.attention import rotate


def store_kv(qkv: Tensor, layer: AttentionLayer, cells: Tensor, angles: Tensor) -> None:
    store_in_cells(layer, cells, rotate(qkv, layer, angles)[1])


def move_cells(cache: Tensor, sources: Tensor, targets: Tensor) -> None:
    is_moved, values, size = sources != targets, cache.view(torch.uint8), cache.shape[3]
    sources, targets = sources[is_moved], targets[is_moved]
    values[:, :, targets // size, targets % size] = values[:, :, sources // size, sources % size]


def store_in_cells(layer: AttentionLayer, cells: Tensor, keys_and_values: Tensor) -> None:
    rows, size = (cells >= 0).nonzero()[:, 0], layer.cache.shape[2]
    cells = cells[rows]
    layer.cache[:, cells // size, cells % size] = keys_and_values.index_select(1, rows)
