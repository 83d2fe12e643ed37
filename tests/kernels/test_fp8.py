"""FP8 products: the plain form against the format's definition, and the GPU's against the plain."""

import pytest
import torch

from headrace_kernels import fp8, plain
from headrace_kernels.operands import Linear, Norm, Residual
from tests.support.backends import FP8_FORMS, HAS_GPU, each_form
from tests.support.e4m3 import rounded_by_row

TUNED = {name: form for name, form in FP8_FORMS.items() if name != "plain"}
ROWS = [1, 5, 16, 37, *([30, 100, 192, 250, 300, 1100] if HAS_GPU else [])]
SIZES = [(1152, 2896), (4096, 14336)] if HAS_GPU else [(144, 48)]


def uneven(form, rows, width, scale=1.0):
    """Rows of very different sizes, so that a scale from the wrong row shows."""
    sizes = torch.rand(rows, 1, device=form.device) * 3 + 0.1
    return (form.random(rows, width, scale=scale) * sizes).to(form.dtype)


def in_float32(record):
    def moved(field):
        if not isinstance(field, torch.Tensor):
            return field
        return field.cpu() if field.dtype == fp8.DTYPE else field.cpu().float()

    return type(record)(*map(moved, record))


@pytest.mark.parametrize("rows", [1, 2])
def test_the_plain_form_rounds_weights_always_and_rows_when_there_are_several(rows):
    form = FP8_FORMS["plain"]
    x, weight, bias = uneven(form, rows, 96), uneven(form, 40, 96), form.random(40)
    residual = Residual(torch.zeros(rows, 40))

    plain.add_linear(residual, x, plain.prepare(fp8.quantized(Linear(weight, bias))))

    left = rounded_by_row(x) if rows > 1 else x.double()
    form.assert_close(residual.total, left @ rounded_by_row(weight).T + bias)


@each_form(TUNED)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("hidden", "inner"), SIZES)
@pytest.mark.parametrize(
    ("has_bias", "activation"), [(False, "gated_silu"), (False, None), (True, "gelu_tanh")]
)
def test_products_agree_with_the_plain_form(form, rows, hidden, inner, has_bias, activation):
    def linear(outputs, inputs, activation=None):
        weight = uneven(form, outputs, inputs, scale=inputs**-0.5)
        return fp8.quantized(Linear(weight, form.random(outputs) if has_bias else None, activation))

    stream, x = uneven(form, rows, hidden), uneven(form, rows, inner)
    x[rows // 2] *= rows == 1  # a row of zeros has no largest value to scale by
    down, up = linear(hidden, inner), linear(inner + 16, hidden, activation)
    norm = Norm(form.random(hidden), form.random(hidden) if has_bias else None, 0.1)
    added = Residual(stream.clone())
    checked = torch.arange(rows) if rows < 64 else torch.randperm(rows)[:64]  # the CPU is slow
    expected = Residual(stream[checked].cpu().float())

    form.kernels.add_linear(added, x, form.kernels.prepare(down))
    form.kernels.norm_linear(added, norm, form.kernels.prepare(up))  # adds what is pending
    out = form.kernels.norm_linear(Residual(stream), norm, form.kernels.prepare(up))

    expected_out = plain.norm_linear(expected, in_float32(norm), plain.prepare(in_float32(up)))
    plain.add_linear(expected, x[checked].cpu().float(), plain.prepare(in_float32(down)))
    form.assert_close(added.total[checked].cpu(), expected.total)
    form.assert_close(out[checked].cpu(), expected_out)


@each_form(TUNED)
def test_rows_are_rounded_to_the_same_bytes_as_in_the_plain_form(form):
    from headrace_kernels.gpu.quantize import quantize

    x = uneven(form, 50, 1000)

    values, scales = quantize(x)

    expected_values, expected_scales = fp8.quantize(x.cpu())
    assert torch.equal(values.cpu().view(torch.uint8), expected_values.view(torch.uint8))
    assert torch.equal(scales.cpu(), expected_scales)


@each_form(TUNED)
def test_a_weight_that_cublas_cannot_take_is_refused_at_load(form):
    with pytest.raises(fp8.ShapeError, match=r"multiples of 16, not \[32, 24\]"):
        form.kernels.prepare(fp8.quantized(Linear(form.random(32, 24))))
