"""Sampling at computed positions, against PyTorch's `grid_sample` in float64."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests.support import ROUNDING, Sketch, assert_close

PADDINGS = ("zeros", "border", "reflection")
FORMS = [("nearest", (5, 1, 7)), ("linear", (4, 6, 5)), ("linear", (1, 9)), ("cubic", (6, 5))]


def by_torch(grid, x, mode, padding, align_corners):
    mode = mode if mode == "nearest" else f"bi{mode}"
    return grid_sample(x.movedim(-1, 1), grid, mode, padding, align_corners).movedim(1, -1)


def sampling(sketch, sizes, **attrs):
    """Returns the node, and its operands in float64. Over a third of each axis lies outside."""
    grid, grid64 = sketch.input(2, *(3,) * len(sizes), len(sizes), deviation=1.2)
    x, x64 = sketch.input(2, *sizes, 4)
    operands = [torch.tensor(each, requires_grad=True) for each in (grid64, x64)]
    return sketch.emit("sample", grid, x, **attrs), operands


@pytest.mark.parametrize("kernels", ["generated", "stock"])
@pytest.mark.parametrize(("mode", "sizes"), FORMS)
def test_each_filter_and_padding(mode, sizes, kernels):
    for padding, align_corners in itertools.product(PADDINGS, (False, True)):
        attrs = {"mode": mode, "padding": padding, "align_corners": align_corners}
        y, operands = sampling(sketch := Sketch(), sizes, **attrs)
        (result,), _ = sketch.run(y, kernels=kernels)
        assert_close(result, by_torch(*operands, **attrs).detach().numpy(), 1e-5)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("mode", "sizes"), FORMS[1::2])
def test_gradients_for_the_grid_and_the_image(mode, sizes, padding):
    attrs = {"mode": mode, "padding": padding, "align_corners": False}
    y, operands = sampling(sketch := Sketch(), sizes, **attrs)
    model = kiln.compile(sketch.graph(y), kernels="stock")
    arrays = map(mx.array, sketch.arrays.values())
    gradients = mx.grad(lambda *x: mx.square(model(*x)).sum(), (0, 1))(*arrays)
    by_torch(*operands, **attrs).square().sum().backward()
    for gradient, operand in zip(gradients, operands, strict=True):
        assert_close(gradient, operand.grad.numpy(), 1e-4)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.bf16])
def test_one_launch_with_a_gather_and_an_epilogue(dtype):
    sketch, attrs = Sketch(dtype), {"mode": "linear", "padding": "border", "align_corners": True}
    (grid, grid64), (skip, skip64) = sketch.input(2, 19, 17, 2), sketch.input(2, 19, 17, 16)
    (a, a64), (b, b64) = sketch.input(2, 11, 6, 8), sketch.input(2, 11, 6, 8)
    y = sketch.emit("sample", grid, sketch.emit("concat", a, b, axis=3), **attrs)
    (result,), (step,) = sketch.run(sketch.emit("add", y, skip), kernels="auto")
    assert (step.op, step.variant, step.launches) == ("sample", "fused", 1)
    expected = by_torch(torch.tensor(grid64), torch.tensor(np.concatenate([a64, b64], 3)), **attrs)
    assert_close(result, expected.numpy() + skip64, ROUNDING[dtype])


@pytest.mark.parametrize("padding", PADDINGS)
def test_wild_positions_spoil_only_their_own_results(padding):
    attrs = {"mode": "linear", "padding": padding, "align_corners": False}
    y, (grid, x) = sampling(sketch := Sketch(), (6, 5), **attrs)
    next(iter(sketch.arrays.values()))[0, 0] = [[np.nan, 0], [0, -np.inf], [3e38, -1e12]]
    (result,), _ = sketch.run(y)
    assert np.isnan(result[0, 0, 0]).all()
    assert_close(result[:, 1:], by_torch(grid, x, **attrs).detach().numpy()[:, 1:], 1e-5)
