"""Choose, by the number of rows, how a product and its neighbours are computed."""

from collections.abc import Iterable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace_kernels import fp8
from headrace_kernels.gpu import experts, few_rows, many_rows, some_rows
from headrace_kernels.gpu.activation import activate
from headrace_kernels.gpu.chaining import tuned_for
from headrace_kernels.gpu.norm import add_and_norm
from headrace_kernels.gpu.product import FEWER_ROWS, ROW_STEP, Product
from headrace_kernels.gpu.quantize import quantize
from headrace_kernels.operands import Linear, Norm, Residual, Rows

Tile = few_rows.Tile | some_rows.Tile | many_rows.Tile | None  # None leaves it to cuBLAS


def prepare(linear: Linear) -> Linear:
    if linear.scales is not None and any(size % 16 for size in linear.weight.shape[-2:]):
        raise fp8.ShapeError(
            f"FP8 products need sizes that are multiples of 16, not {list(linear.weight.shape)}"
        )
    return linear._replace(weight=linear.weight.contiguous())


def norm_linear(residual: Residual, norm: Norm, linear: Linear) -> Tensor:
    total = residual.total
    tile = choose_tile(len(total), linear, adds=False)
    if isinstance(tile, few_rows.Tile):
        if len(total) == 1 and residual.pending is None and norm.bias is None:
            return few_rows.multiply(total, linear, tile, norm=norm)
        return few_rows.multiply(add_and_norm(residual, norm, to_fp8=False).values, linear, tile)
    x = add_and_norm(residual, norm, to_fp8=linear.scales is not None)
    return _by_tile(x, linear, tile, total.dtype)


def multiply(x: Tensor, linear: Linear) -> Tensor:
    tile = choose_tile(len(x), linear, adds=False)
    if isinstance(tile, few_rows.Tile):
        return few_rows.multiply(x, linear, tile)
    return _by_tile(Rows(x) if linear.scales is None else quantize(x), linear, tile, x.dtype)


def _by_tile(x: Rows, linear: Linear, tile: Tile, dtype: torch.dtype) -> Tensor:
    if isinstance(tile, some_rows.Tile):
        return some_rows.multiply(x, linear, tile, dtype)[0]
    if isinstance(tile, many_rows.Tile):
        return many_rows.multiply(x, linear, tile, dtype)
    y = _by_cublas(x, linear, dtype)
    return activate(y, linear.activation) if linear.activation else y


def add_linear(residual: Residual, x: Tensor, linear: Linear, norm: Norm | None = None) -> None:
    """A `norm` needs whole rows, so it leaves the branch pending."""
    tile = choose_tile(len(x), linear, adds=True)
    residual.pending_norm = norm
    if isinstance(tile, few_rows.Tile):
        if norm:
            residual.pending = few_rows.multiply(x, linear, tile)
        else:
            few_rows.multiply(x, linear, tile, add_to=residual.total)
        return
    rows = Rows(x) if linear.scales is None else quantize(x)
    if isinstance(tile, some_rows.Tile):
        residual.pending = some_rows.multiply(rows, linear, tile, x.dtype)
    elif isinstance(tile, many_rows.Tile) and not norm:
        many_rows.multiply(rows, linear, tile, x.dtype, add_to=residual.total)
    elif linear.scales is None and linear.bias is None and not norm:
        residual.total.addmm_(x, linear.weight.T)
    else:
        residual.pending = _by_cublas(rows, linear, x.dtype)


def branch(x: Tensor, linear: Linear) -> Tensor:
    tile = choose_tile(len(x), linear, adds=True)
    if isinstance(tile, few_rows.Tile):
        return few_rows.multiply(x, linear, tile)
    rows = Rows(x) if linear.scales is None else quantize(x)
    if isinstance(tile, some_rows.Tile):
        terms = some_rows.multiply(rows, linear, tile, x.dtype)
        return terms[0] if len(terms) == 1 else terms.sum(0)
    return _by_cublas(rows, linear, x.dtype)


def add_branch(residual: Residual, branch: Tensor, norm: Norm | None = None) -> None:
    residual.pending, residual.pending_norm = branch, norm


def choose_tile(rows: int, linear: Linear, adds: bool) -> Tile:
    product = Product.of(rows, linear, adds)
    return _fastest(product) if rows == 1 or tuned_for(linear.weight.device) else None


def rows_to_compile(linears: Iterable[Linear], most: int) -> list[int]:
    """Numbers of rows, up to `most`, that between them reach every tile of these products."""
    kinds = list({(each.weight.shape, each.weight.dtype): each for each in linears}.values())
    kinds += [each._replace(activation=None) for each in kinds if each.site]  # `expand` applies it
    dense = [each for each in kinds if each.weight.dim() == 2]
    least: dict[tuple[object, ...], int] = {}
    for rows in [2, *FEWER_ROWS, *range(ROW_STEP, most + ROW_STEP, ROW_STEP)]:
        tiles = tuple(choose_tile(rows, each, adds) for each in dense for adds in (False, True))
        of_experts = len(dense) < len(kinds) and experts.size_class(rows)
        least.setdefault((*tiles, of_experts), min(rows, most))
    return list(least.values())


@cache
def _fastest(product: Product) -> Tile:
    kernels = few_rows.choose_tile, some_rows.choose_tile, many_rows.choose_tile
    return next((tile for choose in kernels if (tile := choose(product))), None)


def _by_cublas(x: Rows, linear: Linear, dtype: torch.dtype) -> Tensor:
    if x.scales is None or linear.scales is None:
        return F.linear(x.values, linear.weight, linear.bias)
    scales = x.scales[:, None], linear.scales[None, :]
    return torch._scaled_mm(
        x.values, linear.weight.T, *scales, linear.bias, out_dtype=dtype, use_fast_accum=True
    )
