"""atan2 as exporters spell it, against NumPy and PyTorch."""

from itertools import product

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from tests.frontends.onnx.support import onnxruntime_outputs, parse

VALUES = (-np.inf, -3, -1e-30, -0.0, 0.0, 0.5, 3, 1e30, np.inf, np.nan)
Y, X = np.float32(list(product(VALUES, repeat=2))).T.copy()
ANGLE = "s = Div(y, x) a = Atan(s)"
TURNS = "more = Add(a, pi) less = Sub(a, pi) left = Less(x, zero)"
PYTORCH = f"{TURNS} up = Greater(y, zero) t = Where(up, more, less) r = Where(left, t, a)"
SPELLINGS = {
    "pytorch": f"{ANGLE} {PYTORCH}",
    "reciprocal": f"i = Reciprocal(x) s = Mul(i, y) a = Atan(s) {PYTORCH}",
    "mirrored": f"""{ANGLE} {TURNS} down = Less(y, zero) t = Where(down, less, more)
        right = GreaterOrEqual(x, zero) r = Where(right, a, t)""",
    "quadrants": f"""{ANGLE} {TURNS} up = GreaterOrEqual(y, zero) down = Not(up)
        second = And(left, up) third = And(left, down) t = Where(second, more, a)
        r = Where(third, less, t)""",
    "offset": f"""{ANGLE} up = GreaterOrEqual(y, zero) minus = Neg(pi) t = Where(up, pi, minus)
        left = Less(x, zero) m = CastLike(left, x) o = Mul(m, t) r = Add(a, o)""",
}
OTHERS = {
    "from 0 to 2 pi": f"{ANGLE} {TURNS} r = Where(left, more, a)",
    "another threshold": f"{ANGLE} {PYTORCH.replace('Less(x, zero)', 'Less(x, tiny)')}",
    "another sign": f"{ANGLE} {PYTORCH.replace('Greater(y', 'Greater(x')}",
    "a plain arctangent": f"{ANGLE} r = Add(a, tiny)",
}


def model_of(nodes):
    return parse(f"""g (float[?] y, float[?] x) => (float[?] r)
        <float zero = {{0}}, float tiny = {{0.001}}, float pi = {{3.14159265}}> {{ {nodes} }}""")


@pytest.mark.parametrize("name", SPELLINGS)
def test_special_values_are_those_of_numpy(name):
    actual = kiln.compile(model_of(SPELLINGS[name]))(Y, X)
    np.testing.assert_allclose(actual, np.arctan2(Y, X), atol=5e-7)


@pytest.mark.parametrize("name", OTHERS)
def test_other_functions_are_left_as_they_are(name):
    model, feeds = model_of(OTHERS[name]), {"y": Y, "x": X}
    actual = kiln.compile(model, kernels="stock")(Y, X)
    np.testing.assert_allclose(actual, onnxruntime_outputs(model, feeds)[0], atol=5e-7)


def test_the_gradient_on_the_axes_is_that_of_pytorch():
    points = np.float32(list(product((-2, 0, 0.5), repeat=2))).T.copy()
    model = kiln.compile(model_of(SPELLINGS["pytorch"]), kernels="stock")
    actual = mx.grad(lambda y, x: model(y, x).sum(), (0, 1))(*map(mx.array, points))
    leaves = torch.tensor(points, requires_grad=True)
    torch.atan2(*leaves).sum().backward()
    np.testing.assert_allclose(np.array(actual), leaves.grad, atol=1e-6)
