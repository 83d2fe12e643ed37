"""Residual add, norm and rounding to FP8, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.gpu.quantize import empty_rows, store_row
from headrace_kernels.operands import Norm, Residual, Rows


def normed(residual: Residual, norm: Norm) -> Tensor:
    return add_and_norm(residual, norm, to_fp8=False).values


def add_and_norm(residual: Residual, norm: Norm, to_fp8: bool) -> Rows:
    total, pending, first = residual.total, residual.pending, residual.pending_norm
    residual.pending = residual.pending_norm = None
    pending_weight, pending_eps = (first.weight, first.eps) if first else (None, 0.0)
    out = empty_rows(total, to_fp8)
    rows, width = total.shape
    block = triton.next_power_of_2(width)
    # Terms come from experts, or else with few rows, each of which then needs more threads.
    has_terms = pending is not None and pending.dim() == 3
    _add_and_norm[rows,](
        *out, total, pending, norm.weight, norm.bias, norm.eps, pending_weight, pending_eps,
        0 if pending is None else pending.numel() // total.numel(), width, block,
        num_warps=min(max(block // (256 if has_terms else 512), 1), 16), **chained(total.device),
    )  # fmt: skip
    return out


@triton.jit
def _add_and_norm(
    out: tl.tensor, scales: tl.tensor, total: tl.tensor, pending: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, eps: float, pending_weight: tl.tensor, pending_eps: float,
    TERMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = row * WIDTH + columns
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    await_inputs(CHAINED)
    x = tl.load(total + at, mask=inside, other=0.0).to(tl.float32)
    if pending is not None:
        if pending_weight is None:
            x = _add_terms(x, pending, at, inside, TERMS, WIDTH)
        else:
            branch = _add_terms(tl.zeros_like(x), pending, at, inside, TERMS, WIDTH)
            branch *= tl.rsqrt(tl.sum(branch * branch) / WIDTH + pending_eps)
            x += branch * tl.load(pending_weight + columns, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + at, x, mask=inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain.to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)
    store_row(out, scales, row, y, WIDTH)


@triton.jit
def _add_terms(
    x: tl.tensor, pending: tl.tensor, at: tl.tensor, inside: tl.tensor,
    TERMS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for term in tl.static_range(TERMS):
        terms = pending + term * tl.num_programs(0).to(tl.int64) * WIDTH
        x += tl.load(terms + at, mask=inside, other=0.0).to(tl.float32)
    return x
