"""Attention by rows, with masks and a relative bias, against the formula in float64."""

import numpy as np
import pytest
import torch

from headrace_kernels import fp8
from headrace_kernels.page_layout import laid_out
from headrace_kernels.sights import Sights
from tests.support.backends import FP8_FORMS, each_form

HEADS, SIZE, PAGE, REACH, SCALE = 2, 24, 16, 20, 0.3
# Of each row: its slot, its length, and the bit at which its mask begins.
ROWS = [(1, 139, -1), (1, 140, -1), (0, 21, 0), (0, 21, 21), (2, 1, -1), (3, 150, 5), (-1, 0, -1)]


def check(form, has_bias, cache_dtype):
    torch.manual_seed(0)
    kv = laid_out(form.random(2, 40, PAGE, HEADS, SIZE).to(cache_dtype))
    table = form.ints(torch.randperm(40).view(4, 10))
    queries = form.random(len(ROWS), 3 * HEADS * SIZE)[:, : HEADS * SIZE]
    bias = torch.randn(HEADS, 2 * REACH + 1, device=form.device) if has_bias else None
    bits = torch.rand(4, 160) < 0.5
    bits[3, : 5 + 130] = False  # a whole block is hidden
    masks = torch.from_numpy(np.packbits(bits.numpy(), axis=1, bitorder="little")).to(form.device)
    slots, lengths, starts = map(form.ints, zip(*ROWS, strict=True))

    attend = form.kernels.row_attention(Sights(slots, lengths, table, masks, starts))
    *found, padding = attend(queries, kv, SCALE, bias).view(len(ROWS), HEADS, SIZE)

    for query, out, (slot, length, start) in zip(queries, found, ROWS, strict=False):
        keys, values = kv.float().double()[:, table[slot]].flatten(1, 2)[:, :length]
        scores = torch.einsum("hd,nhd->hn", query.double().view(HEADS, SIZE), keys) * SCALE
        if has_bias:
            scores += bias[:, [REACH - min(length - 1 - n, REACH) for n in range(length)]]
        if start >= 0:
            scores[:, ~bits[slot, start : start + length]] = -torch.inf
        form.assert_close(out, torch.einsum("hn,nhd->hd", scores.softmax(1), values))
    assert not padding.any()


@each_form()
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_row_sees_its_own_length_through_its_mask(form, has_bias):
    check(form, has_bias, form.dtype)


@each_form(FP8_FORMS)
def test_the_cache_may_be_fp8(form):
    check(form, False, fp8.DTYPE)
