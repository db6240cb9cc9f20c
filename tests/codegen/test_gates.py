"""Gated layers, whose two halves of channels are combined in the layer's own kernel."""

import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import ROUNDING, SAME, Sketch, assert_close

ON_THE_TILE = {"conv": "implicit_gemm", "matmul": "implicit_gemm"}


def halves(g, x, x64):
    count = x.shape[-1] // 2
    return *(g.slice(x, x.rank - 1, start, count) for start in (0, count)), *np.split(x64, 2, -1)


def gated(g, x, x64):
    value, gate, value64, gate64 = halves(g, x, x64)
    return g.emit("mul", value, g.emit("silu", gate)), value64 * support.silu(gate64)


def linear(g, depth, outputs, rows=(2, 67)):
    (x, x64), (w, w64) = g.input(*rows, depth), g.weight(depth, outputs, deviation=depth**-0.5)
    bias, bias64 = g.weight(outputs)
    return g.emit("matmul", x, w, bias), x64 @ w64 + bias64


def convolution(g, channels, outputs, shape=(2, 5, 7)):
    x, x64 = g.input(*shape, channels)
    w, w64 = g.weight(outputs, 3, 3, channels, deviation=(9 * channels) ** -0.5)
    bias, bias64 = g.weight(outputs)
    return g.emit("add", g.conv(x, w, **SAME), bias), support.conv(x64, w64, **SAME) + bias64


@pytest.mark.parametrize(
    ("outputs", "dtype"),
    [(2, DType.f16), (8, DType.f16), (38, DType.f32), (80, DType.bf16), (328, DType.f16)],
    ids=str,
)
def test_a_gated_linear_layer_is_one_launch(any_tile, outputs, dtype):
    g = Sketch(dtype)
    y, expected = gated(g, *linear(g, 40, outputs))
    residual, residual64 = g.input(*y.shape)
    (result,), (step,) = g.run(g.emit("add", y, residual), prefer=ON_THE_TILE)
    assert_close(result, expected + residual64, ROUNDING[dtype])
    assert step.launches == 1


@pytest.mark.parametrize(("channels", "launches"), [(12, 1), (360, 2)], ids=["whole", "split"])
def test_a_gated_convolution(any_tile, channels, launches):
    g = Sketch(DType.f16)
    y, expected = gated(g, *convolution(g, channels, 136))
    (result,), (step,) = g.run(y, prefer=ON_THE_TILE, thresholds={"conv.wave_results": 2**20})
    assert_close(result, expected, ROUNDING[g.dtype])
    assert step.launches == launches


def test_a_branch_of_the_gate_is_stored_for_another_reader(untried):
    g = Sketch()
    sums, sums64 = linear(g, 12, 24, rows=(90,))
    first, second, first64, second64 = halves(
        g, g.reshape(sums, (2, 45, 24)), sums64.reshape(2, 45, 24)
    )
    opened = g.emit("tanh", second)
    results, (_,) = g.run(g.emit("sub", opened, first), opened, first, prefer=ON_THE_TILE)
    expected = (np.tanh(second64) - first64, np.tanh(second64), first64)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-5)
    assert list(untried.values()) == [b""]


@pytest.mark.parametrize("shared", ["sums", "addend"])
def test_a_value_of_full_width_that_is_needed_elsewhere_is_stored_whole(shared):
    g = Sketch()
    (sums, sums64), (x, x64) = convolution(g, 4, 16), g.input(2, 5, 7, 16)
    addend = g.emit("abs", x)
    y, expected = gated(g, g.emit("add", sums, addend), sums64 + abs(x64))
    other, other64 = (sums, sums64) if shared == "sums" else (addend, abs(x64))
    results, _ = g.run(y, other, prefer=ON_THE_TILE)
    assert_close(results[0], expected, 1e-5)
    assert_close(results[1], other64, 1e-5)


@pytest.mark.parametrize("shape", [(2, 4, 6, 8), (2, 4, 3, 16)], ids=str)
def test_a_norm_takes_the_moments_of_the_gated_values(shape):
    g = Sketch()
    y, expected = gated(g, *convolution(g, 4, 16, (2, 4, 6)))
    affine, affine64 = g.weight(shape[-1])
    y = g.emit("group_norm", g.reshape(y, shape), affine, affine, groups=2, eps=1e-5)
    (result,), _ = g.run(y, prefer=ON_THE_TILE, thresholds=support.TWO_PASS)
    expected = support.group_norm(expected.reshape(shape), affine64, affine64, 2, 1e-5)
    assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_the_cost_model_counts_the_pass_that_a_gate_saves(target):
    g = Sketch(DType.f16)
    y, _ = gated(g, *linear(g, 64, 512, rows=(2, 4096)))
    (step,) = kiln.compile(g.graph(y), target).plan().steps
    assert (step.variant, step.launches) == ("implicit_gemm", 1)


class SwiGlu(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(16, 40, bias=False), torch.nn.Linear(16, 40)

    def forward(self, x):
        return torch.nn.functional.silu(self.gate(x)) * self.up(x)


class GatedConvolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(90, 48, 5, dilation=2, padding=4)

    def forward(self, x):
        signal, gate = self.conv(x).chunk(2, 1)
        return signal.tanh() * gate.sigmoid()


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 3e-3), ("mixed", 3e-3)])
@pytest.mark.parametrize("module", [SwiGlu, GatedConvolution])
def test_gates_as_pytorch_spells_them(module, precision, tolerance):
    torch.manual_seed(0)
    layer, x = module().eval(), torch.randn(2, 90, 16)
    model = kiln.compile(layer, precision=precision, kernels="generated")
    assert_close(model(x), layer(x).detach(), tolerance)
    (step,) = (step for step in model.plan(x).steps if "mul" in step.ops)
    assert step.variant == "implicit_gemm"
