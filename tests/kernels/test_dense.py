"""Embeddings, norms, products and activations against float64 formulas."""

import math

import pytest
import torch

from headrace_kernels.operands import Layout, Linear, Norm, Residual
from tests.support.backends import HAS_GPU, each_form

# One row, a few, and many each take their own kernel. No size is a power of two.
ROWS = [1, 5, 16, 37, *([30, 150, 192, 300, 1100] if HAS_GPU else [])]
HIDDEN, INNER = (1152, 2896) if HAS_GPU else (136, 40)


def exact_norm(x, norm):
    x = x.double()
    if norm.bias is not None:
        x = x - x.mean(dim=1, keepdim=True)
    y = x / (x.square().mean(dim=1, keepdim=True) + norm.eps).sqrt() * norm.weight
    return y if norm.bias is None else y + norm.bias


def exact_linear(x, linear):
    y = x.double() @ linear.weight.double().T + (0 if linear.bias is None else linear.bias)
    if linear.activation == "gated_silu":
        return y[:, 0::2] / (1 + torch.exp(-y[:, 0::2])) * y[:, 1::2]
    if linear.activation == "gated_gelu_tanh":
        return exact_gelu(y[:, 0::2]) * y[:, 1::2]
    return exact_gelu(y) if linear.activation == "gelu_tanh" else y


def exact_gelu(y):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


@each_form()
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("norm_bias", "bias", "activation"),
    [(False, False, "gated_silu"), (False, True, None), (True, True, "gelu_tanh")],
)
def test_a_branch_is_added_normed_and_projected(form, rows, norm_bias, bias, activation):
    def linear(outputs, inputs, activation=None):
        weight = form.random(outputs, inputs, scale=inputs**-0.5)
        return Linear(weight, form.random(outputs) if bias else None, activation)

    stream, x = form.random(rows, HIDDEN) + 0.5, form.random(rows, INNER)
    down, up = linear(HIDDEN, INNER), linear(2 * INNER + 16, HIDDEN, activation)
    norm = Norm(form.random(HIDDEN), form.random(HIDDEN) if norm_bias else None, 0.1)
    exact_stream = stream + exact_linear(x, down)

    residual = Residual(stream.clone())
    form.kernels.add_linear(residual, x, form.kernels.prepare(down))
    out = form.kernels.norm_linear(residual, norm, form.kernels.prepare(up))

    assert residual.pending is None
    form.assert_close(residual.total, exact_stream)
    form.assert_close(out, exact_linear(exact_norm(exact_stream, norm), up))


@each_form()
@pytest.mark.parametrize("rows", ROWS)
def test_a_branch_may_be_summed_over_parts_of_its_inputs_as_ranks_do(form, rows):
    stream, x = form.random(rows, HIDDEN), form.random(rows, 2 * INNER)
    down = Linear(form.random(HIDDEN, 2 * INNER, scale=0.1))
    norm, kernels = Norm(form.random(HIDDEN).float() + 1, None, 0.3), form.kernels

    halves = zip(x.chunk(2, dim=1), down.weight.chunk(2, dim=1), strict=True)
    branch = sum(kernels.branch(a.contiguous(), kernels.prepare(Linear(b))) for a, b in halves)
    kernels.add_branch(residual := Residual(stream.clone()), branch, norm)
    kernels.normed(residual, norm)

    form.assert_close(residual.total, stream + exact_norm(exact_linear(x, down), norm))


@each_form()
@pytest.mark.parametrize("rows", ROWS)
def test_a_branch_may_be_normed_before_it_is_added(form, rows):
    stream, x = form.random(rows, HIDDEN), form.random(rows, INNER)
    down = Linear(form.random(HIDDEN, INNER, scale=0.1))
    up = Linear(form.random(2 * INNER, HIDDEN, scale=HIDDEN**-0.5), None, "gated_gelu_tanh")
    first, second = (Norm(form.random(HIDDEN).float() + 1, None, eps) for eps in (0.3, 0.1))
    exact_stream = stream + exact_norm(exact_linear(x, down), first)

    residual = Residual(stream.clone())
    form.kernels.add_linear(residual, x, form.kernels.prepare(down), first)
    out = form.kernels.norm_linear(residual, second, form.kernels.prepare(up))

    form.assert_close(residual.total, exact_stream)
    form.assert_close(out, exact_linear(exact_norm(exact_stream, second), up))


@each_form()
def test_a_soft_cap_is_a_scaled_tanh(form):
    x = form.random(3, 2100, scale=20)
    x[0, :2] = form.ints([-9000, 9000])
    exact = 30 * torch.tanh(x.double() / 30)

    form.kernels.soft_cap(x, 30.0)

    form.assert_close(x, exact)


@each_form()
@pytest.mark.parametrize(("has_positions", "scale"), [(False, None), (True, None), (False, 11.5)])
def test_a_decode_embeds_the_token_that_its_slot_sampled(form, has_positions, scale):
    table, learned = form.random(50, HIDDEN), form.random(20, HIDDEN) if has_positions else None
    layout = Layout(form.ints([0, 0, 2, 1]), form.ints([0, 1, 19, 7]), *[None] * 5)

    out = form.kernels.embed(
        form.ints([9, 0, -1, -1]), form.ints([3, 4, 49]), layout, table, learned, scale
    )

    exact = table[[9, 0, 49, 4]].double() * (scale or 1)
    form.assert_close(out, exact + (learned[[0, 1, 19, 7]] if has_positions else 0))
