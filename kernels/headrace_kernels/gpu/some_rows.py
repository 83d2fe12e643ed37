"""Products for up to a few hundred rows, as tiles that all run at once.

A weight with few outputs is also cut along its inputs. Each cut yields one term of the result, and
the next norm adds them up. The matrix units take 64 rows at a time, so for fewer, the weight and
the rows change places.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace_kernels.gpu.activation import output_width
from headrace_kernels.gpu.chaining import await_inputs, chained
from headrace_kernels.gpu.epilogue import finished
from headrace_kernels.gpu.prefetch import prefetch_rows
from headrace_kernels.gpu.product import Product
from headrace_kernels.operands import Linear, Rows

MAX_ROWS = 256
_SHARED_BYTES = 224 * 1024
_MOST_SUMS = 192 * 256  # that a processor's registers hold
_AHEAD_BYTES = 6 * 2**20  # about what memory delivers while a small kernel runs
# Fitted on an H100: the cost, in weight bytes, of a byte of the rows and of a further term's value.
_ROW_COST, _TERM_COST = 0.75, 64


class Tile(NamedTuple):
    rows: int
    more_rows: int  # a second block, for heights that are not a power of two
    outputs: int
    input_bytes: int
    warps: int
    stages: int
    terms: int
    ahead_bytes: int  # of each row of its weights, a program asks for this before it waits


def choose_tile(product: Product) -> Tile | None:
    if product.rows > MAX_ROWS or not product.suits_copy_engine:
        return None
    options = [
        option
        for height in (16, 32, 64, 128, 192)
        for outputs in (32, 64, 128, 256)
        for terms in ((1, 2, 3, 4) if product.adds else (1,))
        if (option := _costed_tile(product, height, outputs, terms))
    ]
    return min(options)[1] if options else None


def _costed_tile(p: Product, height: int, outputs: int, terms: int) -> tuple[float, Tile] | None:
    """The cost is what the busiest processor reads. None if not all the tiles can run at once."""
    is_low = height < 64
    rows = p.rows if is_low else max(p.rows, 64)
    if rows % height or (is_low and (height != rows or outputs < 64)):
        return None
    resident = triton.cdiv(rows // height * triton.cdiv(p.outputs, outputs) * terms, p.processors)
    depth_bytes = (_SHARED_BYTES // resident - 2048 * (resident > 1)) // (height + outputs)
    if depth_bytes < 3 * 128 or resident * height * outputs > _MOST_SUMS:
        return None
    cost = resident * (_ROW_COST * height + outputs) * p.row_bytes / terms
    cost += _TERM_COST * (terms - 1) * p.rows * p.outputs / p.processors
    # Memory delivers longer pieces of a row faster, and a low tile needs few of them in flight.
    pieces, least_stages = ((512, 256), 3) if is_low else ((256,), 4)
    input_bytes = next((each for each in pieces if depth_bytes >= least_stages * each), 128)
    ahead = min(_AHEAD_BYTES, p.outputs * p.row_bytes // 3)
    first_rows = min(height, 128)
    return cost, Tile(
        first_rows,
        height - first_rows,
        outputs,
        input_bytes,
        warps=8 if height * outputs > 128 * 128 or outputs < height == 128 else 4,
        stages=min(depth_bytes // input_bytes, 8),
        terms=terms,
        ahead_bytes=triton.cdiv(ahead, p.outputs * terms * 128) * 128,
    )


def multiply(x: Rows, linear: Linear, tile: Tile, dtype: torch.dtype) -> Tensor:
    """[terms, rows, outputs]."""
    rows, (outputs, inputs) = len(x.values), linear.weight.shape
    width, item_bytes = output_width(outputs, linear.activation), linear.weight.element_size()
    out = x.values.new_empty(tile.terms, rows, width, dtype=dtype)
    block_k = tile.input_bytes // item_bytes
    span = triton.cdiv(inputs, block_k * tile.terms) * block_k
    grid = triton.cdiv(rows, tile.rows + tile.more_rows), triton.cdiv(outputs, tile.outputs)
    left, more_left = (
        TensorDescriptor.from_tensor(x.values, [height, block_k]) if height else None
        for height in (tile.rows, tile.more_rows)
    )
    _multiply[*grid, tile.terms](
        out, left, more_left, TensorDescriptor.from_tensor(linear.weight, [tile.outputs, block_k]),
        linear.weight, x.scales, linear.scales, linear.bias,
        rows, outputs, inputs, width, span, min(tile.ahead_bytes // item_bytes, span),
        linear.activation, tile.rows, tile.more_rows, tile.outputs, block_k,
        num_warps=tile.warps, num_stages=tile.stages, **chained(out.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    out: tl.tensor, x: tl.tensor_descriptor, more_x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor, weight_start: tl.tensor,
    row_scales: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    rows: int, outputs: int, inputs: int, width: int, span: int, ahead: int,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, MORE_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    top, n = tl.program_id(0) * (BLOCK_M + MORE_M), tl.program_id(1) * BLOCK_N
    # The copy engine is slow past a tensor's end, so a last block rather repeats some rows.
    m = tl.maximum(tl.minimum(top, rows - BLOCK_M), 0)
    more_m = tl.maximum(tl.minimum(top + BLOCK_M, rows - MORE_M), 0)
    term = tl.program_id(2)
    start = term * span
    if CHAINED:
        asked = tl.where(top == 0, tl.minimum(outputs - n, BLOCK_N), 0)
        first = weight_start + n.to(tl.int64) * inputs + start
        prefetch_rows(first, asked, inputs, tl.minimum(ahead, inputs - start))
    await_inputs(CHAINED)
    IS_LOW: tl.constexpr = BLOCK_M < 64
    sums = tl.zeros((BLOCK_N, BLOCK_M) if IS_LOW else (BLOCK_M, BLOCK_N), tl.float32)
    if more_x is not None:
        more_sums = tl.zeros((MORE_M, BLOCK_N), tl.float32)
    for k in range(start, start + span, BLOCK_K):
        right, left = weight.load([n, k]), x.load([m, k])
        if more_x is not None:
            more_left = more_x.load([more_m, k])
        sums = tl.dot(right, left.T, sums) if IS_LOW else tl.dot(left, right.T, sums)
        if more_x is not None:
            more_sums = tl.dot(more_left, right.T, more_sums)
    if IS_LOW:
        sums = sums.T
    out += term * rows * width
    y = finished(sums, row_scales, scales, bias, m, n, rows, outputs, ACTIVATION, term)
    _store(out, y, m, rows, width)
    if more_x is not None:
        more_y = finished(
            more_sums, row_scales, scales, bias, more_m, n, rows, outputs, ACTIVATION, term
        )
        _store(out, more_y, more_m, rows, width)


@triton.jit
def _store(out: tl.tensor, y: tl.tensor, first: tl.tensor, rows: int, width: int) -> None:
    m = first + tl.arange(0, y.shape[0])[:, None]
    n = tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + m * width + n, y, mask=(m < rows) & (n < width))
