"""Reductions, pools, and the squeeze-and-excite block that is made of them."""

import mlx.core as mx
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.codegen.test_grouped_conv import grouped
from tests.support import ROUNDING, SAME, Sketch, assert_close, gradient_of_squares

REDUCERS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod}
pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def with_special_values(g, *shape):
    """An input in which three channels of the first image are each not finite somewhere."""
    values = g.draw(shape)
    rows = values[0].reshape(-1, shape[-1])
    rows[1, 0], rows[0, 1], rows[-1, 2] = np.nan, np.inf, -np.inf
    return g.given(values)


@pytest.mark.parametrize(
    ("how", "shape", "axes", "dtype", "launches"),
    [
        ("mean", (3, 7, 5, 24), (1, 2), DType.f16, 1),
        ("mean", (2, 47, 51, 6), (1, 2), DType.f32, 2),
        ("sum", (1, 1, 33, 3, 37, 8), (2, 3, 4), DType.bf16, 2),
        ("max", (5, 3, 7, 5), (1,), DType.f32, 1),
        ("min", (2, 1500, 12), (1,), DType.f16, 2),
        ("prod", (6, 4, 4), (0,), DType.f32, 1),
    ],
)
def test_reductions(how, shape, axes, dtype, launches):
    g = Sketch(dtype)
    x, x64 = with_special_values(g, *shape)
    (y,), (step,) = g.run(g.emit("reduce", x, how=how, axes=axes))
    assert_close(y, REDUCERS[how](x64, axes, keepdims=True), ROUNDING[dtype])
    assert (step.variant, step.launches) == ("columns", launches)


def test_a_mean_may_sum_past_the_largest_half():
    g = Sketch(DType.f16)
    x, x64 = g.input(1, 3000, 8, mean=1000)
    (y,), _ = g.run(g.emit("reduce", x, how="mean", axes=(1,)))
    assert_close(y, x64.mean(1, keepdims=True), ROUNDING[DType.f16])


@pytest.mark.parametrize("rows", [9, 1100])
def test_a_reduction_stores_its_prologue_and_takes_its_epilogue(rows):
    g = Sketch()
    (a, a64), (b, b64) = g.input(2, rows, 4), g.input(2, rows, 8)
    gated = g.emit("silu", g.emit("concat", a, b, axis=2))
    y = g.emit("tanh", g.emit("reduce", gated, how="mean", axes=(1,)))
    results, (step,) = g.run(y, gated)
    gated64 = support.silu(np.concatenate([a64, b64], 2))
    for result, expected in zip(
        results, (np.tanh(gated64.mean(1, keepdims=True)), gated64), strict=True
    ):
        assert_close(result, expected, 1e-5)
    assert step.ops == ("concat", "silu", "reduce", "tanh")


@pytest.mark.parametrize("axes", [(2,), (0, 2), (3,)])
def test_only_neighbouring_axes_before_the_last_are_generated(axes):
    g = Sketch()
    x, x64 = g.input(2, 3, 5, 4)
    (y,), (step,) = g.run(g.emit("reduce", x, how="sum", axes=axes))
    assert_close(y, x64.sum(axes, keepdims=True), 1e-5)
    assert step.variant == ("columns" if axes == (2,) else "stock")


def pooled(x, how, window, strides, dilations):
    axes = tuple(range(1, x.ndim - 1))
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilations, strict=True)]
    every = [slice(None, None, n) for n in (1, *strides, 1, *dilations)]
    return REDUCERS[how](sliding_window_view(x, spans, axes)[*every], tuple(-axis for axis in axes))


@pytest.mark.parametrize(
    ("how", "shape", "window", "strides", "dilations", "dtype"),
    [
        ("max", (2, 9, 7, 16), (3, 3), (2, 2), (1, 1), DType.f16),
        ("mean", (2, 5, 6, 7, 3), (2, 2, 3), (2, 1, 2), (1, 2, 1), DType.f32),
        ("mean", (3, 29, 12), (9,), (1,), (2,), DType.bf16),
    ],
)
def test_pools(how, shape, window, strides, dilations, dtype):
    g = Sketch(dtype)
    x, x64 = with_special_values(g, *shape)
    attrs = {"how": how, "window": window, "strides": strides, "dilations": dilations}
    (y,), (step,) = g.run(g.emit("pool", x, **attrs), kernels="auto")
    assert_close(y, pooled(x64, **attrs), ROUNDING[dtype])
    assert (step.kind, step.launches) == ("generated", 1)


@pytest.mark.parametrize(("stride", "launches"), [(2, 1), (1, 2)])
def test_a_pool_takes_a_prologue_unless_its_windows_overlap_much(stride, launches):
    g = Sketch()
    x, x64 = g.input(1, 7, 6, 8)
    attrs = {"how": "max", "window": (3, 3), "strides": (stride, stride), "dilations": (1, 1)}
    padded = g.pad(g.emit("silu", x), (0, 1, 1, 0), (0, 1, 0, 0), -np.inf)
    (y,), steps = g.run(g.emit("abs", g.emit("pool", padded, **attrs)))
    padded64 = np.pad(support.silu(x64), ((0, 0), (1, 1), (1, 0), (0, 0)), constant_values=-np.inf)
    assert_close(y, abs(pooled(padded64, **attrs)), 1e-5)
    assert len(steps) == launches


def squeeze_and_excite(dtype=DType.f32, side=9, special=False):
    g = Sketch(dtype)
    x, x64 = (with_special_values if special else Sketch.input)(g, 3, side, side + 2, 24)
    shapes = (24, 3, 3, 1), (6, 1, 1, 24), (24, 1, 1, 6), (10, 1, 1, 24)
    (each, *weights), (each64, *weights64) = zip(
        *(g.weight(*s, deviation=0.3) for s in shapes), strict=True
    )
    h = g.emit("abs", g.conv(x, each, groups=24, **SAME))
    mean = g.emit("reduce", h, how="mean", axes=(1, 2))
    gate = g.emit("sigmoid", g.conv(g.emit("silu", g.conv(mean, weights[0])), weights[1]))
    y = g.conv(g.emit("mul", h, gate), weights[2])

    h64 = abs(grouped(x64, each64, 24, **SAME))
    mean64 = h64.mean((1, 2), keepdims=True)
    logits = support.conv(support.silu(support.conv(mean64, weights64[0])), weights64[1])
    return g, (y, mean), (support.conv(h64 / (1 + np.exp(-logits)), weights64[2]), mean64)


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_squeeze_and_excite_makes_no_pass_of_its_own(dtype):
    g, outputs, expected = squeeze_and_excite(dtype)
    results, steps = g.run(*outputs, kernels=support.KERNELS)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 2 * ROUNDING[dtype])
    variants = ["direct", "given_sums", "few_rows", "few_rows", "implicit_gemm"]
    assert [(step.variant, step.launches) for step in steps] == [(x, 1) for x in variants]


def test_given_sums_keep_infinities_and_nans():
    g, (_, mean), (_, expected) = squeeze_and_excite(special=True)
    (result,), steps = g.run(mean, kernels="auto")
    assert np.isinf(expected).any() and np.isnan(expected).any()
    assert_close(result, expected, 1e-5)
    assert steps[-1].variant == "given_sums"


def test_the_first_use_check_accepts_the_block(untried):
    g, (y, _), (expected, _) = squeeze_and_excite(DType.f16, side=21)
    (result,), steps = g.run(y, kernels="auto")
    assert_close(result, expected, 2 * ROUNDING[DType.f16])
    assert list(untried.values()) == [b""] * len(steps)


def test_the_block_has_a_gradient():
    g, (y, _), _ = squeeze_and_excite()
    graph, x = g.graph(y), mx.array(g.arrays["x0"])
    model = kiln.compile(graph)
    own = mx.grad(lambda x: mx.square(model(x)).sum())(x)
    assert_close(own, gradient_of_squares(graph, x), 1e-4)


def test_a_pool_and_a_depthwise_layer_run_in_strips():
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 96, 70, 4), g.weight(64, 1, 1, 4)
    each, each64 = g.weight(64, 3, 3, 1)
    attrs = {"how": "max", "window": (3, 3), "strides": (3, 3), "dilations": (1, 1)}
    small = g.emit("pool", g.conv(g.conv(x, w), each, groups=64, **SAME), **attrs)
    y = g.emit("reduce", small, how="mean", axes=(1, 2))
    limit = kiln.compile(g.graph(y), kernels="generated").plan().peak_bytes // 2
    (result,), steps = g.run(y, memory_limit=limit)
    small64 = pooled(grouped(support.conv(x64, w64), each64, 64, **SAME), **attrs)
    assert_close(result, small64.mean((1, 2), keepdims=True), 1e-5)
    assert sum(step.op == "pool" and step.kind == "generated" for step in steps) > 1


@pytest.mark.parametrize("rows", [5, 3000])
def test_an_epilogue_stores_a_value_that_does_not_depend_on_the_totals(rows):
    g = Sketch()
    (x, x64), (other, other64) = g.input(2, rows, 7), g.input(2, 1, 7)
    side = g.emit("abs", other)
    y = g.emit("add", g.emit("reduce", x, how="max", axes=(1,)), side)
    results, (step,) = g.run(y, side)
    assert_close(results[0], x64.max(1, keepdims=True) + abs(other64), 1e-6)
    assert_close(results[1], abs(other64), 0)
    assert step.variant == "columns"


@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 5, 64), (1,)), ((2, 5, 7, 136), (1, 2))])
@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
def test_the_first_use_check_sums_its_own_noise_rightly(untried, shape, axes, dtype):
    g = Sketch(dtype)
    x, x64 = g.input(*shape)
    (y,), (step,) = g.run(g.emit("reduce", x, axes=axes, how="sum"))
    assert_close(y, x64.sum(axes, keepdims=True), ROUNDING[dtype])
    assert (step.variant, list(untried.values())) == ("columns", [b""])
