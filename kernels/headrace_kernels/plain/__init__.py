"""The kernels in plain torch: the back end for the CPU."""

from headrace_kernels.plain.adapters import expand, shrink
from headrace_kernels.plain.attention import attention
from headrace_kernels.plain.cells import move_cells, store_kv
from headrace_kernels.plain.dense import (
    add_branch,
    add_linear,
    branch,
    embed,
    multiply,
    norm_linear,
    normed,
    prepare,
    soft_cap,
)
from headrace_kernels.plain.experts import mix_experts
from headrace_kernels.plain.packed_attention import attend_within
from headrace_kernels.plain.packed_products import multiply_each
from headrace_kernels.plain.pages import gather_pages, scatter_pages
from headrace_kernels.plain.recurrence import convolve, scan
from headrace_kernels.plain.repeats import find_repeats
from headrace_kernels.plain.row_attention import row_attention
from headrace_kernels.plain.sampling import find_cutoffs, log_totals, sample
from headrace_kernels.plain.tree_attention import tree_attention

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
