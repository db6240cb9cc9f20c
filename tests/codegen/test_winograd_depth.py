"""Winograd's transform along a volume's depth, against float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.codegen.test_winograd import layer, rms_error
from tests.runtime.networks import Network
from tests.support import TWO_PASS, Sketch, assert_close

DEEP, SHALLOW = "fused_winograd_deep", "fused_winograd_shallow"
RMS = {
    DEEP: {DType.f32: 5e-6, DType.f16: 4.5e-3, DType.bf16: 6e-3},
    SHALLOW: {DType.f32: 5e-6, DType.f16: 2.5e-3, DType.bf16: 6e-3},
}
PADDED = dict.fromkeys(("low", "high"), (1, 1, 1))
variants = pytest.mark.parametrize("variant", RMS)


def run(g, y, variant, thresholds=(), **options):
    thresholds = {**TWO_PASS, "conv.float16_depth_points": 6, **dict(thresholds)}
    (result,), steps = g.run(y, prefer={"conv": variant}, thresholds=thresholds, **options)
    assert {step.variant for step in steps if step.op == "conv"} == {variant}
    return result, steps


@variants
@pytest.mark.parametrize("dtype", RMS[DEEP], ids=str)
def test_the_error_of_one_layer(variant, dtype):
    g, y, expected = layer(dtype, (8, 8, 8))
    assert rms_error(run(g, y, variant)[0], expected) < RMS[variant][dtype]


@pytest.mark.parametrize(
    ("dtype", "deviation", "gain"),
    [(DType.f16, 12000, 1), (DType.f16, 0.01, 1), (DType.f16, 1e-3, 1), (DType.bf16, 1e25, 1e5)],
)
def test_float16_scratch_takes_any_range(dtype, deviation, gain):
    g, y, expected = layer(dtype, (8, 8, 8), deviation, gain)
    assert rms_error(run(g, y, DEEP)[0], expected) < RMS[DEEP][dtype]


@pytest.mark.parametrize("kept", [2**30, 0])
@pytest.mark.parametrize("signs", [(1, -1, -1, 1, 1, -1), (1, 1, -1, -1, 1, 1), (1,) * 6])
def test_the_worst_case_for_the_transform_and_the_product_stays_finite(signs, kept):
    g, cube = Sketch(), np.einsum("i,j,k->ijk", *[signs] * 3)
    x, x64 = g.given(np.float32(65504 * cube[None, ..., None] * np.ones(16)))
    weights = np.full((8, 3, 3, 3, 16), 65504.0)
    y = g.conv(x, g.constant(weights, DType.f32))
    result, _ = run(g, y, DEEP, {"conv.resident_bytes": kept}, precision="mixed")
    largest = support.conv(np.abs(x64), weights).max()  # before the signs cancel
    np.testing.assert_allclose(result, support.conv(x64, weights), rtol=0, atol=1e-2 * largest)


@variants
@pytest.mark.parametrize(
    ("precision", "dtype", "decades", "tolerance"),
    [
        ("source", DType.f32, 12, 1e-6),
        ("bfloat16", DType.bf16, 12, 4e-3),
        ("mixed", DType.f16, 3, 4e-3),
    ],
)
def test_an_error_is_bounded_by_its_own_tile(variant, precision, dtype, decades, tolerance):
    g, sizes = Sketch(), (14, 11, 6)
    channels, planes = (10 ** g.random.uniform(-n, n, 24) for n in (decades, decades / 3))
    x = g.draw((2, *sizes, 24)) * channels * planes[:14, None, None, None]
    for image in x:
        image[tuple(g.random.integers(sizes))][g.random.integers(24)] *= 100**decades
    weight = g.draw((8, 3, 3, 3, 24), deviation=0.02) / channels
    x = x.clip(-(largest := 1e4 if dtype is DType.f16 else 1e30), largest)
    x, weight = (values.astype(dtype.numpy).astype(np.float32) for values in (x, weight))
    y = g.conv(g.given(x)[0], g.constant(weight, DType.f32), **PADDED)
    result, _ = run(g, y, variant, precision=precision)
    x, weight = x.astype(float), weight.astype(float)
    nearby = np.pad(np.abs(x), [(0, 0), *[(4, 4)] * 3, (0, 0)])
    for axis in (1, 2, 3):
        nearby = sliding_window_view(nearby, 9, axis).max(-1)
    bounds = nearby @ np.abs(weight).sum((1, 2, 3)).T
    assert (np.abs(result - support.conv(x, weight, **PADDED)) / bounds).max() < tolerance


@pytest.mark.slow
@variants
@pytest.mark.parametrize("outlier", [1e20, np.inf])
def test_an_outlier_changes_no_bit_in_later_tiles(variant, outlier):
    g, y, _ = layer(DType.bf16, (9, 5, 4), channels=70)
    before, _ = run(g, y, variant)
    g.arrays["x0"][0, 0, 0, 0, -1] = outlier
    after, _ = run(g, y, variant)
    assert not np.abs(after).max() < 1e17
    assert np.array_equal(after[:, 4:], before[:, 4:])


@variants
def test_prologues_epilogues_and_moments(variant):
    net = Network()
    y, expected = net.activate(net.residual(net.convolve(net.sloped_input(7, 5, 6))))
    result, steps = run(net, y, variant)
    assert_close(result, expected, 2e-5)
    assert {x.variant for x in steps if x.op != "conv"} == {"given_moments"}


@pytest.mark.slow
def test_an_upsampled_volume_is_never_stored():
    net = Network()
    y, expected = net.doubled(net.input(2, 4, 4, 6, 8))
    result, (step,) = run(net, y, SHALLOW)
    assert_close(result, expected, 1e-5)
    assert "by phases" in step.reason


@pytest.mark.parametrize(("variant", "taps"), [(DEEP, (3, 5)), (SHALLOW, (2, 3))])
@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_any_window_padding_and_size(variant, taps, data):
    def each(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(3))

    g = Sketch(data.draw(st.sampled_from(list(RMS[variant]))))
    window = (data.draw(st.integers(*taps)), *each(2, 5)[1:])
    pads = {"low": each(0, 3), "high": each(0, 3)}
    sizes = (n + more for n, more in zip(window, each(1, 6), strict=True))
    batch, channels, outputs = (data.draw(st.integers(1, n)) for n in (2, 70, 70))
    (x, x64), (w, w64) = g.input(batch, *sizes, channels), g.weight(outputs, *window, channels)
    sizes = {"conv.resident_bytes": 0, "conv.transient_bytes": 72 * channels * outputs}
    thresholds = {name: data.draw(st.sampled_from([2**30, n])) for name, n in sizes.items()}
    result, _ = run(g, g.conv(x, w, **pads), variant, thresholds)
    assert_close(result, support.conv(x64, w64, **pads), 5 * RMS[variant][g.dtype])


@pytest.mark.parametrize(
    ("frames", "dtype", "variant", "multiplies"),
    [
        (1, DType.bf16, "fused_winograd", 6.75),
        (2, DType.bf16, SHALLOW, 4.5),
        (4, DType.bf16, DEEP, 3.375),
        (16, DType.f32, DEEP, 3.375),
        (16, DType.f16, SHALLOW, 4.5),
    ],
)
def test_the_transform_suits_the_frames_and_the_precision(frames, dtype, variant, multiplies):
    g = Sketch(dtype)
    x, weight = g.input(1, frames + 2, 48, 48, 192)[0], g.weight(192, 3, 3, 3, 192)[0]
    y = g.conv(x, weight, low=(0, 1, 1), high=(0, 1, 1))
    (step,) = kiln.compile(g.graph(y), "metal").plan().steps
    assert (step.variant, step.flops) == (variant, 2 * multiplies * y.size * 192)


def test_beside_volumes_an_upsampler_keeps_more_of_float16s_digits():
    errors = []
    for has_volume in (False, True):
        net = Network(DType.f16)
        y, expected = net.doubled(net.input(2, 8, 8, 32))
        volume = [net.convolve(net.input(1, 2, 2, 2, 2), taps=1)[0]] * has_volume
        (result, *_), _ = net.run(y, *volume, prefer={"conv": "fused_winograd"})
        errors.append(rms_error(result, expected))
    assert errors[1] < min(6e-4, errors[0] / 2)


@pytest.mark.parametrize(
    ("widest", "variant"), [(63, "fused_winograd"), (64, "fused_winograd_precise")]
)
def test_the_coarsest_layers_of_a_clip_take_fewer_points_in_float16(widest, variant):
    g = Sketch(DType.f16)
    fine = g.conv(g.input(1, 16, 256, widest, 32)[0], g.weight(32, 3, 3, 3, 32)[0], **PADDED)
    cheap = g.conv(g.input(1, 3, 3, 512, 2)[0], g.weight(2, 3, 3, 3, 2)[0], **PADDED)
    y = g.conv(g.input(1, 1, 256, 8, 256)[0], g.weight(256, 3, 3, 3, 256)[0], **PADDED)
    linear = g.conv(g.input(3, 8)[0], g.weight(8, 8)[0])
    plan = kiln.compile(g.graph(y, fine, cheap, linear), "metal", chip="M4 Max").plan()
    assert {x.variant for x in plan.steps if x.results[0].endswith(",8,256]")} == {variant}


@pytest.mark.parametrize("sizes", [(5, 8, 7), (9, 6), (9,)], ids=str)
def test_four_points_a_side_have_under_half_the_error(sizes):
    g, y, expected = layer(DType.f16, sizes)
    result, _ = run(g, y, "fused_winograd_precise", {"conv.float16_wide_columns": 64})
    assert rms_error(result, expected) < 8e-4
