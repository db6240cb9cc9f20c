"""ONNX's Resize on the generated kernels, and resampling as an anchor."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch.nn.functional import interpolate

import mlx_kiln as kiln
from mlx_kiln.frontends.interpolate import Interpolation
from mlx_kiln.ir import DType
from mlx_kiln.ir.taps import resampled
from tests import support
from tests.frontends.onnx.test_conformance import compare, node_cases

VARIANTS = {"fused": {}, "separable": {"resize.fused_elements": 0}}


def with_constant_geometry(case):
    """So that the plan is one stage, and shows what runs."""
    model = type(case.model)()
    model.CopyFrom(case.model)
    (x, *geometry), (expected,) = case.data_sets[0]
    for declared, value in zip(model.graph.input[1:], geometry, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    del model.graph.input[1:]
    return model, x, expected


def test_onnxs_node_cases_run_on_generated_kernels():
    cases = [
        case for case in node_cases() if case.name.startswith(("test_resize", "test_upsample"))
    ]
    assert len(cases) >= 40
    for case in cases:
        source, x, expected = with_constant_geometry(case)
        model = kiln.compile(source, kernels="generated")
        work = [(step.kind, step.launches) for step in model.plan().steps if step.launches]
        assert work == [("generated", 1)], case.name
        compare(np.array(model(x)), expected, case)


def bicubic(sketch, x, size):
    request = Interpolation.checked(x.shape, size, None, "bicubic", None, None, True)
    return resampled(sketch, x, request.taps())


def bicubic_by_torch(values, size):
    return interpolate(torch.tensor(values), size, mode="bicubic", antialias=True).numpy()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [DType.f32, DType.f16])
def test_channels_last_with_a_gather_and_an_epilogue(dtype, variant):
    sketch = support.Sketch(dtype)
    (a, a64), (b, b64) = sketch.input(2, 11, 6, 8), sketch.input(2, 11, 6, 8)
    (skip, skip64), (bias, bias64) = sketch.input(2, 5, 9, 16), sketch.weight(16)
    joined = sketch.channels_first(sketch.emit("concat", a, b, axis=3))
    y = sketch.channels_last(bicubic(sketch, joined, (5, 9)))
    z = sketch.emit("add", sketch.emit("silu", sketch.emit("add", y, bias)), skip)
    results, (step,) = sketch.run(y, z, kernels="auto", thresholds=VARIANTS[variant])
    assert (step.op, step.variant, step.launches) == ("resample", variant, 1 + (variant != "fused"))
    joined64 = np.moveaxis(np.concatenate([a64, b64], 3), 3, 1)
    y64 = np.moveaxis(bicubic_by_torch(joined64, (5, 9)), 1, 3)
    for result, expected in zip(results, (y64, support.silu(y64 + bias64) + skip64), strict=True):
        support.assert_close(result, expected, support.ROUNDING[dtype])


def test_wide_offsets_and_more_than_one_threadgroup():
    sketch = support.Sketch()
    x, x64 = sketch.input(3, 5, 30, 44)
    thresholds = {**VARIANTS["separable"], "index.narrow_elements": 0}
    (result,), _ = sketch.run(bicubic(sketch, x, (47, 20)), thresholds=thresholds)
    support.assert_close(result, bicubic_by_torch(x64, (47, 20)), 1e-5)


@pytest.mark.parametrize(
    ("side", "size", "variant"),
    [
        (1024, 512, "fused"),
        (1025, 512, "separable"),
        (512, 1025, "separable"),
        (512, 4, "separable"),
    ],
)
def test_the_variant_follows_the_larger_side_and_the_taps(side, size, variant):
    sketch = support.Sketch()
    x, _ = sketch.given(np.zeros((1, 1, side, side), np.float32))
    (step,) = kiln.compile(sketch.graph(bicubic(sketch, x, size)), "metal").plan().steps
    assert step.variant == variant
