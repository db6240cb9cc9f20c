"""Schedules are values with no text, and they describe exactly what is then emitted."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.emit import writer
from mlx_kiln.codegen.kernel import Kernel
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.compiler import choice, progress
from mlx_kiln.compiler.checks.examples import examples, scheduled_example
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import DType
from tests.runtime.networks import shallow, smallest_limit
from tests.support import Sketch, assert_close


@pytest.mark.parametrize("target", ["metal", "cuda"])
@pytest.mark.parametrize("case", examples(), ids=lambda case: f"{case[1].name}-{case[2]}")
def test_a_schedules_buffers_and_launches_are_those_that_it_emits(case, target):
    _, program = scheduled_example(*case, target)
    for schedule, emitted in zip(program.steps, writer.emit(program).steps, strict=True):
        assert [x.op for x in schedule.calls] == [x.op for x in emitted.calls]
        types = ([call.types[i] for call, i in each.buffers] for each in (schedule, emitted))
        assert next(types) == next(types)
        planned = [call for call in schedule.calls if call.op == "launch"]
        assert sum(not work.is_stock for work in schedule.work) == len(emitted.launches)
        for call, launch in zip(planned, emitted.launches, strict=True):
            dispatch, kernel = call.attrs["dispatch"], launch.kernel
            assert not any(isinstance(x, Kernel) for x in call.attrs.values())
            assert (launch.operands, launch.results) == (
                tuple(x.type for x in call.inputs),
                call.types,
            )
            assert launch.threads == dispatch.threadgroups * dispatch.threads
            # The text uses every buffer that was paid for, and no other.
            used = set(re.findall(r"\b(?:in|out)\d+\b", kernel.body))
            assert used == {*kernel.inputs, *kernel.outputs}


def test_only_the_winners_are_written(monkeypatch):
    written, write = [], writer._Writer._written

    def noting(*arguments):
        written.append(write(*arguments))
        return written[-1]

    monkeypatch.setattr(writer._Writer, "_written", noting)
    graph, _, _ = shallow(31, 33)
    limit = smallest_limit(graph, target="metal")
    assert not written
    plan = kiln.compile(graph, "metal", memory_limit=limit).plan()
    assert {x.kernel.name for x in written} == {name for x in plan.steps for name in x.kernels}
    assert len(written) < sum(step.launches for step in plan.steps)  # strips repeat


def test_steps_share_a_schedule_only_if_their_variant_could_not_tell_them_apart():
    g = Sketch()
    (x, xs), (y, ys), (z, zs) = (g.input(8, 8) for _ in "xyz")
    (w, ws), (v, vs) = g.weight(8), g.weight(8)

    def chain(operand, factor, shift):
        return g.emit("add", g.emit("mul", g.emit("abs", operand), g.scalar(factor, x)), shift)

    product = g.emit("matmul", x, y)  # which starts its buffer, as an input need not
    cases = [(x, 2, w), (y, 2, w), (z, 3, w), (g.reshape(z, (1, 8, 8)), 2, v), (product, 2, w)]
    outputs = [chain(*case) for case in cases]
    device = Options("metal").device
    program = scheduled(Chooser(device).steps(g.graph(*outputs)), device)
    dispatches = [call.attrs["dispatch"] for call in program.calls if call.op == "launch"]
    assert [dispatches.index(each) for each in dispatches] == [0, 0, 2, 3, 4]
    values = [(xs, 2, ws), (ys, 2, ws), (zs, 3, ws), (zs[None], 2, vs), (xs @ ys, 2, ws)]
    results, _ = g.run(*outputs, kernels="auto")
    for result, (operand, factor, shift) in zip(results, values, strict=True):
        assert_close(result, abs(operand) * factor + shift, 1e-5)


def test_one_text_on_other_element_types_is_another_kernel():
    g = Sketch()
    given = (g.given(np.ones((4, 8), dtype))[0] for dtype in (np.float16, ml_dtypes.bfloat16))
    results = [g.emit("exp", g.emit("neg", g.cast(x, DType.f32))) for x in given]
    first, second = kiln.compile(g.graph(*results), "cuda").plan().steps
    assert first.kernels != second.kernels


def test_settings_cannot_be_changed():
    settings = Options(thresholds={"conv.few_rows": 3}).settings
    with pytest.raises(TypeError):
        settings.thresholds["conv.few_rows"] = 4
    with pytest.raises(TypeError):
        settings.wide_names["node"] = "reason"
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.kernels = "stock"


def test_fitting_does_not_speak_for_the_user():
    graph, _, _ = shallow(31, 33)
    model = kiln.compile(graph, "metal", memory_limit=smallest_limit(graph, target="metal"))
    (stage,), _ = model._runner.planned({})
    assert not stage.solution.device.settings.overridden
    assert not any("kernels=" in step.reason for step in model.plan().steps)


def residual_chain(blocks):
    import onnx.parser

    block = "c{0} = Conv<pads=[1,1,1,1]>(x{0}, w) s{0} = Relu(c{0}) x{1} = Add(s{0}, x{0}) "
    nodes = "".join(block.format(i, i + 1) for i in range(blocks))
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> chain (float[1,8,H,W] x0) => (float[1,8,H,W] y)'
        f"<float[8,8,3,3] w = {{{', '.join(['0.5'] * 576)}}}> {{ {nodes} y = Neg(x{blocks}) }}"
    )


@pytest.fixture
def priced(monkeypatch):
    """The regions that are scheduled to be priced."""
    regions, program = [], Chooser.program

    def noting(chooser, region, variant):
        regions.append(region)
        return program(chooser, region, variant)

    monkeypatch.setattr(Chooser, "program", noting)
    return regions


def test_the_work_of_choosing_does_not_grow_with_a_chain(priced):
    def priced_nodes(blocks):
        priced.clear()
        kiln.compile(residual_chain(blocks), "metal").plan((1, 8, 8, 8))
        return sum(len(region.nodes) for region in priced)

    assert priced_nodes(40) == priced_nodes(4) > 0


def test_large_strips_take_a_clear_winner_without_another_contest(priced, monkeypatch):
    g = Sketch()
    with g.standing_for(("layer",)):
        y = g.conv(g.input(1, 128, 128, 128)[0], g.weight(128, 3, 3, 128)[0])

    def planned():
        priced.clear()
        model = kiln.compile(g.graph(y), "metal", thresholds={"memory.buffer_bytes": 2**22})
        steps = [step for step in model.plan().steps if step.op == "conv"]
        return len(priced), [step.variant for step in steps], {step.reason for step in steps}

    few, variants, reasons = planned()
    monkeypatch.setattr(choice, "_CLEAR_LEAD", float("inf"))
    many, contested, _ = planned()
    assert few < many
    assert len(variants) > 1
    assert variants == contested
    assert all(reason.count("at a similar size") == 1 for reason in reasons)


def test_a_near_size_reuses_decisions_and_kernels_and_a_far_one_does_not(priced):
    def kernels(*shape):
        return {name for step in model.plan(shape).steps for name in step.kernels}

    model = kiln.compile(residual_chain(3), "metal")
    first = kernels(1, 8, 64, 64)
    priced.clear()
    assert kernels(1, 8, 96, 80) == first
    assert not priced
    kernels(1, 8, 640, 640)
    assert priced


def test_patches_of_a_square_picture_need_the_kernel_of_any_other():
    def kernels(height, width):
        g = Sketch()
        cut = g.reshape(g.input(1, 3, 2 * height, 2 * width)[0], (3, height, 2, width, 2))
        patches = g.reshape(g.transpose(cut, (1, 3, 0, 2, 4)), (height, width, 12))
        return kiln.compile(g.graph(g.emit("silu", patches)), "metal").plan().steps[-1].kernels

    assert kernels(8, 8) == kernels(6, 10) != ()


def test_long_planning_shows_its_progress(monkeypatch, capsys):
    graph, _, _ = shallow(31, 33)
    limit = smallest_limit(graph, target="metal")
    for quiet, is_shown in ((1e9, False), (0, True)):
        capsys.readouterr()
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
        kiln.compile(graph, "metal", memory_limit=limit).plan()
        assert ("strips, to fit in memory" in capsys.readouterr().err) == is_shown


def test_a_limit_too_small_for_a_graph_with_no_work_is_an_input_error():
    graph, _, _ = shallow(31, 33)
    identity = dataclasses.replace(graph, outputs=graph.inputs)
    assert smallest_limit(identity) >= graph.inputs[0].type.nbytes
