"""The log of each softmax's denominator, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.attention.paged_softmax import LOWEST
from headrace_kernels.gpu.cutoff import load_block


def log_totals(logits: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    totals = torch.empty(2, rows, 1, dtype=torch.float32, device=logits.device)
    block = min(triton.next_power_of_2(vocabulary), 8192)
    _log_totals[rows,](totals, logits, logits.stride(0), vocabulary, block, num_warps=16)
    return totals


@triton.jit
def _log_totals(
    totals: tl.tensor, logits: tl.tensor, stride: int, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * stride
    tops, sums = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        x = load_block(row, start, VOCABULARY, BLOCK)
        lesser = tl.exp(-tl.abs(x - tops))
        sums, tops = tl.where(x > tops, sums * lesser + 1, sums + lesser), tl.maximum(tops, x)
    top = tl.max(tops)
    at = totals + tl.program_id(0)
    tl.store(at, top)
    tl.store(at + tl.num_programs(0), tl.log(tl.sum(sums * tl.exp(tops - top))))
