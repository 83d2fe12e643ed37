"""Where a head's values begin among the keys or the values, by the rule of `page_layout`."""

import triton
import triton.language as tl


@triton.jit
def offset_of_head(
    cache: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """From the same cell's first head."""
    return head * (PAGE * SIZE if cache.dtype.element_ty.is_fp8() else SIZE)


@triton.jit
def offset_of(
    cache: tl.tensor, cell: tl.tensor, head: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    RUN: tl.constexpr = PAGE if cache.dtype.element_ty.is_fp8() else 1  # of a head's tokens
    cell = cell.to(tl.int64)
    return ((cell // RUN * KV_HEADS + head) * RUN + cell % RUN) * SIZE
