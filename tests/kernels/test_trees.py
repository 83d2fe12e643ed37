"""The kernels of speculation. A node must attend as the last row of its own path would."""

import random

import pytest
import torch

from headrace_kernels.operands import AttentionLayer, Norm, Trees
from headrace_kernels.page_layout import laid_out
from tests.support.backends import FORMS, FP8_FORMS, HAS_GPU, each_form
from tests.support.exact_attention import PAGE, exact_attention, with_stale_entries

WIDE_FORMS = {name: form for name, form in FORMS.items() if HAS_GPU or "16" not in name}
LONG = 5000 if HAS_GPU else 600  # is cut into parts


def make_layer(form, pages, heads, kv_heads, size, window=None, rotates=True, norms=False, **more):
    """Its last page, of NaN, is for stale entries."""
    cache = form.random(2, pages + 1, PAGE, kv_heads, size, scale=50)
    cache[:, -1] = torch.nan
    angles = torch.rand(pages * PAGE, size // 2, device=form.device) * 6.3
    return AttentionLayer(
        laid_out(cache.to(more.pop("dtype", form.dtype))),
        heads,
        window,
        torch.stack([angles.cos(), angles.sin()], dim=1) if rotates else None,
        Norm(form.random(2, size, scale=0.2) + 1, None, 0.1) if norms else None,
        **more,
    )


def assert_trees_are_exact(form, pasts, nodes, each, *variation, shift=0, **more):
    """A past of None is padding. All but the last `each` nodes are stored beforehand."""
    if form is FORMS["plain"]:  # which is never given any
        pasts = [past for past in pasts if past is not None]
    count, width = len(pasts), max(past or 0 for past in pasts) // PAGE + 1
    scratch = -(-count * nodes // PAGE)
    layer = make_layer(form, count * width + scratch, *variation, **more)
    table = form.ints(torch.randperm(count * width).view(count, width))
    cells = form.ints(torch.randperm(count * nodes).view(count, nodes) + count * width * PAGE)
    draw, paths = random.Random(0), [[0]]
    for node in range(1, nodes):
        paths.append([*draw.choice(paths[-4:]), node])
    sees = form.ints([[n in path for n in range(nodes)] for path in paths[-each:]]).bool()
    positions = form.ints([[(past or 0) + len(path) - 1 for path in paths] for past in pasts])
    turned = layer._replace(rotation=layer.rotation[shift:]) if shift else layer
    fused = (layer.heads + 2 * layer.cache.shape[3]) * layer.cache.shape[4]
    qkv, exact = form.random(count, nodes, fused), {}
    for tree, past in enumerate(pasts):
        if past is None:
            qkv[tree], cells[tree] = torch.nan, -1
            continue
        before, at = form.random(past, fused), form.ints(range(past))
        known = torch.cat([table[tree, at // PAGE] * PAGE + at % PAGE, cells[tree, :-each]])
        if len(known):
            rows, angles = torch.cat([before, qkv[tree, :-each]]), positions[tree, :-each]
            quick = (
                FORMS["plain"] if past > 99 and not HAS_GPU else form
            )  # the interpreter takes long
            quick.kernels.store_kv(rows, layer, known, torch.cat([at, angles]) + shift)
        texts = (torch.cat([before, qkv[tree, path]]) for path in paths[-each:])
        exact[tree] = torch.cat([exact_attention(text, turned, last=1) for text in texts])
    spans = [(tree, pasts[tree], pasts[tree] + 1) for tree in exact]
    trees = Trees(
        form.ints([tree if tree in exact else -1 for tree in range(count)]),
        form.ints([10**6 if past is None else past for past in pasts]),
        with_stale_entries(table, layer, spans, stale_page=layer.cache.shape[1] - 1),
        cells,
        positions,
        sees.expand(count, -1, -1),
        positions[:, -each:] + shift if shift else None,
    )
    attend, untouched = form.kernels.tree_attention(trees), layer.cache.clone()

    for _ in range(2 if HAS_GPU else 1):  # as the next layer does
        out = attend(qkv[:, -each:].flatten(0, 1).clone(), layer).view(count, each, -1)
        form.assert_close(out[list(exact)], torch.stack(list(exact.values())))
    differs = (layer.cache.view(torch.uint8) != untouched.view(torch.uint8)).flatten(1, 2)
    written = differs.flatten(2).any(2).any(0).nonzero()[:, 0]
    assert written.tolist() == sorted(cells[list(exact), -each:].flatten().tolist())


@each_form(WIDE_FORMS)
@pytest.mark.parametrize(
    ("pasts", "nodes", "each", "variation", "more"),  # heads, KV heads, head size, window
    [
        ([LONG, None, 0], 5, 5, (4, 1, 128), {"norms": True}),
        ([33, 0], 20, 7, (6, 2, 24), {"norms": True, "shift": 3}),
        ([0], 128, 40, (2, 1, 16), {"rotates": False}),
        ([LONG + 200], 9, 9, (1, 1, 16, 550), {"sinks": 20, "shift": 5}),
        ([64, 1], 12, 12, (2, 1, 32, 3), {"sinks": 2, "scale": 0.4, "cap": 2.0}),
        ([48], 3, 3, (1, 1, 16, 1), {}),
    ],
    ids=["cut", "last rows", "many nodes", "cut window", "window within the tree", "window of 1"],
)
def test_a_node_sees_the_past_and_its_ancestors(form, pasts, nodes, each, variation, more):
    assert_trees_are_exact(form, pasts, nodes, each, *variation, **more)


@each_form(FP8_FORMS)
def test_trees_read_and_write_fp8_pages(form):
    assert_trees_are_exact(form, [70, None], 6, 4, 4, 2, 64, dtype=torch.float8_e4m3fn)


@each_form(FORMS if HAS_GPU else {"plain": FORMS["plain"]})
@pytest.mark.parametrize(("count", "nodes", "size"), [(20, 8, 128), (2, 64, 128), (1, 17, 256)])
def test_trees_at_the_sizes_of_real_models(form, count, nodes, size):
    pasts = [(LONG if HAS_GPU else 30) // (1 + tree) for tree in range(count)]
    assert_trees_are_exact(form, pasts, nodes, nodes, 32, 8, size)


@each_form(WIDE_FORMS)
def test_a_row_without_a_cell_is_not_stored(form):
    layer, qkv = make_layer(form, 1, 2, 1, 16, rotates=False), form.random(3, 4 * 16)
    expected = layer.cache.clone()
    expected[:, 0, [9, 2], 0] = qkv[[0, 2], 32:].view(2, 2, 16).transpose(0, 1)

    form.kernels.store_kv(qkv, layer, form.ints([9, -1, 2]), form.ints([0, 0, 0]))

    assert torch.equal(layer.cache.nan_to_num(), expected.nan_to_num())


@each_form(FP8_FORMS)
@pytest.mark.parametrize("is_fp8", [False, True])
def test_cells_move_in_every_layer_even_onto_those_just_read(form, is_fp8):
    cache = form.random(2, 2, 2, PAGE, 3, 400)
    cache = laid_out(cache.to(torch.float8_e4m3fn)) if is_fp8 else cache
    moves = form.ints([[2, 4, 7, 1, 2, 4], [-1, -1, -1, -1, -1, -1], [20, 30, 5, 20, 21, 5]])
    expected = cache.view(torch.uint8).flatten(2, 3).clone()
    expected[:, :, [1, 2, 4, 21]] = expected[:, :, [2, 4, 7, 30]]

    form.kernels.move_cells(cache, *moves.chunk(2, dim=1))

    assert torch.equal(cache.view(torch.uint8).flatten(2, 3), expected)


@each_form(WIDE_FORMS)
@pytest.mark.parametrize("longest", [1, 9])
def test_the_longest_and_then_latest_repeat_is_found(form, longest):
    def latest(text):
        for size in range(min(longest, len(text) - 1), 0, -1):
            for end in range(len(text) - 1, size - 1, -1):
                if text[end - size : end] == text[-size:]:
                    return end - 1
        return -1

    texts = torch.randint(3, (3, 9001), dtype=torch.int32)
    texts[1, 50], texts[2, :4] = 7, 1
    slots, lasts = [0, 1, 1, 2, 2, 0, 1], [9000, 4100, 50, 3, 0, 20, 51]

    ends = form.kernels.find_repeats(*map(form.ints, (texts, [*slots, -1], [*lasts, 30])), longest)

    prefixes = (texts[slot, : last + 1].tolist() for slot, last in zip(slots, lasts, strict=True))
    assert ends.tolist() == [*map(latest, prefixes), -1]
