"""Every tile that can be chosen for a product, whichever sizes would choose it."""

from itertools import product

import pytest
import torch

from headrace_kernels import fp8
from headrace_kernels.operands import Linear, Norm, Residual
from tests.support.backends import FP8_FORMS, HAS_GPU, each_form

pytest.importorskip("triton")

from headrace_kernels.gpu import few_rows, linear, many_rows, some_rows
from headrace_kernels.gpu.product import Product

TUNED = {name: form for name, form in FP8_FORMS.items() if name != "plain"}
HIDDEN, INNER = (1168, 2896) if HAS_GPU else (272, 144)


def tiles_of_some_rows():
    """One of each shape that is chosen on an H100, for models from 0.1 to 30 billion weights."""
    widths = [512 * each for each in (1, 2, 3, 5, 7, 8, 12, 20, 28, 44, 56, 74)]
    sizes = product((16, 32, 64, 128, 192, 256), widths, (1024, 4096, 14336), (False, True))
    tiles = (
        some_rows.choose_tile(Product(m, n, k, 2, False, adds, 132)) for m, n, k, adds in sizes
    )
    return list({tile[:3]: tile for tile in tiles if tile}.values())


SOME = [some_rows.Tile(*rows, 64, 128, 4, 3, 3, 128) for rows in [(128, 64), (32, 0)]]
SOME = tiles_of_some_rows() if HAS_GPU else SOME
CASES = [(tile, tile.rows + tile.more_rows + 150) for tile in SOME]
CASES += [(many_rows.Tile(3), 2200 if HAS_GPU else 140), (few_rows.Tile(8, 1024, 4, 1, 512), 1)]


@each_form(TUNED)
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(("tile", "rows"), CASES, ids=lambda each: "-".join(str(each).split()))
def test_a_tile_adds_and_activates(form, monkeypatch, is_fp8, tile, rows):
    def choose_tile(rows, linear, adds):
        return tile if adds or not isinstance(tile, some_rows.Tile) else tile._replace(terms=1)

    def matrix(outputs, inputs, activation=None):
        weight = form.random(outputs, inputs, scale=inputs**-0.5)
        made = Linear(weight, None if activation else form.random(outputs), activation)
        return fp8.quantized(made) if is_fp8 else made

    def exact(x, linear):
        return x.double() @ linear.weight.double().T * (linear.scales if is_fp8 else 1)

    monkeypatch.setattr(linear, "choose_tile", choose_tile)
    down, up = matrix(HIDDEN, INNER), matrix(2 * INNER, HIDDEN, "gated_silu")
    # Values that FP8 holds, with a largest of 448 / 64 in each row, are not rounded again.
    stream, x = (form.random(rows, width).to(fp8.DTYPE).to(form.dtype) for width in (HIDDEN, INNER))
    stream[:, 0], x[:, 0] = 7, 7
    norm, added = Norm(torch.ones_like(stream[0]), None, 0.0), Residual(stream.clone())

    linear.add_linear(added, x, down)
    linear.norm_linear(added, norm, up)  # adds what is pending
    out = linear.norm_linear(Residual(stream), norm, up)

    pairs = exact(stream, up) / stream.double().square().mean(dim=1, keepdim=True).sqrt()
    form.assert_close(added.total, stream + exact(x, down) + down.bias)
    form.assert_close(out, torch.nn.functional.silu(pairs[:, 0::2]) * pairs[:, 1::2])
