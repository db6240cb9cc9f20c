"""A loop's cost grows only as its trips do."""

import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.errors import ModelError
from mlx_kiln.frontends.onnx import load_onnx
from mlx_kiln.frontends.onnx.ops import control
from mlx_kiln.ir.types import to_mlx
from tests.frontends.onnx.support import (
    assert_same,
    first_stage,
    interpret,
    onnxruntime_outputs,
    parse,
)
from tests.support import interpreted


def counting(trips, again):
    return parse(f"""g (float x, float limit) => (float last, float[?] y, int64[?] z)
        <int64 trips = {{{trips}}}, bool yes = {{1}}, float one = {{1}}> {{
        last, y, z = Loop(trips, yes, x) <body = step (int64 i, bool go, float old)
            => (bool again, float new, float each, int64 index) {{
            new = Add(old, one) again = {again} each = Mul(new, new) index = Identity(i) }}> }}""")


def feeds(limit):
    return {"x": np.array(0, np.float32), "limit": np.array(limit, np.float32)}


@pytest.mark.parametrize("trips", [1, 15, 16, 17, 256, 273])
def test_what_is_emitted_stays_in_order(trips):
    for model in (counting(trips, "Identity(go)"), counting(2**62, "Less(new, limit)")):
        assert_same(interpret(model, feeds(trips)), onnxruntime_outputs(model, feeds(trips)))


def test_a_stage_hands_on_few_values_however_many_were_emitted():
    stage = first_stage(load_onnx(counting(2**62, "Less(new, limit)")), feeds(200))
    arrays, widths = list(map(to_mlx, feeds(200).values())), []
    while stage.rest:
        stage, arrays = stage.rest.resume(interpreted(stage.graph, arrays))
        widths.append(len(arrays))
    assert len(widths) == 200
    assert max(widths) < 40


def test_a_loop_that_must_pass_the_limit_is_refused_at_once(monkeypatch):
    calls, call = [], control._call
    monkeypatch.setattr(control, "_call", lambda *given: calls.append(1) or call(*given))
    with pytest.raises(ModelError, match="10,000 iterations"):
        interpret(counting(10_001, "Identity(go)"), feeds(0))
    assert len(calls) < 5


def test_a_fixed_condition_that_fails_ends_the_loop():
    model = counting(2**62, "Less(one, limit)")
    assert_same(interpret(model, feeds(0)), onnxruntime_outputs(model, feeds(0)))


FILLING = """g (float x, float limit) => (float[?] y, float[?] z)
    <bool yes = {1}, float one = {1}, int64[1] three = {3}, int64[1] rows = {300}, int64 at = {7}> {
    table = Expand(limit, rows) parts = SplitToSequence<keepdims=0>(table) none = SequenceEmpty()
    last, all = Loop("", yes, x, none) <body = step (int64 i, bool go, float old, seq(float[?]) s)
        => (bool again, float new, seq(float[?]) t) {
        new = Add(old, one) again = Less(new, limit) part = SequenceAt(parts, i)
        size = Mod(i, three) value = Div(new, part) item = Expand(value, size)
        t = SequenceInsert(s, item) }>
    y = ConcatFromSequence<axis=0>(all) z = SequenceAt(all, at) }"""


def test_sequences_are_handed_on_in_few_values_too():
    model = parse(FILLING)
    stage = first_stage(load_onnx(model), feeds(290))
    arrays, widths = list(map(to_mlx, feeds(290).values())), []
    while stage.rest:
        stage, arrays = stage.rest.resume(interpreted(stage.graph, arrays))
        widths.append(len(arrays))
    assert max(widths[3:]) < 40
    actual = list(map(np.array, interpreted(stage.graph, arrays)))
    assert_same(actual, onnxruntime_outputs(model, feeds(290)))


def test_trips_that_do_the_same_work_are_compiled_once():
    model = parse("""g (float x, float limit) => (float y) <bool yes = {1}, float one = {1}> {
        y = Loop("", yes, x) <body = step (int64 i, bool go, float old) => (bool again, float new) {
            new = Add(old, one) again = Less(new, limit) }> }""")
    stage, stages = first_stage(load_onnx(model), feeds(50)), set()
    arrays = list(map(to_mlx, feeds(50).values()))
    while stage.rest:
        stage, arrays = stage.rest.resume(interpreted(stage.graph, arrays))
        stages.add(stage)
    assert len(stages) <= 3
    assert kiln.compile(model)(**feeds(50)).item() == 50
