"""Linear layers and one-tap convolutions on generated kernels, and how a tile stages operands."""

import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.codegen.kernels.conv import implicit_gemm
from mlx_kiln.ir import DType
from tests import support
from tests.support import KERNELS, ROUNDING, SAME, Sketch, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")
on_hopper = pytest.mark.skipif(
    not Nvidia.under({}).chip.has_tensor_tile, reason="this GPU has no tile"
)


def mlp(rows, depth, outputs, dtype=DType.f16, special=False):
    g = Sketch(dtype)
    values = g.draw((*rows, depth))
    if special:
        values.reshape(-1, depth)[[0, -1], [1, -1]] = np.inf, np.nan
    (x, x64), (w, w64) = g.given(values), g.weight(depth, outputs, deviation=depth**-0.5)
    bias, bias64 = g.weight(outputs)
    y = g.emit("abs", g.emit("add", g.emit("matmul", x, w), bias))
    return g, y, lambda: abs(x64 @ w64 + bias64)


@pytest.mark.parametrize(
    ("rows", "depth", "outputs", "dtype", "variant"),
    [
        ((3, 37), 40, 24, DType.f16, "implicit_gemm"),
        ((71,), 7, 67, DType.f32, "implicit_gemm"),
        ((2, 5, 9), 38, 10, DType.bf16, "implicit_gemm"),
        ((5,), 1000, 6, DType.f16, "few_rows"),
        ((1, 3), 3, 300, DType.f32, "few_rows"),
        ((9,), 38, 10, DType.bf16, "few_rows"),
    ],
)
def test_a_linear_layer_takes_its_epilogue(rows, depth, outputs, dtype, variant):
    g, y, expected = mlp(rows, depth, outputs, dtype, special=True)
    (result,), (step,) = g.run(y, kernels=KERNELS)
    assert_close(result, expected(), ROUNDING[dtype])
    assert (step.op, step.variant, step.launches) == ("matmul", variant, 1)


def test_a_bias_operand_and_a_reshaped_residual(untried):
    g = Sketch()
    (x, x64), (residual, residual64) = g.input(90, 12), g.input(2, 45, 8)
    (w, w64), (bias, bias64) = g.weight(12, 8), g.weight(8)
    y = g.emit("add", g.reshape(g.emit("matmul", x, w, bias), (2, 45, 8)), residual)
    (result,), (step,) = g.run(y, kernels=KERNELS)
    assert_close(result, (x64 @ w64 + bias64).reshape(2, 45, 8) + residual64, 1e-5)
    assert (step.variant, list(untried.values())) == ("implicit_gemm", [b""])


def variants(g, y, target):
    return [x.variant for x in kiln.compile(g.graph(y), target).plan().steps if x.launches]


@pytest.mark.parametrize(
    ("target", "deep", "rows"),
    [
        ("metal", ((2048,), 2048, 512), 8192),
        # There a shorter product is generated, to save the host's time.
        pytest.param("cuda", ((8192,), 4608, 1152), 2**17, marks=on_hopper),
    ],
)
def test_long_sums_and_chains_that_a_norm_takes_stay_with_mlx(target, deep, rows):
    assert variants(*mlp((8192,), 128, 512)[:2], target) == ["implicit_gemm"]
    assert variants(*mlp(*deep)[:2], target) == ["stock", "fused"]
    g, y, _ = mlp((rows,), 128, 512)
    normal = g.emit("rms_norm", y, g.weight(512)[0], eps=1e-5)
    assert variants(g, normal, target) == ["stock", "fused"]


@on_hopper
@pytest.mark.parametrize(
    ("target", "rows", "variant"),
    [("cuda", 256, "implicit_gemm"), ("cuda", 16384, "stock"), ("metal", 256, "stock")],
)
def test_a_bare_product_is_generated_only_where_the_host_would_hold_it_up(target, rows, variant):
    g = Sketch(DType.f16)
    y = g.emit("matmul", g.input(2, rows, 1280)[0], g.weight(1280, 1280)[0])
    assert variants(g, y, target) == [variant]


@pytest.mark.parametrize(
    ("target", "rows"),
    [("metal", (200,)), *(pytest.param("cuda", x, marks=on_hopper) for x in ((200,), (2, 2**17)))],
)
def test_products_that_share_a_weight_store_it_once(target, rows):
    g = Sketch(DType.f16)
    w, _ = g.weight(128, 256)
    short, other = (g.emit("matmul", g.input(*x, 128)[0], w) for x in ((2, 100), rows))
    graph = g.graph(g.emit("gelu", short), g.emit("gelu", other) if other.rank == 2 else other)
    assert kiln.compile(graph, target).plan().weight_bytes == w.type.nbytes


@pytest.mark.parametrize(("dtype", "stride"), [(DType.f16, 1), (DType.f32, 2)], ids=str)
def test_a_one_tap_convolution_takes_a_prologue_on_a_concat(dtype, stride):
    g = Sketch(dtype)
    parts, parts64 = zip(*(g.input(2, 7, 9, n) for n in (16, 8, 16)), strict=True)
    g.arrays["x2"][0, 0, 0, -1] = parts64[2][0, 0, 0, -1] = np.inf  # which a spare lane reads too
    (scale, scale64), (w, w64) = g.weight(40), g.weight(20, 1, 1, 40, deviation=0.2)
    x = g.emit("abs", g.emit("mul", g.emit("concat", *parts, axis=3), scale))
    (y,), (step,) = g.run(g.conv(x, w, strides=(stride, stride)), kernels=KERNELS)
    x64 = abs(np.concatenate(parts64, 3) * scale64)
    assert_close(y, support.conv(x64, w64, strides=(stride, stride)), ROUNDING[dtype])
    assert step.ops == ("concat", "mul", "abs", "conv")


@pytest.mark.parametrize("branches", [10, 20])
def test_the_chains_behind_a_concat_share_one_kernels_buffers(branches):
    g, parts, parts64 = Sketch(), [], []
    for _ in range(branches):
        (x, x64), (scale, scale64), (shift, shift64) = g.input(1, 3, 5, 4), g.weight(4), g.weight(4)
        parts.append(g.emit("abs", g.emit("add", g.emit("mul", x, scale), shift)))
        parts64.append(abs(x64 * scale64 + shift64))
    w, w64 = g.weight(8, 1, 1, 4 * branches)
    (y,), steps = g.run(g.conv(g.emit("concat", *parts, axis=3), w), kernels=KERNELS)
    assert_close(y, support.conv(np.concatenate(parts64, 3), w64), 1e-5)
    assert len(steps) <= branches


def test_a_prologue_that_reads_each_value_twice_plans_quickly():
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 3, 5, 8, deviation=0.2), g.weight(8, 1, 1, 8)
    for _ in range(23):
        x, x64 = g.emit("mul", x, g.emit("cos", x)), x64 * np.cos(x64)
    (y,), (_,) = g.run(g.conv(x, w))
    assert_close(y, support.conv(x64, w64), 1e-5)


@pytest.mark.parametrize(
    ("dtype", "channels", "upsamples"), [(DType.f16, 360, False), (DType.f32, 771, True)], ids=str
)
def test_a_few_tiles_share_their_long_sums(dtype, channels, upsamples):
    g = Sketch(dtype)
    (x, x64), (w, w64) = g.input(2, 3, 5, channels), g.weight(6, 3, 3, channels)
    if upsamples:
        x, x64 = g.emit("upsample", x, factors=(1, 2, 2, 1)), x64.repeat(2, 1).repeat(2, 2)
    y = g.emit("abs", g.conv(x, w, **SAME))
    options = {"prefer": {"conv": "implicit_gemm"}, "thresholds": {"conv.wave_results": 2**20}}
    (result,), (step,) = g.run(y, **options)
    assert_close(result, abs(support.conv(x64, w64, **SAME)), ROUNDING[dtype])
    assert step.launches == 2


@pytest.mark.parametrize("shape", [(2, 23, 8), (1, 7, 9, 8), (1, 3, 5, 7, 8)], ids=str)
def test_a_narrow_layer_by_blocks(monkeypatch, shape):
    """They are chosen for Hopper's tile alone, but are the same kernel on any."""
    monkeypatch.setattr(implicit_gemm, "_gains_by_width", lambda *_: True)
    g, rank = Sketch(), len(shape) - 2
    (x, x64), (w, w64), (affine, affine64) = (
        g.input(*shape),
        g.weight(8, *[3] * rank, 8),
        g.weight(8),
    )
    same = {"low": (1,) * rank, "high": (1,) * rank}
    y = g.emit(
        "group_norm", g.emit("add", g.conv(x, w, **same), x), affine, affine, groups=2, eps=1e-5
    )
    thresholds = support.TWO_PASS | {"conv.wave_results": 0}
    (result,), steps = g.run(y, prefer={"conv": "implicit_gemm"}, thresholds=thresholds)
    sums = support.conv(x64, w64, **same) + x64
    assert_close(result, support.group_norm(sums, affine64, affine64, 2, 1e-5), 1e-5)
    assert "by blocks" in steps[0].reason


@on_hopper
@pytest.mark.parametrize(
    ("inputs", "outputs", "stride", "variant", "by_blocks"),
    [
        (96, 32, 1, "tensor_halo", False),
        (64, 64, 2, "implicit_gemm", False),
        (3, 32, 2, "implicit_gemm", False),
        (3, 32, 1, "implicit_gemm", True),
    ],
)
def test_narrow_layers_and_stems_run_on_tensor_cores(inputs, outputs, stride, variant, by_blocks):
    g = Sketch(DType.f16)
    x, w = g.input(1, 256, 256, inputs)[0], g.weight(outputs, 3, 3, inputs)[0]
    y = g.emit("silu", g.conv(x, w, strides=(stride, stride), **SAME))
    (step,) = kiln.compile(g.graph(y), "cuda").plan().steps
    assert (step.variant, "by blocks" in step.reason) == (variant, by_blocks)


@pytest.mark.parametrize(("planes", "is_gathered"), [(3, True), (8, False)])
def test_a_stem_reads_a_few_planes_where_they_lie(planes, is_gathered):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(2, planes, 9, 7), g.weight(16, 3, 3, planes, deviation=0.2)
    y = g.conv(g.emit("transpose", x, perm=(0, 2, 3, 1)), w, **SAME)
    (result,), steps = g.run(y, prefer={"conv": "implicit_gemm"})
    assert ("transpose" in steps[-1].ops) == is_gathered
    expected = support.conv(x64.transpose(0, 2, 3, 1), w64, **SAME)
    assert_close(result, expected, ROUNDING[g.dtype])
