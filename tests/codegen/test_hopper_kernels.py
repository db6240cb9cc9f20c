"""The kernels that only Hopper has: on such a GPU, or else on the simulator."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.ir import DType
from tests import simulated_cuda, support
from tests.codegen.test_conv import ON_THE_TILE
from tests.support import ROUNDING, SAME, Sketch, assert_close

ON_ONE_CORE = {"conv.wave_results": 0}
"""So that each threadgroup takes several tiles."""


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    if not mx.is_available(mx.gpu):
        simulated_cuda.install(monkeypatch)
    elif not (Nvidia.is_present() and Nvidia.chip_at_hand().has_tensor_tile):
        pytest.skip("this GPU is no Hopper")


@pytest.mark.parametrize(
    ("shape", "window", "attrs"),
    [
        ((2, 32, 16, 16), (32, 3, 3), SAME),
        ((1, 19, 35, 24), (40, 3, 3), SAME),
        ((1, 3, 5, 18, 16), (16, 3, 3, 3), {"low": (2, 1, 1), "high": (0, 1, 1)}),
        ((1, 9, 9, 8), (104, 2, 3), {}),
        ((1, 7, 20, 8), (8, 5, 5), {"low": (2, 4), "high": (2, 0)}),
    ],
    ids=str,
)
def test_a_halo_with_a_residual_and_moments(shape, window, attrs):
    g = Sketch(DType.bf16 if window[0] == 16 else DType.f16)
    (x, x64), (w, w64) = g.input(*shape), g.weight(*window, shape[-1], deviation=0.1)
    conv, (affine, affine64) = g.conv(x, w, **attrs), g.weight(window[0])
    (residual, residual64), groups = g.input(*conv.shape), window[0] // shape[0]
    y = g.emit("group_norm", g.emit("add", conv, residual), affine, affine, groups=groups, eps=1e-5)
    options = {"prefer": {"conv": "tensor_halo"}, "thresholds": ON_ONE_CORE | support.TWO_PASS}
    (result,), steps = g.run(y, **options)
    sums = support.conv(x64, w64, **attrs) + residual64
    expected = support.group_norm(sums, affine64, affine64, groups, 1e-5)
    assert_close(result, expected, 2 * ROUNDING[g.dtype])
    assert [(step.variant, step.launches) for step in steps] == [
        ("tensor_halo", 1),
        ("given_moments", 2),
    ]


@pytest.mark.parametrize(("outputs", "is_gated"), [(88, False), (240, True)])
def test_a_threadgroup_takes_one_tile_after_another(outputs, is_gated):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(2, 7, 29, 72), g.weight(outputs, 1, 1, 72, deviation=0.1)
    y, expected, half = g.conv(x, w), support.conv(x64, w64), outputs // 2
    if is_gated:
        y = g.emit("mul", g.slice(y, 3, 0, half), g.emit("abs", g.slice(y, 3, half, half)))
        expected = expected[..., :half] * abs(expected[..., half:])
    residual, residual64 = g.input(*y.shape)
    y = g.emit("add", y, residual)
    (result,), (step,) = g.run(y, prefer=ON_THE_TILE, thresholds=ON_ONE_CORE)
    assert_close(result, expected + residual64, 2 * ROUNDING[g.dtype])
    assert "hopper_conv" in step.kernels[0]


def test_a_halo_of_a_view_with_a_residual_that_is_read_by_single_channels():
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 5, 9, 20), g.weight(24, 3, 3, 16, deviation=0.1)
    (other, other64), conv = g.input(1, 5, 9, 48), g.conv(g.slice(x, 3, 2, 16), w, **SAME)
    y = g.emit("add", conv, g.slice(other, 3, 1, 24, 2))
    (result,), (step,) = g.run(y, prefer={"conv": "tensor_halo"})
    expected = support.conv(x64[..., 2:18], w64, **SAME) + other64[..., 1::2]
    assert_close(result, expected, ROUNDING[g.dtype])
    assert step.variant == "tensor_halo"


@pytest.mark.skipif(not mx.is_available(mx.gpu), reason="simulated pointers all look aligned")
@pytest.mark.parametrize("variant", ["tensor_halo", "implicit_gemm"])
def test_operands_that_start_off_a_vector_boundary(variant):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 18, 17, 8), g.weight(32, 3, 3, 8, deviation=0.1)
    residual, residual64 = g.input(1, 18, 17, 32)
    for name, values in g.arrays.items():
        g.arrays[name] = mx.array(np.insert(values.ravel(), 0, 0))[1:].reshape(values.shape)
    y = g.emit("add", g.conv(x, w, **SAME), residual)
    (result,), (step,) = g.run(y, prefer={"conv": variant}, thresholds=ON_ONE_CORE)
    assert_close(result, support.conv(x64, w64, **SAME) + residual64, ROUNDING[g.dtype])
    assert step.variant == variant


@pytest.mark.parametrize(("norm", "outputs"), [("rms_norm", 24), ("l2_norm", 96)])
def test_a_halo_applies_the_next_norm(norm, outputs):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 5, 19, 8), g.weight(outputs, 3, 3, 8, deviation=0.1)
    conv, (gain, gain64) = g.conv(x, w, **SAME), g.weight(outputs)
    y = g.emit("silu", g.emit(norm, conv, gain, eps=1e-6))
    results, steps = g.run(conv, y, prefer={"conv": "tensor_halo"}, thresholds=ON_ONE_CORE)
    sums = support.conv(x64, w64, **SAME)
    squares = np.square(sums).sum(-1, keepdims=True) / (outputs if norm == "rms_norm" else 1)
    for result, expected in zip(
        results, (sums, support.silu(sums / squares**0.5 * gain64)), strict=True
    ):
        assert_close(result, expected, 2 * ROUNDING[g.dtype])
    assert [(step.variant, step.launches) for step in steps] == [("tensor_halo", 1)]


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "dtype"),
    [(70, 135, 16, 32, DType.f16), (17, 70, 160, 144, DType.bf16)],
)
def test_attention_over_windows(queries, keys, depth, width, dtype):
    g = Sketch(dtype)
    (q, q64), (k, k64) = g.input(1, queries, 2, depth), g.input(1, keys, 1, depth)
    (v, v64), entries = g.input(1, keys, 1, width), g.draw((1, 2, queries, keys))
    entries[0, 0, 3], entries[0, 1, 5, :-1] = -np.inf, -np.inf
    (mask, mask64), scale = g.given(entries), depth**-0.5
    y = g.emit("attention", q, k, v, mask, scale=scale, scores=dtype, masked_rows="zero")
    (result,), (step,) = g.run(y, prefer={"attention": "windows"})
    shares = np.exp(scale * np.einsum("bqhc,bkc->bhqk", q64, k64[:, :, 0]) + mask64)
    shares /= np.maximum(shares.sum(-1, keepdims=True), 1e-300)
    assert_close(result, np.einsum("bhqk,bkc->bqhc", shares, v64[:, :, 0]), ROUNDING[dtype])
    assert "hopper_attention" in step.kernels[0]


def test_a_halo_gathers_the_sums_of_a_norms_gradient():
    g = Sketch(DType.f16)
    (x, x64), (dz, dz64) = g.input(2, 19, 21, 32), g.input(2, 19, 21, 8)
    (w, w64), (scale, scale64) = g.weight(32, 3, 3, 8, deviation=0.1), g.weight(32)
    normal = g.emit("group_norm", x, scale, scale, groups=4, eps=1e-5)
    dy = g.emit("mul", g.conv(dz, w, **SAME), normal)
    dx = g.emit("norm_gradient", dy, x, scale, norm="group_norm", wrt="x", eps=1e-5, groups=4)
    (result,), steps = g.run(dx, prefer={"conv": "tensor_halo"}, thresholds=ON_ONE_CORE)
    leaf, affine = torch.tensor(x64, requires_grad=True), torch.tensor(scale64)
    y = torch.group_norm(leaf.movedim(-1, 1), 4, affine, affine).movedim(1, -1)
    y.backward(torch.tensor(support.conv(dz64, w64, **SAME)) * y.detach())
    assert_close(result, leaf.grad, 4 * ROUNDING[g.dtype])
    assert {"tensor_halo", "given_sums"} <= {step.variant for step in steps}
