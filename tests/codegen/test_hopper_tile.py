"""Hopper's tile on the simulator. With a GPU, the other tests run the tile itself."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler.checks.examples import compile_example, examine, examples
from mlx_kiln.ir import DType
from tests import simulated_cuda, support
from tests.codegen.test_conv import GEOMETRIES, ON_THE_TILE
from tests.support import ROUNDING, SAME, Sketch, assert_close

pytestmark = pytest.mark.skipif(mx.is_available(mx.gpu), reason="it stands in for a GPU")


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    simulated_cuda.install(monkeypatch)


def on_the_tile(g, y, instruction="wgmma", **options):
    model = kiln.compile(g.graph(y), kernels="generated", **options)
    model._runner.setup.experience.pinned.update(ON_THE_TILE)
    (stage,), _ = model._runner.planned({})
    assert any(instruction in launch.kernel.header for launch in stage.program.launches)
    return model(**g.arrays)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_convolutions(name):
    shape, window, attrs = GEOMETRIES[name]
    g = Sketch(DType.bf16 if name == "3x3" else DType.f16)
    (x, x64), (w, w64) = g.input(*shape), g.weight(*window, shape[-1], deviation=0.1)
    result = on_the_tile(g, g.conv(x, w, **attrs))
    assert_close(result, support.conv(x64, w64, **attrs), ROUNDING[g.dtype])


@pytest.mark.parametrize("widths", [(16, 8), (12, 6)], ids=["copied", "through registers"])
def test_an_upsampled_concat(widths):
    g = Sketch(DType.f16)
    parts, parts64 = zip(*(g.input(2, 5, 7, n) for n in widths), strict=True)
    x = g.emit("upsample", g.emit("concat", *parts, axis=3), factors=(1, 3, 2, 1))
    w, w64 = g.weight(40, 3, 3, sum(widths), deviation=0.1)
    x64 = np.concatenate(parts64, 3).repeat(3, 1).repeat(2, 2)
    result = on_the_tile(g, g.conv(x, w, **SAME))
    assert_close(result, support.conv(x64, w64, **SAME), 2 * ROUNDING[g.dtype])


@pytest.mark.parametrize(
    ("channels", "outputs", "columns"),
    [(64, 256, 256), (8, 40, 48), (8, 144, 144), (16, 300, 160), (64, 190, 192)],
)
def test_tiles_of_any_width_with_moments(channels, outputs, columns):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = (
        g.input(1, 5, 5, channels),
        g.weight(outputs, 3, 3, channels, deviation=0.1),
    )
    (affine, affine64), conv = g.weight(outputs), g.conv(x, w, **SAME)
    y = g.emit("group_norm", conv, affine, affine, groups=2, eps=1e-5)
    thresholds = {"conv.wave_results": 0, "group_norm.fused_elements": 0}
    result = on_the_tile(g, y, f"m64n{columns}k16", thresholds=thresholds)
    expected = support.group_norm(support.conv(x64, w64, **SAME), affine64, affine64, 2, 1e-5)
    assert_close(result, expected, 2 * ROUNDING[g.dtype])


@pytest.mark.parametrize(
    ("shape", "window", "attrs"),
    [
        ((2, 21, 23, 3), (7, 7), {"strides": (2, 2), "low": (3, 3), "high": (3, 3)}),
        ((1, 44, 42, 3), (3, 3), {"strides": (2, 2), "low": (0, 0), "high": (1, 1)}),
        ((1, 5, 6, 11, 1), (3, 3, 3), {"low": (1, 1, 1), "high": (1, 1, 1)}),
        ((2, 1203, 1), (10,), {"strides": (5,)}),
    ],
    ids=str,
)
def test_stems_by_blocks(shape, window, attrs):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(*shape), g.weight(24, *window, shape[-1], deviation=0.1)
    options = {"prefer": ON_THE_TILE, "thresholds": {"conv.wave_results": 0}}
    (result,), (step,) = g.run(g.conv(x, w, **attrs), **options)
    assert_close(result, support.conv(x64, w64, **attrs), ROUNDING[g.dtype])
    assert "by blocks" in step.reason


def test_the_variants_own_examples():
    def uses_the_tile(case):
        return any(launch.shared_bytes for launch in compile_example(*case, "cuda")[1].launches)

    verdicts = {case[1].name: examine(*case, "cuda") for case in examples() if uses_the_tile(case)}
    assert len(verdicts) >= 4
    assert {name: text for name, (is_right, text) in verdicts.items() if not is_right} == {}


@pytest.mark.parametrize("variant", ["implicit_gemm", "stock"])
@pytest.mark.parametrize(("depth", "outputs"), [(72, 40), (3080, 24), (8, 1)])
def test_the_tile_and_mlx_read_one_layout_of_a_linear_weight(depth, outputs, variant):
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(2, 67, depth), g.weight(depth, outputs, deviation=depth**-0.5)
    (result,), steps = g.run(g.emit("matmul", x, w), kernels="auto", prefer={"matmul": variant})
    assert_close(result, x64 @ w64, 4 * ROUNDING[g.dtype])
    assert [step.variant for step in steps] == [variant]
