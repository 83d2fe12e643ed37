"""Paged attention against a float64 formula that knows nothing of pages."""

import os
import runpy
from importlib.util import find_spec
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_kernels.decode_parts import PART_FIELDS, most_parts, split_decodes
from headrace_kernels.operands import AttentionLayer, Layout, Norm
from headrace_kernels.page_layout import laid_out
from tests.support.backends import FLASH_FORMS, FORMS, FP8_FORMS, HAS_GPU, each_form
from tests.support.e4m3 import nearest_e4m3
from tests.support.exact_attention import PAGE, exact_attention, with_stale_entries

FAST_FORMS = FORMS if HAS_GPU else {"plain": FORMS["plain"]}  # the interpreter takes long


def run_step(form, layer, table, sequences, chunks, decodes, spare_rows):
    """Chunks are (slot, start, end) and decodes (slot, position)."""
    rows = [(slot, at) for slot, start, end in chunks for at in range(start, end)] + decodes
    is_padded = form.kernels is not FORMS["plain"].kernels
    padding = [(-1, 0)] * 3 * is_padded
    padded_chunks = chunks + [(0, 0, 0)] * 2 * (is_padded and bool(chunks))
    kv_heads = layer.cache.shape[3]
    parts = np.empty((most_parts(len(decodes) + spare_rows, kv_heads), PART_FIELDS), np.int32)
    slots, positions = np.array(decodes, np.int32).reshape(-1, 2).T
    split_decodes(parts, len(rows) - len(decodes), slots, positions + 1, kv_heads)
    layout = Layout(
        form.ints([slot for slot, _ in rows + padding]),
        form.ints([at for _, at in rows + padding]),
        table,
        form.ints([0, *accumulate(end - start for _, start, end in padded_chunks)]),
        form.ints([slot for slot, _, _ in padded_chunks]),
        form.ints([end for _, _, end in padded_chunks]),
        form.ints(parts),
        chunk_context=sum(end for _, _, end in chunks) + 3,
    )
    qkv = torch.stack([sequences[slot][at] for slot, at in rows + padding])
    qkv[len(rows) :] = torch.nan
    out = form.kernels.attention(layout, form.flash)(qkv, layer)
    return rows, out[: len(rows)]


each_layer = pytest.mark.parametrize(
    "variation",  # heads, KV heads, head size, window, whether it rotates, whether it has a norm
    [
        (4, 1, 128, None, True, True),
        (6, 2, 64, 100, True, False),
        (2, 2, 24, None, False, False),
    ],
    ids=str,
)


@each_form(FORMS | FLASH_FORMS)
@each_layer
def test_chunks_and_decodes_see_exactly_their_own_past(form, variation):
    assert_steps_are_exact(form, form.dtype, *variation)


@each_form(FP8_FORMS | FLASH_FORMS)
@each_layer
def test_an_fp8_cache_rounds_keys_and_values_and_nothing_else(form, variation):
    assert_steps_are_exact(form, torch.float8_e4m3fn, *variation)


@each_form(FAST_FORMS)
@pytest.mark.parametrize("sinks", [4, 40])
def test_sinks_stay_in_sight_of_a_window(form, sinks):
    assert_steps_are_exact(form, form.dtype, 2, 1, 32, 21, True, False, sinks=sinks)


@each_form(FAST_FORMS)
def test_scores_are_scaled_and_capped_in_heads_of_256(form):
    assert_steps_are_exact(form, form.dtype, 2, 1, 256, 100, True, True, scale=0.08, cap=2.0)


@each_form(FLASH_FORMS)
@pytest.mark.parametrize("is_fp8", [False, True])
def test_flash_attn_takes_the_scale_of_scores(form, is_fp8):
    cache_dtype = torch.float8_e4m3fn if is_fp8 else form.dtype
    assert_steps_are_exact(form, cache_dtype, 4, 2, 128, 300, True, True, scale=0.06)


@each_form({name: form for name, form in FORMS.items() if HAS_GPU or "16" not in name})
@pytest.mark.parametrize(
    ("window", "sinks", "scale", "cap"),
    [(700, 0, None, None), (450, 150, None, None), (1, 0, None, None), (21, 4, 0.4, 2.0)],
)
def test_rows_far_into_a_sequence_see_their_window_and_the_sinks(form, window, sinks, scale, cap):
    """The contexts are long enough to be cut into parts."""
    chunks, decodes, pages = [(0, 790, 798)], [(1, 1599), (2, 529)], 100
    cache, sequence = form.random(2, pages + 1, PAGE, 1, 16), form.random(pages * PAGE, 3 * 16)
    cache[:, :pages] = sequence.view(pages, PAGE, 3, 1, 16)[:, :, 1:].movedim(2, 0)
    cache[:, pages] = torch.nan
    layer = AttentionLayer(cache, 1, window, None, None, sinks, scale, cap)
    spans = chunks + [(slot, at, at + 1) for slot, at in decodes]
    table = with_stale_entries(form.ints([range(pages)] * 3), layer, spans, stale_page=pages)

    rows, out = run_step(form, layer, table, [sequence] * 3, chunks, decodes, 0)

    form.assert_close(out, exact_attention(sequence, layer)[[at for _, at in rows]])


@each_form({name: form for name, form in FORMS.items() if name != "plain"})
@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (600, 20)])
def test_short_chunks_share_a_long_past_among_parts(form, window, sinks, monkeypatch):
    """The first chunk has two tiles, and its first rows see nothing of the last part."""
    from headrace_kernels.gpu.attention import short_chunks

    monkeypatch.setattr(short_chunks, "count_parts", lambda *_: 4)
    chunks, decodes, pages = [(0, 760, 780), (1, 0, 3)], [(2, 40)], 49
    cache, sequence = form.random(2, pages + 1, PAGE, 2, 24), form.random(pages * PAGE, 10 * 24)
    cache[:, :pages] = sequence.view(pages, PAGE, 5, 2, 24)[:, :, 3:].movedim(2, 0)
    cache[:, pages] = torch.nan
    layer = AttentionLayer(cache, 6, window, None, None, sinks)
    spans = [*chunks, (2, 40, 41)]
    table = with_stale_entries(form.ints([range(pages)] * 3), layer, spans, stale_page=pages)

    rows, out = run_step(form, layer, table, [sequence] * 3, chunks, decodes, 0)

    form.assert_close(out, exact_attention(sequence, layer)[[at for _, at in rows]])


@each_form({name: form for name, form in FP8_FORMS.items() if name != "plain"})
def test_short_chunks_read_each_head_of_fp8_pages(form, monkeypatch):
    from headrace_kernels.gpu.attention import short_chunks

    monkeypatch.setattr(short_chunks, "count_parts", lambda *_: 2)
    cache = laid_out(form.random(2, 2, PAGE, 2, 32).to(torch.float8_e4m3fn))
    layer, sequence = AttentionLayer(cache, 4, None, None, None), form.random(20, 8 * 32)

    _, out = run_step(form, layer, form.ints([[1, 0]]), [sequence], [(0, 0, 20)], [], 0)

    form.assert_close(out, exact_attention(sequence, layer))


@pytest.mark.skipif("triton-float32" not in FORMS, reason="needs Triton")
def test_flash_attn_is_given_no_stale_page():
    from headrace_kernels.gpu.flash import without_stale_pages

    rows, ends = torch.tensor([0, 20, 25, 25]), torch.tensor([67, 5, 0])  # the last is padding
    layout = Layout(None, None, None, rows, None, ends, None)

    live = without_stale_pages(torch.arange(18).view(3, 6), layout, PAGE, window=16)

    assert live.tolist() == [[2, 2, 2, 3, 4, 4], [6] * 6, [12] * 6]


@each_form({name: form for name, form in FP8_FORMS.items() if name != "plain"})
@pytest.mark.parametrize(("window", "firsts"), [(None, [0, 0]), (16, [32, 0])])
def test_widened_rows_are_what_each_chunk_sees_and_then_zeros(form, window, firsts):
    from headrace_kernels.gpu.attention.widening import in_sight, widen

    cache = laid_out(form.random(2, 10, PAGE, 3, 64).to(torch.float8_e4m3fn))
    table, slots, ends = form.ints(torch.randperm(10).view(2, 5)), [1, 0], [67, 5]
    chunks = map(form.ints, ([0, 20, 25, 25], [*slots, 0], [*ends, 0]))  # the last is padding
    layout = Layout(None, None, table, *chunks, None, chunk_context=75)

    cells, bounds = in_sight(layout, PAGE, window)
    wide = widen(cache, cells, form.dtype)

    by_slot = cache.to(form.dtype)[:, table].flatten(2, 3)
    seen = [by_slot[:, s, a:b] for s, a, b in zip(slots, firsts, ends, strict=True)]
    count = sum(ends) - sum(firsts)
    assert bounds.tolist() == [0, ends[0] - firsts[0], count, count]
    assert torch.equal(wide[:, :count], torch.cat(seen, dim=1))
    assert not wide[:, count:].any()


@pytest.mark.skipif("triton-float32" not in FORMS, reason="needs Triton")
@pytest.mark.parametrize("chosen", [{}, {"ENABLED": "0", "DIR": "elsewhere"}])
def test_flash_attn_keeps_its_kernels_at_home_unless_told_otherwise(chosen, tmp_path, monkeypatch):
    prefix = "FLASH_ATTENTION_CUTE_DSL_CACHE_"
    variables = {prefix + name: value for name, value in chosen.items()} | {"HOME": str(tmp_path)}
    monkeypatch.setattr(os, "environ", variables)

    runpy.run_path(find_spec("headrace_kernels.gpu.flash").origin)

    expected = chosen or {"ENABLED": "1", "DIR": f"{tmp_path}/.cache/flash-attn"}
    assert {name: variables[prefix + name] for name in expected} == expected


@each_form(FP8_FORMS)
def test_a_value_too_large_for_an_fp8_cache_saturates(form):
    cache = laid_out(form.random(2, 1, PAGE, 1, 64).to(torch.float8_e4m3fn))
    layer, sequence = AttentionLayer(cache, 1, None, None, None), form.random(1, 3 * 64, scale=900)

    _, out = run_step(form, layer, form.ints([[0]]), [sequence], [], [(0, 0)], 0)

    assert torch.equal(out.double(), nearest_e4m3(sequence[:, 128:]))
    assert out.max() == 448


def assert_steps_are_exact(
    form, cache_dtype, heads, kv_heads, size, window, rotates, has_norm, **more
):
    if form.flash and size == 24:
        pytest.skip("flash-attn is not used for this head size")
    long = 5000 if form.device == "cuda" else 270
    width = long // PAGE + 1
    table = form.ints(torch.randperm(3 * width).view(3, width))
    angles = torch.rand(long, size // 2, device=form.device) * 6.3
    stale = form.random(2, 3 * width + 1, PAGE, kv_heads, size, scale=50)
    stale[:, -1] = torch.nan
    layer = AttentionLayer(
        cache=laid_out(stale.to(cache_dtype)),
        heads=heads,
        window=window,
        rotation=torch.stack([angles.cos(), angles.sin()], dim=1) if rotates else None,
        head_norm=Norm(form.random(2, size, scale=0.2) + 1, None, 0.1) if has_norm else None,
        **more,
    )
    sequences = [form.random(length, (heads + 2 * kv_heads) * size) for length in (long, 34, 72)]
    exact = [exact_attention(sequence, layer) for sequence in sequences]
    steps = [  # the spare rows choose the decodes' tile
        ([(0, 0, 130), (1, 0, 31)], [], 0),
        ([(2, 0, 1), (0, 130, long - 4)], [(1, 31)], 0),
        ([(2, 1, 71)], [(1, 32), (0, long - 4)], 130),
        ([], [(2, 71), (0, long - 3), (1, 33)], 0),
    ]
    if HAS_GPU:
        steps += [([], [(0, long - 2)], 130), ([], [(0, long - 1)], 5200)]
    for chunks, decodes, spare_rows in steps:
        spans = chunks + [(slot, at, at + 1) for slot, at in decodes]
        kept = with_stale_entries(table, layer, spans, stale_page=3 * width)
        rows, out = run_step(form, layer, kept, sequences, chunks, decodes, spare_rows)
        form.assert_close(out, torch.stack([exact[slot][at] for slot, at in rows]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 140_000), min_size=1, max_size=300), st.sampled_from([1, 8, 40]))
def test_parts_cover_each_context_once_and_fit_their_buffer(lengths, kv_heads):
    parts = np.empty((most_parts(len(lengths), kv_heads), PART_FIELDS), np.int32)

    split_decodes(parts, 0, np.arange(len(lengths)), np.array(lengths, np.int32), kv_heads)

    covered = [0] * len(lengths)
    for row, _, start, end, _, _, count, _ in parts.tolist():
        if count and start < end:
            assert start == covered[row]
            covered[row] = end
    assert covered == lengths


def test_the_last_of_many_parts_are_short():
    parts = np.empty((most_parts(64, 8), PART_FIELDS), np.int32)

    split_decodes(parts, 0, np.arange(64), np.full(64, 3000, np.int32), 8)

    sizes = [end - start for _, _, start, end, _, index, count, _ in parts if count and not index]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (1536, 384)
