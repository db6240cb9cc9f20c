import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.codegen.test_conv import ON_THE_TILE
from tests.support import ROUNDING, Sketch, assert_close

SAME_3D = {"low": (1, 1, 1), "high": (1, 1, 1)}


def grouped(x, weight, groups, **attrs):
    pairs = zip(np.split(x, groups, -1), np.split(weight, groups), strict=True)
    return np.concatenate([support.conv(*pair, **attrs) for pair in pairs], -1)


@pytest.mark.parametrize("seed", range(18))
def test_random_geometry(seed):
    g = Sketch([DType.f32, DType.f16, DType.bf16][seed // 6], seed)
    rank = 1 + seed % 3

    def some(low, high):
        return tuple(map(int, g.random.integers(low, high, rank)))

    groups = int(g.random.choice([2, 3, 8, 24]))
    inputs, outputs = map(int, g.random.choice([1, 2, 3, 8], 2)) if seed % 2 else (1, 1)
    attrs = {"strides": some(1, 3), "dilations": some(1, 3), "low": some(0, 3), "high": some(0, 3)}
    x, x64 = g.input(2, *some(5, 9), groups * inputs)
    w, w64 = g.weight(groups * outputs, *some(1, 4), inputs)
    (y,), (step,) = g.run(g.conv(x, w, groups=groups, **attrs), prefer={"conv": "direct"})
    assert_close(y, grouped(x64, w64, groups, **attrs), ROUNDING[g.dtype])
    assert (step.variant, step.launches) == ("direct", 1)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
def test_a_depthwise_layer_takes_its_gather_and_its_epilogue(dtype):
    g = Sketch(dtype)
    (a, a64), (b, b64) = g.input(1, 2, 3, 3, 8), g.input(1, 4, 6, 3, 4)
    (w, w64), (bias, bias64) = g.weight(12, 3, 3, 3, 1, deviation=0.2), g.weight(12)
    x = g.emit("concat", g.emit("upsample", a, factors=(1, 2, 2, 1, 1)), b, axis=4)
    y = g.emit("silu", g.emit("add", g.conv(x, w, groups=12, **SAME_3D), bias))
    (y,), steps = g.run(y, kernels="auto")
    x64 = np.concatenate([a64.repeat(2, 1).repeat(2, 2), b64], 4)
    assert_close(y, support.silu(grouped(x64, w64, 12, **SAME_3D) + bias64), ROUNDING[dtype])
    assert [(step.variant, step.launches) for step in steps] == [("direct", 1)]


@pytest.mark.parametrize(("limit", "variant"), [(4, "direct"), (3, "stock")])
def test_the_variant_follows_the_channels_of_a_group(limit, variant):
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 3, 4, 5, 8), g.weight(6, 3, 3, 3, 4)
    y = g.conv(x, w, groups=2, **SAME_3D)
    (y,), (step,) = g.run(y, kernels="auto", thresholds={"conv.direct_channels": limit})
    assert_close(y, grouped(x64, w64, 2, **SAME_3D), ROUNDING[DType.f32])
    assert step.variant == variant


def test_weights_may_be_given_or_computed():
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 5, 5, 4), g.input(4, 3, 3, 1)
    results, steps = g.run(g.conv(x, w, groups=4), g.conv(x, g.emit("abs", w), groups=4))
    for y, weight in zip(results, (w64, abs(w64)), strict=True):
        assert_close(y, grouped(x64, weight, 4), ROUNDING[DType.f32])
    assert {step.variant for step in steps if step.op == "conv"} == {"direct", "stock"}


def test_the_first_use_check_accepts_it(untried):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 3, 40, 5, 8), g.weight(8, 3, 3, 3, 1)
    (y,), (step,) = g.run(g.conv(x, w, groups=8, **SAME_3D), kernels="auto")
    assert_close(y, grouped(x64, w64, 8, **SAME_3D), ROUNDING[DType.f16])
    assert (step.variant, list(untried.values())) == ("direct", [b""])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("sizes", "window", "strides", "channels", "dtype"),
    [
        ((9, 13), (7, 7), (1, 1), 16, DType.f16),
        ((11, 10), (5, 5), (2, 2), 12, DType.bf16),
        ((37,), (4,), (1,), 5, DType.f32),
        ((4, 5, 7), (3, 2, 3), (2, 1, 2), 6, DType.f32),
    ],
)
def test_a_depthwise_layer_slides_along_lines(sizes, window, strides, channels, dtype):
    g = Sketch(dtype)
    values = g.draw((3, *sizes, channels))
    values.flat[0], values.flat[-1] = (
        np.inf,
        np.nan,
    )  # which the padding beside them must not repeat
    (x, x64), (w, w64) = g.given(values), g.weight(channels, *window, 1, deviation=0.2)
    attrs = {"strides": strides, "low": tuple(n // 2 for n in window), "high": (1,) * len(sizes)}
    (y,), (step,) = g.run(g.conv(x, w, groups=channels, **attrs))
    assert_close(y, grouped(x64, w64, channels, **attrs), ROUNDING[dtype])
    assert step.kernels[0].startswith("kiln_depthwise")


@pytest.mark.parametrize(
    ("target", "width", "variant"),
    [
        ("metal", 20, "direct"),
        ("metal", 24, "implicit_gemm"),
        ("metal", 32, "stock"),
        ("cuda", 20, "stock"),
    ],
)
def test_groups_whose_windows_mlx_would_store_are_generated(target, width, variant):
    g = Sketch(DType.f16)
    x, w = g.input(8, 56, 56, 3 * width)[0], g.weight(3 * width, 3, 3, width)[0]
    (step,) = kiln.compile(g.graph(g.conv(x, w, groups=3, **support.SAME)), target).plan().steps
    assert step.variant == variant


def test_wide_groups():
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(3, 5, 7, 48), g.weight(48, 3, 3, 24)
    (y,), _ = g.run(g.conv(x, w, groups=2, **support.SAME), prefer={"conv": "direct"})
    assert_close(y, grouped(x64, w64, 2, **support.SAME), ROUNDING[DType.f16])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("sizes", "window", "groups", "inputs", "outputs", "attrs", "dtype"),
    [
        ((9, 8), (3, 3), 4, 8, 8, support.SAME, DType.f16),
        ((9, 8), (3, 3), 3, 24, 24, {"strides": (2, 1), "dilations": (1, 2)}, DType.bf16),
        ((70,), (5,), 2, 16, 48, {"low": (2,), "high": (1,)}, DType.f16),
        ((5, 7), (1, 1), 3, 40, 40, {}, DType.f32),
        ((3, 4, 5), (3, 3, 3), 2, 8, 192, SAME_3D, DType.f16),
        ((3, 5), (3, 3), 2, 352, 16, support.SAME, DType.f16),
    ],
    ids=str,
)
def test_groups_on_the_matrix_tile(any_tile, sizes, window, groups, inputs, outputs, attrs, dtype):
    g = Sketch(dtype)
    values = g.draw((2, *sizes, groups * inputs))
    values.flat[inputs] = np.nan  # which must stay in the second group
    (x, x64), (bias, bias64) = g.given(values), g.weight(groups * outputs)
    w, w64 = g.weight(groups * outputs, *window, inputs, deviation=0.2)
    y = g.emit("abs", g.emit("add", g.conv(x, w, groups=groups, **attrs), bias))
    (y,), (step,) = g.run(y, prefer=ON_THE_TILE, thresholds={"conv.wave_results": 2**20})
    assert_close(y, abs(grouped(x64, w64, groups, **attrs) + bias64), ROUNDING[dtype])
    assert step.variant == "implicit_gemm"


def test_groups_on_the_tile_gather_an_upsampled_concat_and_their_moments(any_tile):
    g = Sketch(DType.f16)
    parts, parts64 = zip(*(g.input(2, 3, 4, n) for n in (8, 24)), strict=True)
    x = g.emit("upsample", g.emit("concat", *parts, axis=3), factors=(1, 2, 2, 1))
    expected = np.concatenate(parts64, 3).repeat(2, 1).repeat(2, 2)
    for _ in range(2):
        w, w64 = g.weight(32, 3, 3, 16, deviation=0.1)
        x = g.conv(x, w, groups=2, **support.SAME)
        expected = grouped(expected, w64, 2, **support.SAME)
    affine, affine64 = g.weight(32)
    y = g.emit("group_norm", x, affine, affine, groups=8, eps=1e-5)
    (y,), steps = g.run(y, prefer=ON_THE_TILE, thresholds=support.TWO_PASS)
    assert_close(y, support.group_norm(expected, affine64, affine64, 8, 1e-5), 3e-3)
    assert steps[-1].variant == "given_moments"
