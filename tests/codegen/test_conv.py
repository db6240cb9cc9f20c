import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import FUSED, ROUNDING, SAME, TWO_PASS, Sketch, assert_close

ON_THE_TILE = {"conv": "implicit_gemm"}
GEOMETRIES = {
    "3x3": ((2, 9, 7, 32), (64, 3, 3), SAME),
    "1x1": ((1, 5, 15, 96), (96, 1, 1), {}),
    "from 3": ((1, 8, 9, 3), (24, 3, 3), SAME),
    "from 4 to 3": ((1, 6, 6, 4), (3, 3, 3), SAME),
    "wide": ((1, 13, 11, 136), (264, 3, 3), SAME),
    "to 1": ((1, 6, 5, 16), (1, 3, 3), SAME),
    "uneven": ((1, 11, 12, 8), (16, 3, 3), {"strides": (2, 2), "high": (1, 1)}),
    "dilated": ((1, 12, 9, 8), (40, 2, 3), {"dilations": (3, 2), "strides": (1, 3), "low": (4, 0)}),
    "one pixel": ((1, 1, 1, 8), (8, 3, 3), SAME),
    "linear": ((70, 40), (24,), {}),
    "1-D": ((2, 37, 16), (8, 5), {"strides": (2,), "low": (2,), "high": (2,)}),
    "causal 3-D": ((1, 4, 5, 6, 8), (16, 3, 3, 3), {"low": (2, 1, 1), "high": (0, 1, 1)}),
}
HALF_GEOMETRIES = ["3x3", "wide", "to 1", "dilated", "linear", "causal 3-D", "from 3"]
CASES = [
    *((name, DType.f32) for name in GEOMETRIES),
    *((name, DType.f16) for name in HALF_GEOMETRIES),
    ("3x3", DType.bf16),
]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_convolution_with_bias(name, dtype):
    shape, window, attrs = GEOMETRIES[name]
    g = Sketch(dtype)
    (x, x64), (w, w64) = g.input(*shape), g.weight(*window, shape[-1], deviation=0.1)
    bias, bias64 = g.weight(window[0])
    y, unsplit = g.emit("add", g.conv(x, w, **attrs), bias), {"conv.wave_results": 0}
    (y,), steps = g.run(y, prefer=ON_THE_TILE, thresholds=unsplit)
    assert_close(y, support.conv(x64, w64, **attrs) + bias64, ROUNDING[dtype])
    assert [(step.op, step.kind, step.launches) for step in steps] == [("conv", "generated", 1)]


@pytest.mark.parametrize("wave_results", [0, support.EVERYTHING])
def test_a_deep_layer_on_the_wide_tile_and_on_the_narrow(wave_results):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 13, 11, 232), g.weight(256, 3, 3, 232, deviation=0.1)
    (y,), _ = g.run(
        g.conv(x, w, **SAME), prefer=ON_THE_TILE, thresholds={"conv.wave_results": wave_results}
    )
    assert_close(y, support.conv(x64, w64, **SAME), ROUNDING[DType.f16])


@pytest.mark.parametrize("seed", range(6))
def test_random_geometry(seed):
    g = Sketch(DType.f16 if seed % 2 else DType.f32, seed)
    rank = 1 + seed % 3

    def some(low, high):
        return tuple(map(int, g.random.integers(low, high, rank)))

    channels, outputs = map(int, g.random.choice([1, 3, 6, 8, 24, 72], 2))
    attrs = {"strides": some(1, 4), "dilations": some(1, 3), "low": some(0, 3), "high": some(0, 3)}
    (x, x64), (w, w64) = (
        g.input(2, *some(5, 10), channels),
        g.weight(outputs, *some(1, 4), channels),
    )
    (y,), _ = g.run(g.conv(x, w, **attrs))
    assert_close(y, support.conv(x64, w64, **attrs), ROUNDING[g.dtype])


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
def test_epilogue_takes_embedding_and_residual_and_keeps_an_inner_value(dtype):
    g = Sketch(dtype)
    (x, x64), (w, w64) = g.input(3, 5, 6, 16), g.weight(16, 3, 3, 16, deviation=0.1)
    embedding, embedding64 = g.input(3, 1, 1, 16)
    inner = g.emit("add", g.conv(x, w, **SAME), embedding)
    (first, second), steps = g.run(inner, g.emit("silu", g.emit("add", inner, x)))
    expected = support.conv(x64, w64, **SAME) + embedding64
    assert_close(first, expected, ROUNDING[dtype])
    assert_close(second, support.silu(expected + x64), ROUNDING[dtype])
    assert len(steps) == 1


@pytest.mark.parametrize("kernels", ["generated", "auto", "stock"])
@pytest.mark.parametrize(
    ("factors", "window", "attrs", "dtype"),
    [
        ((2, 2), (3, 3), SAME, DType.f32),
        ((2, 2), (3, 3), SAME, DType.f16),
        ((3, 1), (3, 3), {"low": (2, 0), "high": (0, 1)}, DType.f32),
        ((2, 4), (1, 1), {}, DType.f16),
        ((2, 3), (4, 3), {"strides": (3, 2), "dilations": (1, 2), **SAME}, DType.f32),
        ((1, 2, 2), (3, 3, 3), {"low": (1, 1, 1), "high": (1, 1, 1)}, DType.f16),
    ],
)
def test_upsample_is_never_a_step(factors, window, attrs, dtype, kernels):
    g = Sketch(dtype)
    x, large = g.input(2, *(3, 5, 4)[-len(factors) :], 8)
    w, w64 = g.weight(16, *window, 8, deviation=0.1)
    for axis, factor in enumerate(factors, 1):
        large = large.repeat(factor, axis)
    y = g.conv(g.emit("upsample", x, factors=(1, *factors, 1)), w, **attrs)
    (y,), steps = g.run(y, kernels=kernels)
    rounds_twice = 1 if kernels == "generated" or dtype is DType.f32 else 4
    assert_close(y, support.conv(large, w64, **attrs), ROUNDING[dtype] * rounds_twice)
    assert not [step for step in steps if "upsample" in step.ops and step.op != "conv"]
    assert len(steps) == 1 or kernels != "generated"


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_gather_reads_through_pad_concat_and_take(mode, dtype):
    g = Sketch(dtype)
    (a, a64), (b, b64) = g.input(1, 6, 5, 8), g.input(1, 4, 5, 16)
    w, w64 = g.weight(8, 3, 3, 24, deviation=0.1)
    rows = [0, 0, 1, 2, 2, 3]
    joined = g.emit("concat", a, g.emit("take", b, g.constant(rows, DType.i32), axis=1), axis=3)
    low, high = (0, 2, 1, 0), (0, 0, 3, 0)
    padded = g.emit("pad", joined, low=low, high=high, mode=mode, fill=0.5 * (mode == "constant"))
    (y,), steps = g.run(g.conv(padded, w))
    fill = {"constant_values": 0.5} if mode == "constant" else {}
    widths = list(zip(low, high, strict=True))
    expected = np.pad(np.concatenate([a64, b64[:, rows]], 3), widths, mode, **fill)
    assert_close(y, support.conv(expected, w64), ROUNDING[dtype])
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("channels", "groups", "factor", "dtype"),
    [(96, 32, 1, DType.f32), (136, 17, 1, DType.f16), (24, 4, 2, DType.f16), (6, 2, 2, DType.f32)],
)
def test_convolution_gathers_the_next_norms_moments(channels, groups, factor, dtype):
    g = Sketch(dtype)
    (x, x64), (w, w64) = g.input(2, 13, 11, 8), g.weight(channels, 3, 3, 8, deviation=0.1)
    (scale, scale64), (shift, shift64) = g.weight(channels, mean=1), g.weight(channels)
    h = g.conv(g.emit("upsample", x, factors=(1, factor, factor, 1)), w, **SAME)
    y = g.emit("group_norm", h, scale, shift, groups=groups, eps=1e-5)
    h64 = support.conv(x64.repeat(factor, 1).repeat(factor, 2), w64, **SAME)
    expected = support.group_norm(h64, scale64, shift64, groups, 1e-5)
    for thresholds, launches in ((TWO_PASS, [1, 2]), (FUSED, [1, 1])):
        (result,), steps = g.run(y, prefer=ON_THE_TILE, thresholds=thresholds)
        assert_close(result, expected, 2 * ROUNDING[dtype])
        assert [step.launches for step in steps] == launches


@pytest.mark.parametrize("kernels", ["generated", "auto", "stock"])
def test_mixed_precision_results_may_exceed_half(kernels):
    g = Sketch()
    x, x64 = g.given(np.full((1, 4, 4, 128), 100, np.float32))
    w64 = np.full((128, 3, 3, 128), 2.0)
    y = g.conv(x, g.constant(w64, DType.f32), **SAME)
    prefer = {"conv": "implicit_gemm" if kernels == "generated" else "winograd"}
    (y,), _ = g.run(y, kernels=kernels, precision="mixed", prefer=prefer)
    assert_close(y, support.conv(x64, w64, **SAME), 1e-5)


def test_an_inner_strip_has_none_of_the_padding():
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 16, 4, 8), g.weight(8, 3, 3, 8)
    padded = g.pad(x, (0, 1, 0, 0), (0, 1, 0, 0), 0.5)
    (y,), steps = g.run(g.conv(padded, w), thresholds={"launch.flops": 10_000})
    widths = [(0, 0), (1, 1), (0, 0), (0, 0)]
    assert_close(y, support.conv(np.pad(x64, widths, constant_values=0.5), w64), 1e-5)
    assert sum(step.op == "conv" for step in steps) > 2


def test_wide_indices():
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(2, 5, 6, 8), g.weight(8, 3, 3, 8)
    (y,), _ = g.run(g.conv(x, w, **SAME), thresholds={"index.narrow_elements": 0})
    assert_close(y, support.conv(x64, w64, **SAME), ROUNDING[DType.f16])


@pytest.mark.parametrize(
    ("shape", "window", "attrs"),
    [
        ((2, 7, 9, 32), (3, 3, 3), SAME),
        ((1, 4, 5, 6, 32), (1, 3, 1, 3), {"low": (2, 0, 0), "high": (0, 0, 1)}),
    ],
)
def test_few_output_channels_run_by_blocks(shape, window, attrs):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(*shape), g.weight(*window, 32, deviation=0.1)
    (y,), (step,) = g.run(g.conv(x, w, **attrs), prefer=ON_THE_TILE)
    assert_close(y, support.conv(x64, w64, **attrs), ROUNDING[DType.f16])
    assert step.reason.startswith("by blocks")


@pytest.mark.parametrize("plane_bytes", [0, 2**30])
@pytest.mark.parametrize(("taps", "low", "high"), [(3, 1, 1), (3, 2, 0), (2, 0, 3)])
def test_a_volume_reaches_winograd_by_planes(taps, low, high, plane_bytes):
    g = Sketch()
    (x, x64), (w, w64) = g.input(2, 5, 4, 3, 32), g.weight(32, taps, 3, 3, 32, deviation=0.1)
    attrs = {"low": (low, 1, 1), "high": (high, 1, 0)}
    name = "stock" if mx.cuda.is_available() else "winograd"
    sizes = {"conv.winograd_channels": 96, "conv.winograd_positions": 0}
    thresholds = {**sizes, "conv.plane_bytes": plane_bytes}
    (y,), (step,) = g.run(
        g.conv(x, w, **attrs), kernels="auto", prefer={"conv": name}, thresholds=thresholds
    )
    assert_close(y, support.conv(x64, w64, **attrs), 1e-4)
    assert step.variant == name


def test_a_tiny_scale_does_not_erase_half_weights():
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 4, 4, 8, deviation=1000), g.weight(8, 1, 1, 8, deviation=0.002)
    (y,), _ = g.run(g.emit("mul", g.conv(x, w), g.scalar(2**-14, x)))
    assert_close(y, support.conv(x64, w64) * 2**-14, ROUNDING[DType.f16])


@pytest.mark.skipif(not mx.cuda.is_available(), reason="the fault was in the tensor-core tile")
def test_warps_that_stage_only_padding_never_fault():
    g = Sketch()
    (x, _), (w, _), (v, _) = g.input(1, 16, 128, 128), g.weight(512, 3, 3, 16), g.weight(512)
    y = g.emit("add", g.conv(g.channels_last(x), w, **SAME), v)
    normal = g.emit("group_norm", y, v, v, groups=32, eps=1e-5)
    model, image = kiln.compile(g.graph(y, normal), precision="mixed"), mx.array(g.arrays["x0"])
    first, _ = model(image)
    assert all(mx.array_equal(model(image)[0], first) for _ in range(5000))


@pytest.mark.parametrize(("outputs", "taps"), [(32, 3), (16, 3), (64, 7)])
def test_the_halo_kernel_suits_an_apple_core(outputs, taps):
    g = Sketch(DType.f16)
    x, w = g.input(1, 64, 64, 64)[0], g.weight(outputs, taps, taps, 64)[0]
    model = kiln.compile(g.graph(g.conv(x, w)), "metal")
    model._runner.setup.experience.pinned.update(conv="halo")
    (stage,), _ = model._runner.planned({})
    (launch,) = stage.program.launches
    floats = int(re.search(r"threadgroup float tile\[(\d+)\]", launch.kernel.body)[1])
    assert 4 * floats <= (10 if taps == 3 else 15) * 1024
    assert 'unroll_count(1)")\n        for (int dx' in launch.kernel.body


def test_long_sums_are_split_when_an_apple_gpu_has_few_tiles():
    def launches(chip, side):
        g = Sketch(DType.f16)
        x, w = g.input(1, side, side, 2048)[0], g.weight(128, 1, 1, 2048)[0]
        model = kiln.compile(g.graph(g.conv(x, w)), "metal", kernels="generated", chip=chip)
        return sum(step.launches for step in model.plan().steps)

    assert [launches("M4 Max", 28), launches("M1", 28), launches("M4 Max", 112)] == [2, 1, 1]
