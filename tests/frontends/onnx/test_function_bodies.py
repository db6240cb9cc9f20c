"""Ops that the standard defines by a body, with sizes of 1, half inputs and a large mean."""

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import defs
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from mlx_kiln.frontends.onnx.functions import expand_body
from mlx_kiln.ir.table import DIALECT_OPS
from tests.frontends.onnx.support import Sketch, assert_same, interpret, onnxruntime_outputs

NEWEST = defs.onnx_opset_version()
SIZES = [(2, 3, 4), (1, 3, 4), (2, 1, 4), (2, 3, 1), (1, 1, 1)]
TOLERANCES = {np.float32: 2e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 1.6e-2}


def rng():
    return np.random.default_rng(0)


def integers(high, *shape, dtype=np.int64):
    return rng().integers(0, high, shape).astype(dtype)


def unit(x):
    """Keys of length 1, without which the delta rule diverges."""
    wide = x.astype(float)
    return (wide / np.linalg.norm(wide, axis=-1, keepdims=True)).astype(x.dtype)


# Each takes a source of floats and three sizes, and gives operands and attributes.
CASES = {
    "AffineGrid": lambda r, n, c, t: ([r(n, 2, 3), np.int64([n, 1, c, t])], {}),
    "CausalConvWithState": lambda r, n, c, t: (
        [r(n, c, t), r(c, 1, 3, mean=0), r(c), r(n, c, 2)],
        {"outputs": 2, "activation": "silu"},
    ),
    "Celu": lambda r, n, c, t: ([r(n, c, t)], {"alpha": 0.03125}),
    "CenterCropPad": lambda r, n, c, t: ([r(n, c, t), np.int64([1, 4, 2])], {}),
    "GeGLU": lambda r, n, c, t: ([r(n, c, t), r(n, c, t, mean=0)], {}),
    "GroupedMatMul": lambda r, n, c, t: (
        [r(n, c), r(2, c, t, mean=0), integers(2, n, c), r(2, t)],
        {},
    ),
    "HardSwish": lambda r, n, c, t: ([r(n, c, t)], {}),
    "LinearAttention": lambda r, n, c, t: (
        [
            r(n, c, t, mean=0),
            unit(r(n, c, t)),
            r(n, c, t),
            r(n, 1, t, t),
            -abs(r(n, c, 1, mean=0)),
            abs(r(n, c, 1, mean=0)),
        ],
        {"outputs": 2, "q_num_heads": 1, "kv_num_heads": 1},
    ),
    "MeanVarianceNormalization": lambda r, n, c, t: ([r(n, c, t, t)], {}),
    "Mish": lambda r, n, c, t: ([r(n, c, t)], {}),
    "NegativeLogLikelihoodLoss": lambda r, n, c, t: (
        [r(n, c, t, 8), integers(c, n, t, 8), abs(r(c, mean=1))],
        {"ignore_index": -1},
    ),
    "Pack": lambda r, n, c, t: ([integers(8, n, c, t, dtype=np.uint8)], {"bits": 3}),
    "RotaryEmbedding": lambda r, n, c, t: (
        [r(n, c, t, 4), r(5, 2, mean=0), r(5, 2, mean=0), integers(5, n, t)],
        {},
    ),
    "Shrink": lambda r, n, c, t: ([r(n, c, t)], {"bias": 0.25, "lambd": 0.75}),
    "SoftmaxCrossEntropyLoss": lambda r, n, c, t: (
        [r(n, c, t, 8), integers(c, n, t, 8), abs(r(c))],
        {"outputs": 2},
    ),
    "SwiGLU": lambda r, n, c, t: ([r(n, c, t), r(n, c, t, mean=0)], {}),
    "Unpack": lambda r, n, c, t: (
        [integers(256, n, c, t, dtype=np.uint8), np.int64(2 * t)],
        {"bits": 4},
    ),
}


def sketched(op, operands, opset=NEWEST, **attrs):
    sketch = Sketch(opset)
    sketch.op(op, *map(sketch.input, operands), **attrs)
    return sketch.model(), sketch.feeds


def is_float(x):
    return x.dtype.kind not in "iu"


def in_float64(op, operands, attrs):
    """The result by PyTorch, NumPy or onnx's Python implementation."""
    wide = [x.astype(np.float64) if is_float(x) else x for x in operands]
    x = torch.from_numpy(wide[0])
    match op:
        case "AffineGrid":
            return [functional.affine_grid(x, wide[1].tolist(), align_corners=False).numpy()]
        case "MeanVarianceNormalization":
            centred = wide[0] - wide[0].mean((0, 2, 3), keepdims=True)
            return [centred / (centred.std((0, 2, 3), keepdims=True) + 1e-9)]
        case "Mish":
            return [functional.mish(x).numpy()]
        case "HardSwish":
            return [functional.hardswish(x).numpy()]
        case "Celu":
            return [functional.celu(x, attrs["alpha"]).numpy()]
        case "GeGLU" | "SwiGLU":
            return [(functional.gelu if op == "GeGLU" else functional.silu)(x).numpy() * wide[1]]
    model, feeds = sketched(op, wide, **attrs)
    return ReferenceEvaluator(model).run(None, feeds)


def test_every_op_that_is_expanded_has_a_case():
    expanded = {name for name, expand in DIALECT_OPS.items() if expand is expand_body}
    assert {name.removeprefix("onnx.") for name in expanded} <= CASES.keys()


def versions(op):
    """The first and the last opset of an op, whose bodies may differ."""
    first = next(opset for opset in range(13, NEWEST + 1) if defs.has(op, opset))
    return sorted({first, NEWEST})


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("op", [op for op in CASES if defs.has(op)])
def test_small_sizes_and_large_means(op, dtype):
    source = rng()
    for sizes, usual in [*((sizes, 0) for sizes in SIZES), (SIZES[0], 3000)]:

        def floats(*shape, mean=usual):
            return (mean + source.standard_normal(shape)).astype(dtype)

        operands, attrs = CASES[op](floats, *sizes)
        expected = [np.asarray(x) for x in in_float64(op, operands, attrs)]
        for opset in versions(op):
            actual = interpret(*sketched(op, operands, opset, **attrs))
            assert all(x.dtype == dtype for x in actual if is_float(x))
            wide = [[x.astype(float) for x in each] for each in (actual, expected)]
            assert_same(*wide, TOLERANCES[dtype])


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 1, 3), (2, 1, 4, 1), (1, 2, 1, 3, 2), (2, 1, 3, 4, 5)])
def test_affine_grids_are_those_of_pytorch(size, align):
    theta = rng().standard_normal((size[0], len(size) - 2, len(size) - 1)).astype(np.float32)
    actual = interpret(*sketched("AffineGrid", [theta, np.int64(size)], align_corners=int(align)))
    assert_same(actual, [functional.affine_grid(torch.from_numpy(theta), size, align).numpy()])


def test_equal_values_are_standardised_to_zero():
    x = np.full((3, 2, 7, 5), 3000.1, np.float32)
    assert not interpret(*sketched("MeanVarianceNormalization", [x]))[0].any()


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op, periodic):
    for length in (2 + periodic, 9, 400):
        model, feeds = sketched(op, [np.int64(length)], 17, periodic=periodic)
        np.testing.assert_allclose(
            interpret(model, feeds)[0], onnxruntime_outputs(model, feeds)[0], atol=1e-6
        )
    assert_same(interpret(*sketched(op, [np.int64(1)], periodic=0)), [np.float32(np.hanning(1))])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_shrinking_integers(dtype):
    x = np.array([0, 1, 2, 3, 100] + [-1, -2, -9] * (dtype != np.uint8), dtype)
    model, feeds = sketched("Shrink", [x], 13, bias=1.5, lambd=1.5)
    assert_same(interpret(model, feeds), onnxruntime_outputs(model, feeds))
