"""The tile for the tensor units of Apple's M5, on the simulator's hostile stand-in for them."""

from dataclasses import replace

import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.codegen.emit import writer
from mlx_kiln.compiler.checks.examples import compile_example, examine, examples
from mlx_kiln.compiler.checks.first_use import measured_error
from mlx_kiln.errors import FallbackWarning, KernelError
from mlx_kiln.ir import DType
from mlx_kiln.runtime import targets
from tests import support
from tests.compiler.checks.test_first_use import break_kernel
from tests.support import ROUNDING, SAME, Sketch, assert_close

pytestmark = pytest.mark.skipif(targets.available() != ["host"], reason="it is for the simulator")

M5 = Apple.chips["M5"]
CASES = [case for case in examples() if case[0].name == "implicit_gemm" and case[2].is_half]
(LINEAR,) = (
    x for x in CASES if x[1].name == "linear layer, with its epilogue" and x[2] is DType.f16
)
ON_THE_TILE = {"prefer": {"conv": "implicit_gemm"}, "chip": "M5"}


def texts(model):
    (stage,), _ = model._runner.planned({})
    return "".join(x.kernel.header + x.kernel.body for x in stage.program.launches)


def strided(dtype=DType.f16, outputs=48, groups=1, side=9):
    g = Sketch(dtype)
    x, x64 = g.input(2, side, side + 2, 24 * groups)
    w, w64 = g.weight(outputs * groups, 3, 3, 24, deviation=0.1)
    y = g.emit("abs", g.conv(x, w, strides=(2, 2), groups=groups, **SAME))
    parts = (
        (x64[..., 24 * n : 24 * (n + 1)], w64[outputs * n : outputs * (n + 1)])
        for n in range(groups)
    )
    return g, y, [abs(support.conv(*part, strides=(2, 2), **SAME)) for part in parts]


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=[pytest.mark.slow] * (x[2] is DType.bf16)) for x in CASES],
    ids=lambda case: f"{case[1].name}-{case[2]}",
)
def test_every_example_is_right(case):
    passed, detail = examine(*case, "host", M5)
    assert passed, detail
    launches = compile_example(*case, "host", M5)[1].launches
    has_narrow_groups = "group" in case[1].name
    assert any("matmul2d" in launch.kernel.body for launch in launches) != has_narrow_groups


@pytest.mark.parametrize(("dtype", "outputs", "groups"), [(DType.bf16, 3, 1), (DType.f16, 48, 2)])
def test_narrow_and_grouped_layers_match_float64(dtype, outputs, groups):
    g, y, parts = strided(dtype, outputs, groups)
    (result,), _ = g.run(y, **ON_THE_TILE)
    for n, expected in enumerate(parts):
        assert_close(result[..., outputs * n : outputs * (n + 1)], expected, ROUNDING[dtype])
    assert "matmul2d" in texts(kiln.compile(g.graph(y), chip="M5", kernels="generated"))


@pytest.mark.parametrize("chip", ["M1", "M3 Ultra", "M4 Max", "M5", "M5 Max 32c"])
@pytest.mark.parametrize("dtype", [DType.f16, DType.f32])
def test_only_half_layers_on_an_m5_have_its_text(chip, dtype):
    g, y, _ = strided(dtype, 128, side=256)
    text = texts(kiln.compile(g.graph(y), "metal", chip=chip))
    is_expected = chip.startswith("M5") and dtype.is_half
    assert [word in text for word in ("matmul2d", "#include", "tensor")] == [is_expected] * 3


def test_its_text(golden):
    (launch,) = compile_example(*LINEAR, "metal", M5)[1].launches
    golden("conv_on_tensor_units.metal", launch.kernel.body)


RUN = "multiplier.run(left, right, sums);"
MAKING = "multiplier.get_destination_cooperative_tensor<kiln_operand, kiln_operand, float>();"
ELSEWHERE = "metal::tensor<device half, kiln_extents, metal::tensor_inline>"
PLANTED = {
    "a layout": (
        "sums.get_multidimensional_index(slot)",
        "int2{slot + worker % 2 * 32, worker / 2}",
        "uninitialised|race",
    ),
    "no test of a slot": ("if (!sums.is_valid_element(slot)) continue;", "", "out-of-bounds write"),
    "no zeros": ("sums[slot] = 0.0f;", "{}", None),
    "a side of 256": ("descriptor(64, 64,", "descriptor(256, 64,", "multiples of 16, up to 128"),
    "a side of 24": ("descriptor(64, 64,", "descriptor(64, 24,", "multiples of 16, up to 128"),
    "a short run": ("descriptor(64, 64, 64,", "descriptor(64, 64, 16,", "from 32"),
    "a cooperative input": (
        RUN,
        "multiplier.get_left_input_cooperative_tensor<half, half, float>();",
        "refuses cooperative inputs",
    ),
    "a slice": (RUN, f"auto part = left.slice(0, 0); {RUN}", "offset the pointer"),
    "other operands": (
        "<kiln_operand, kiln_operand, float>",
        f"<{ELSEWHERE}, kiln_operand, float>",
        "made for other operands",
    ),
    "two accumulators": (RUN, f"auto more = {MAKING} {RUN}", "second accumulator"),
    "no name": ("run(left,", "run(kiln_operand(left),", "lvalue"),
    "const": ("tensor<threadgroup", "tensor<const threadgroup", "not const"),
    "some threads": (RUN, f"if (worker < 96) {RUN}", "divergent tensor op"),
    "some simdgroups": ("execution_simdgroups<4>", "execution_simdgroups<2>", "or by all of the"),
    "no barrier": (
        f"threadgroup_barrier(mem_flags::mem_threadgroup);\n    {RUN}",
        RUN,
        "uninitialised",
    ),
}


@pytest.mark.parametrize(("old", "new", "message"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(monkeypatch, old, new, message):
    break_kernel(monkeypatch, "conv", old, new)
    graph, program = compile_example(*LINEAR, "host", M5)
    if message is None:
        assert measured_error(graph, program, "host", 0.1) > 0.1
        return
    with pytest.raises(KernelError, match=message):
        measured_error(graph, program, "host", 0.1)


@pytest.mark.parametrize("new", ["multiplier.oops();", ""], ids=["no build", "wrong sums"])
def test_a_tile_that_fails_gives_way_to_the_other(untried, monkeypatch, new):
    def broken(*arguments):
        kernel = real(*arguments)
        return replace(kernel, body=kernel.body.replace(RUN, new))

    real = writer.Kernel
    monkeypatch.setattr(writer, "Kernel", broken)
    g, y, (expected,) = strided()
    model = kiln.compile(g.graph(y), chip="M5", kernels="generated")
    assert "matmul2d" in texts(model)
    with pytest.warns(FallbackWarning, match="made again without the tile for tensor units"):
        assert_close(model(**g.arrays), expected, ROUNDING[DType.f16])
    assert "simdgroup_multiply_accumulate" in texts(model)
    assert "matmul2d" not in texts(model)
