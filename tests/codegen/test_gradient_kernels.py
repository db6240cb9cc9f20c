"""The kernels of a backward pass, against PyTorch in float64."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import simulated_cuda
from tests.support import ROUNDING, Sketch, assert_close

GEOMETRIES = {
    "3x3": ((2, 19, 15, 16), 40, (3, 3), {"low": (1, 1)}),
    "wide": ((1, 6, 5, 24), 136, (3, 2), {"strides": (2, 1)}),
    "three channels": ((2, 9, 8, 3), 5, (3, 3), {"strides": (2, 2), "low": (1, 0)}),
    "1-D, dilated": ((3, 101, 8), 8, (5,), {"dilations": (3,), "low": (7,), "strides": (2,)}),
    "3-D, grouped": ((1, 5, 4, 6, 48), 80, (2, 3, 1), {"groups": 2, "low": (1, 1, 0)}),
    "few outputs": ((2, 4, 5, 9, 16), 32, (2, 3, 3), {"low": (0, 1, 1), "strides": (1, 2, 1)}),
    "few, dilated": ((2, 21, 8), 8, (4,), {"dilations": (3,), "low": (2,)}),
    "few, widely padded": ((1, 4, 5, 8), 16, (1, 2), {"low": (0, 3)}),
    "by twos": ((2, 3, 5, 14, 32), 32, (3, 3, 3), {"low": (1, 1, 1)}),
    "by fours, strided": ((2, 7, 23, 1), 8, (3, 3), {"low": (1, 1), "strides": (1, 2)}),
    "by blocks, one tap": ((2, 5, 8, 8), 5, (1, 1), {}),
    "many shares": ((1, 300, 256, 2), 2, (1, 1), {}),
    "depthwise": ((2, 7, 6, 40), 80, (3, 3), {"groups": 40, "low": (1, 1)}),
}


def weight_gradient(name, dtype):
    """A graph's builder, its one gradient, and that gradient's value."""
    (shape, outputs, window, given), g = GEOMETRIES[name], Sketch(dtype)
    ones = (1,) * len(window)
    attrs = {"strides": ones, "dilations": ones, "low": (0,) * len(ones), "groups": 1} | given
    x, x64 = g.input(*shape)
    weight = torch.zeros(outputs, shape[-1] // attrs["groups"], *window).double().requires_grad_()
    convolve = getattr(functional, f"conv{len(window)}d")
    geometry = (attrs[key] for key in ("strides", "low", "dilations", "groups"))
    y = convolve(torch.tensor(x64).movedim(-1, 1), weight, None, *geometry).movedim(1, -1)
    dy, dy64 = g.input(*y.shape)
    y.backward(torch.tensor(dy64))
    node = g.emit("weight_gradient", x, dy, window=window, dtype=dtype, **attrs)
    return g, node, weight.grad.movedim(1, -1)


@pytest.mark.parametrize(("kernels", "variant"), [("generated", "split_tile"), ("stock", "stock")])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_weight_gradient(name, kernels, variant):
    g, node, expected = weight_gradient(name, DType.bf16 if name == "wide" else DType.f32)
    (result,), steps = g.run(node, kernels=kernels)
    assert [step.variant for step in steps if step.op == "weight_gradient"] == [variant]
    assert_close(result, expected, ROUNDING[g.dtype])


@pytest.mark.parametrize(
    "name", ["3x3", "wide", "three channels", "by twos", "by fours, strided", "depthwise"]
)
def test_a_weight_gradient_on_hoppers_tile(name, monkeypatch):
    if not mx.is_available(mx.gpu):
        simulated_cuda.install(monkeypatch)
    g, node, expected = weight_gradient(name, DType.f16)
    result = kiln.compile(g.graph(node), kernels="generated")(**g.arrays)
    assert_close(result, expected, ROUNDING[g.dtype])


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [((2, 19, 17, 24), 4, DType.f32), ((1, 5, 4, 3, 6), 6, DType.f16), ((2, 3, 300), 1, DType.f32)],
)
def test_a_group_norms_gradient_is_two_passes(shape, groups, dtype):
    g = Sketch(dtype)
    (x, x64), (dy, dy64), (w, w64) = g.input(*shape, mean=30), g.input(*shape), g.input(shape[-1])
    leaves = [torch.tensor(each, requires_grad=True) for each in (x64, w64, np.zeros(shape[-1]))]
    y = functional.group_norm(leaves[0].movedim(-1, 1), groups, *leaves[1:], 1e-5)
    y.movedim(1, -1).backward(torch.tensor(dy64))
    attrs = {"norm": "group_norm", "eps": 1e-5, "groups": groups}
    nodes = [g.emit("norm_gradient", dy, x, w, wrt=wrt, **attrs) for wrt in ("x", "scale", "shift")]
    results, steps = g.run(*nodes)
    for result, leaf in zip(results, leaves, strict=True):
        assert_close(result, leaf.grad, ROUNDING[dtype])
    passes = [step.op for step in steps if step.bytes_moved >= 2 * x.type.nbytes]
    assert "norm_sums" in passes and passes.count("elementwise") == 1
