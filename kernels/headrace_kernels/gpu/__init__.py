"""The kernels in Triton, with cuBLAS for large products and flash-attn for prompts."""

from headrace_kernels.gpu.adapters import expand, shrink
from headrace_kernels.gpu.attention import attention
from headrace_kernels.gpu.attention.cells import move_cells, store_kv
from headrace_kernels.gpu.attention.packed import attend_within
from headrace_kernels.gpu.attention.row import row_attention
from headrace_kernels.gpu.attention.tree import tree_attention
from headrace_kernels.gpu.cutoff import find_cutoffs
from headrace_kernels.gpu.embedding import embed
from headrace_kernels.gpu.experts import mix_experts
from headrace_kernels.gpu.linear import (
    add_branch,
    add_linear,
    branch,
    multiply,
    norm_linear,
    prepare,
)
from headrace_kernels.gpu.log_totals import log_totals
from headrace_kernels.gpu.norm import normed
from headrace_kernels.gpu.packed_products import multiply_each
from headrace_kernels.gpu.pages import gather_pages, scatter_pages
from headrace_kernels.gpu.recurrence import convolve, scan
from headrace_kernels.gpu.repeats import find_repeats
from headrace_kernels.gpu.sampling import sample
from headrace_kernels.gpu.soft_cap import soft_cap

__all__ = [
    "add_branch",
    "add_linear",
    "attend_within",
    "attention",
    "branch",
    "convolve",
    "embed",
    "expand",
    "find_cutoffs",
    "find_repeats",
    "gather_pages",
    "log_totals",
    "mix_experts",
    "move_cells",
    "multiply",
    "multiply_each",
    "norm_linear",
    "normed",
    "prepare",
    "row_attention",
    "sample",
    "scan",
    "scatter_pages",
    "shrink",
    "soft_cap",
    "store_kv",
    "tree_attention",
]
