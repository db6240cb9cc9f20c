"""The convolutions that take a prologue, against float64 NumPy."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.simulator import Simulator
from mlx_kiln.ir import DType
from tests import support
from tests.runtime.networks import Network, decoder, unet
from tests.support import SAME, TWO_PASS, Sketch, assert_close

RMS = {DType.f32: 5e-6, DType.f16: 2e-3, DType.bf16: 6e-3}
EVERYWHERE = {"conv.winograd_channels": 0, "conv.winograd_positions": 0, **TWO_PASS}
NO_WORKSPACE = {"memory.workspace_bytes": 0}
"""On CUDA it would dwarf these graphs."""
variants = pytest.mark.parametrize("variant", ["fused_winograd", "halo"])
dtypes = pytest.mark.parametrize("dtype", RMS, ids=str)


def rms_error(result, expected):
    return np.sqrt(np.mean(np.square(result - expected)) / np.mean(np.square(expected)))


def run(g, y, variant="fused_winograd", **options):
    (result,), steps = g.run(y, prefer={"conv": variant}, thresholds=TWO_PASS, **options)
    assert {step.variant for step in steps if step.op == "conv"} == {variant}
    return result, steps


def layer(dtype, sizes=(16, 16), deviation=1.0, gain=1.0, channels=64):
    g, pads = Sketch(dtype), dict.fromkeys(("low", "high"), (1,) * len(sizes))
    x, x64 = g.input(1, *sizes, channels, deviation=deviation)
    window = (3,) * len(sizes)
    w, w64 = g.weight(32, *window, channels, deviation=gain / np.sqrt(channels * np.prod(window)))
    return g, g.conv(x, w, **pads), support.conv(x64, w64, **pads)


@dtypes
@pytest.mark.parametrize("sizes", [(64,), (16, 16), (5, 8, 8)], ids=str)
def test_the_error_of_one_layer(dtype, sizes):
    g, y, expected = layer(dtype, sizes)
    assert rms_error(run(g, y)[0], expected) < RMS[dtype]


@pytest.mark.parametrize(
    ("dtype", "deviation", "gain"),
    [
        (DType.f16, 300, 1),
        (DType.f16, 12000, 1),
        (DType.f16, 1e-3, 1),
        (DType.f16, 1e-2, 1e4),
        (DType.bf16, 1e25, 1e5),
        (DType.bf16, 1e-20, 1e-10),
    ],
)
def test_float16_scratch_takes_any_range(dtype, deviation, gain):
    g, y, expected = layer(dtype, deviation=deviation, gain=gain)
    assert rms_error(run(g, y)[0], expected) < RMS[dtype]


def test_the_worst_case_for_the_transform_and_the_product_stays_finite():
    g, signs = Sketch(), np.array([1, -1, -1, 1, 1, -1])
    x, x64 = g.given(np.float32(65504 * np.outer(signs, signs)[None, ..., None] * np.ones(64)))
    weights = np.full((8, 3, 3, 64), 65504.0)
    y = g.conv(x, g.constant(weights, DType.f32))
    largest = support.conv(np.abs(x64), weights).max()  # before the signs cancel
    result, _ = run(g, y, precision="mixed")
    np.testing.assert_allclose(result, support.conv(x64, weights), rtol=0, atol=1e-2 * largest)


def within_tiles(x, weight):
    """For each result of a 3-wide window, the most that the inputs of its tile could add up to."""
    reaches = [1] * (x.ndim - 4) + [4] * min(2, x.ndim - 2)
    padded = np.pad(np.abs(x), [(0, 0), *((n, n) for n in reaches), (0, 0)])
    for axis, reach in enumerate(reaches, 1):
        padded = sliding_window_view(padded, 2 * reach + 1, axis).max(-1)
    return padded @ np.abs(weight).reshape(len(weight), -1, x.shape[-1]).sum(1).T


@pytest.mark.parametrize(
    ("precision", "dtype", "decades", "tolerance"),
    [
        ("source", DType.f32, 12, 1e-6),
        ("bfloat16", DType.bf16, 12, 4e-3),
        ("mixed", DType.f16, 3, 4e-3),
        ("float16", DType.f16, 2, 4e-3),
    ],
)
@pytest.mark.parametrize("sizes", [(50,), (22, 23), (9, 11, 6)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_an_error_is_bounded_by_its_own_tile(precision, dtype, decades, tolerance, sizes, seed):
    g, rank = Sketch(seed=seed), len(sizes)

    def spread(*shape, share=1):
        return 10 ** g.random.uniform(-decades * share, decades * share, shape)

    channels = spread(24)
    x = g.draw((2, *sizes, 24)) * channels * spread(2, *(1,) * rank, 1, share=0.3)
    for image in x:
        image[tuple(g.random.integers(sizes))][g.random.integers(24)] *= 100**decades
    weight = g.draw((8, *(3,) * rank, 24), deviation=0.02) / channels
    largest = 1e4 if dtype is DType.f16 else 1e30
    x = x.clip(-largest, largest)
    if precision == "float16":  # whose results must fit too
        x = x.clip(-largest * channels, largest * channels)
    x, weight = (values.astype(dtype.numpy).astype(np.float32) for values in (x, weight))
    pads = dict.fromkeys(("low", "high"), (1,) * rank)
    y = g.conv(g.given(x)[0], g.constant(weight, DType.f32), **pads)
    result, _ = run(g, y, precision=precision)
    x, weight = x.astype(float), weight.astype(float)
    error = np.abs(result - support.conv(x, weight, **pads))
    assert (error / within_tiles(x, weight)).max() < tolerance


@pytest.mark.parametrize("channels", [5, 48, 600])
@pytest.mark.parametrize("sizes", [(10, 18), (8, 5, 4)], ids=str)
def test_an_outlier_changes_no_bit_outside_its_tiles(sizes, channels):
    g, y, _ = layer(DType.bf16, sizes, channels=channels)
    before, _ = run(g, y)
    g.arrays["x0"][(0,) * (len(sizes) + 1)][-1] = 1e20
    after, _ = run(g, y)
    assert np.abs(after).max() > 1e17
    assert np.array_equal(after[:, 4:], before[:, 4:])


@pytest.mark.parametrize("kept", [2**30, 0])
def test_channels_of_uneven_sizes_are_balanced_against_their_weights(kept):
    g, sizes = Sketch(DType.bf16), np.geomspace(1e-9, 1e9, 32)
    x, x64 = g.given(g.draw((1, 12, 12, 32), deviation=sizes))
    w, w64 = g.weight(16, 3, 3, 32, deviation=1 / sizes)
    options = {"prefer": {"conv": "fused_winograd"}, "thresholds": {"conv.resident_bytes": kept}}
    (result,), _ = g.run(g.conv(x, w, **SAME), **options)
    assert rms_error(result, support.conv(x64, w64, **SAME)) < RMS[DType.bf16]


def test_a_norm_whose_variance_is_far_below_its_epsilon():
    g = Sketch(DType.bf16)
    (x, x64), (w, w64) = g.input(1, 16, 16, 16, deviation=1e-12), g.weight(8, 3, 3, 16)
    gain, shift = (g.constant(np.full(16, value), DType.bf16) for value in (1, 0))
    y = g.conv(g.emit("group_norm", x, gain, shift, groups=2, eps=1e-5), w, **SAME)
    expected = support.conv(support.group_norm(x64, 1, 0, 2, 1e-5), w64, **SAME)
    assert rms_error(run(g, y)[0], expected) < RMS[DType.bf16]


@pytest.mark.parametrize("variant", ["fused_winograd", "halo", "implicit_gemm"])
def test_moments_overflow_no_sooner_than_two_passes_would(variant):
    g = Sketch()
    image = g.draw((1, 12, 12, 16))
    image[0, 0, 0, 0] = 1.5e19  # its square just fits, and it opens a thread's run of values
    weight = np.zeros((16, 3, 3, 16))
    weight[:, 1, 1] = np.eye(16)
    (x, x64), ones = g.given(image), g.constant(np.ones(16), DType.f32)
    y = g.conv(x, g.constant(weight, DType.f32), **SAME)
    result, steps = run(g, g.emit("group_norm", y, ones, ones, groups=2, eps=1e-5), variant)
    assert steps[-1].variant == "given_moments"
    assert_close(result, support.group_norm(x64, 1, 1, 2, 1e-5), 1e-4)


def test_one_image_of_a_batch_does_not_disturb_another():
    g = Sketch(DType.bf16)
    images = g.draw((3, 8, 8, 16), deviation=np.reshape([1e-12, 1e12, 1], (3, 1, 1, 1)))
    images[2, 0, 0, 0] = np.inf
    (x, x64), (w, w64) = g.given(images), g.weight(8, 3, 3, 16)
    result, _ = run(g, g.conv(x, w, **SAME))
    with np.errstate(invalid="ignore"):
        expected = support.conv(x64, w64, **SAME)
    assert not np.isfinite(result[2, 0, 0]).any()
    for part in (0, 1, np.s_[2, 4:]):
        assert rms_error(result[part], expected[part]) < RMS[DType.bf16]


@variants
@dtypes
@pytest.mark.parametrize("sizes", [(9, 11), (4, 5, 6)], ids=str)
def test_a_normalised_tensor_is_never_stored(variant, dtype, sizes):
    net = Network(dtype)
    y, expected = net.residual(net.convolve(net.sloped_input(*sizes)))
    result, steps = run(net, y, variant)
    assert rms_error(result, expected) < 2 * RMS[dtype]
    assert [(x.op, x.launches) for x in steps if x.op != "conv"] == [("norm_factors", 1)] * 2
    assert all({"normalise", "silu"} <= {*x.ops} for x in steps[2::2])


def test_one_outlier_through_a_norm_stays_finite():
    net = Network(DType.f16)
    image = np.zeros((1, 64, 64, 4), np.float16)
    image[0, 9, 9, 0] = 60000
    (x, x64), (w, w64) = net.given(image), net.weight(8, 3, 3, 4, deviation=0.1)
    gain = net.constant(np.full(4, 255.0), DType.f32)
    y = net.conv(net.emit("group_norm", x, gain, gain, groups=1, eps=1e-5), w, **SAME)
    expected = support.conv(support.group_norm(x64, 255, 255, 1, 1e-5), w64, **SAME)
    assert_close(run(net, y)[0], expected, 1e-2)


@variants
@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
def test_padding_of_any_mode_follows_the_prologue(variant, mode):
    net = Network()
    x, x64 = net.activate(net.beside(net.input(2, 7, 6, 4), net.input(2, 7, 6, 2)))
    fill, (w, w64) = 0.5 * (mode == "constant"), net.weight(5, 3, 3, 6)
    padded = net.emit("pad", x, low=(0, 1, 2, 0), high=(0, 2, 1, 0), mode=mode, fill=fill)
    extra = {"constant_values": fill} if fill else {}
    expected = support.conv(np.pad(x64, [(0, 0), (1, 2), (2, 1), (0, 0)], mode, **extra), w64)
    result, steps = run(net, net.conv(padded, w), variant)
    assert_close(result, expected, 1e-5)
    assert [step.op for step in steps] == ["norm_factors", "conv"]


@dtypes
@pytest.mark.parametrize("sizes", [(7, 9), (3, 4, 6)], ids=str)
def test_an_upsampled_image_is_never_stored(dtype, sizes):
    net = Network(dtype)
    y, expected = net.activate(net.doubled(net.input(2, *sizes, 8)))
    result, steps = run(net, y)
    assert rms_error(result, expected) < 2 * RMS[dtype]
    assert [step.variant for step in steps] == ["fused_winograd", "given_moments"]
    assert "by phases" in steps[0].reason


@variants
@settings(max_examples=20 * settings().max_examples)
@given(data=st.data())
def test_any_window_padding_and_size(variant, data):
    def each(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    rank = data.draw(st.integers(2 if variant == "halo" else 1, 3))
    g = Sketch(data.draw(st.sampled_from(list(RMS))))
    window = (*each(1, 5)[:-1], data.draw(st.integers(2, 5)))
    pads = {"low": each(0, 4), "high": each(0, 4)}
    sizes = (taps + more for taps, more in zip(window, each(0, 17 // rank + 3), strict=True))
    batch, channels, outputs = (data.draw(st.integers(1, n)) for n in (2, 40, 40))
    (x, x64), (w, w64) = g.input(batch, *sizes, channels), g.weight(outputs, *window, channels)
    result, _ = run(g, g.conv(x, w, **pads), variant)
    assert_close(result, support.conv(x64, w64, **pads), 5 * RMS[g.dtype])


@pytest.mark.parametrize("graph_of", [lambda: decoder(48, 24), lambda: unet(16, 6, 7)])
def test_bands_bound_the_scratch_and_keep_the_result(graph_of):
    graph, arrays, expected = graph_of()
    whole, banded = (
        {"kernels": "generated", "thresholds": EVERYWHERE | band}
        for band in ({}, {"conv.band_bytes": 2**17})
    )
    assert_close(kiln.compile(graph, **banded)(**arrays), expected, 2e-5)
    # On a GPU, pages and queued work outweigh tensors of this size.
    peaks = [kiln.compile(graph, "host", **x).plan().peak_bytes for x in (banded, whole)]
    assert peaks[0] < 0.7 * peaks[1]


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
def test_under_a_limit_the_weights_are_transformed_at_each_call(dtype):
    net = Network(dtype)
    pair = net.input(1, 8, 8, 64)
    for _ in range(6):
        pair = net.convolve(pair, 64)
    options = {
        "kernels": "generated",
        "thresholds": EVERYWHERE | NO_WORKSPACE | {"memory.window_bytes": 0},
    }
    roomy = kiln.compile(net.graph(pair[0]), **options).plan()
    lean = kiln.compile(net.graph(pair[0]), memory_limit=roomy.peak_bytes * 3 // 4, **options)
    assert rms_error(support.as_float64(lean(**net.arrays)), pair[1]) < 3 * RMS[dtype]
    assert lean.plan().weight_bytes < 0.3 * roomy.weight_bytes


def test_first_use_checks_and_gradients_cover_it(untried):
    graph, arrays, expected = decoder(20, 20, dtype=DType.f16)
    ours, stock = (
        kiln.compile(graph, kernels=kernels, thresholds=EVERYWHERE)
        for kernels in ("generated", "stock")
    )
    assert_close(ours(**arrays), expected, 1e-2)
    assert any("winograd_input" in key for key in untried)
    x = mx.array(arrays["x0"])
    gradients = (mx.grad(lambda x, run=run: mx.square(run(x)).mean())(x) for run in (ours, stock))
    assert_close(*gradients, 2e-2)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "mixed"])
def test_wide_layers_on_metal_leave_nothing_to_mlxs_convolution(precision):
    net = Network()
    y = net.conv(net.activate(net.input(1, 64, 64, 128))[0], net.weight(128, 3, 3, 128)[0], **SAME)
    steps = kiln.compile(net.graph(y), "metal", precision).plan().steps
    assert [x.variant for x in steps if x.op == "conv"] == ["fused_winograd"]


@pytest.mark.parametrize("gain", [1e-7, 1 / 16, 1e3])
def test_a_norms_affine_may_have_any_size(gain):
    g = Sketch(DType.bf16)
    (x, x64), (w, w64) = g.input(1, 16, 16, 16), g.weight(8, 3, 3, 16)
    affine, affine64 = g.weight(16, mean=gain, deviation=gain / 10)
    y = g.conv(g.emit("group_norm", x, affine, affine, groups=16, eps=1e-5), w, **SAME)
    expected = support.conv(support.group_norm(x64, affine64, affine64, 16, 1e-5), w64, **SAME)
    assert rms_error(run(g, y)[0], expected) < RMS[DType.bf16]


@pytest.mark.parametrize("dtype", [DType.f32, DType.bf16], ids=str)
def test_a_few_large_planes_multiply_no_row_that_gives_no_result(dtype):
    g = Sketch(dtype)
    ranges = np.reshape([1, 1e4, 1, 1e-6, 1], (5, 1, 1, 1))  # so that products are made again
    (x, x64), (w, w64) = g.input(2, 5, 64, 64, 2, deviation=ranges), g.weight(2, 3, 3, 3, 2)
    pads = dict.fromkeys(("low", "high"), (0, 1, 1))
    result, _ = run(g, y := g.conv(x, w, **pads))
    for plane, expected in enumerate(support.conv(x64, w64, **pads).swapaxes(0, 1)):
        assert rms_error(result[:, plane], expected) < RMS[dtype]
    on_metal = kiln.compile(g.graph(y), "metal")
    on_metal._runner.setup.experience.pinned["conv"] = "fused_winograd"
    assert sum(step.flops for step in on_metal.plan().steps) == 2 * 6.75 * y.size * 2


@pytest.mark.parametrize("overlaps", [True, False])
def test_products_in_chunks_that_divide_no_tile_evenly(overlaps, monkeypatch):
    monkeypatch.setattr(Simulator, "multiplies_overlapping_rows", overlaps)
    g, y, expected = layer(DType.f16, (2, 92, 92) if overlaps else (5, 9, 10), channels=4)
    thresholds = {"conv.reread_bytes": 4000 if overlaps else 150}
    (result,), _ = g.run(y, prefer={"conv": "fused_winograd"}, thresholds=thresholds)
    assert rms_error(result, expected) < RMS[DType.f16]
