"""Sequences of tensors, against onnxruntime and PyTorch."""

import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.frontends.onnx import load_onnx
from tests.frontends.onnx.support import (
    assert_same,
    first_stage,
    interpret,
    onnxruntime_outputs,
    parse,
)

FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 5), np.float32), "n": np.array(2)}
ROWS = "s = SplitToSequence(x)"
STACK = "y = ConcatFromSequence<axis=-1, new_axis=1>(t)"
CASES = {
    "a short last part": "s = SplitToSequence<axis=-1>(x, two) y = SequenceAt(s, last)",
    "given lengths": "s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, two)",
    "dropped axis": f"t = SplitToSequence<axis=1, keepdims=0>(x) {STACK}",
    "dropped axis, in parts of 1": f"t = SplitToSequence<keepdims=0>(x, one) {STACK}",
    "lengths from the data": "s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, n)",
    "a position from the data": f"{ROWS} y = SequenceAt(s, n)",
    "length": f"{ROWS} k = SequenceLength(s) y = Cast<to=1>(k)",
    "erase": f"{ROWS} u = SequenceErase(s, zero) t = SequenceErase(u) {STACK}",
    "insert": f"""m = Neg(x) e = Exp(x) s = SequenceConstruct(x) u = SequenceInsert(s, m)
        v = SequenceInsert(u, e, last) w = SequenceInsert(v, m, n) t = Identity(w) {STACK}""",
    "at, after appending": """m = Neg(x) s = SequenceConstruct(x, x) u = SequenceInsert(s, m)
        v = SequenceInsert(u, x) p = SequenceAt(v, two) q = SequenceAt(v, zero) y = Sub(p, q)""",
    "map": f"""{ROWS} t = SequenceMap(s, s, x) <body = f (float[1,5] a, float[1,5] b, float[3,5] c)
        => (float[3,5] d) {{ p = Mul(a, b) q = Add(p, c) d = Sub(q, x) }}> {STACK}""",
    "branch": f"""{ROWS} c = Less(zero, n) t = If(c) <
        then_branch = f () => (seq(float[1,5]) a) {{ a = SequenceErase(s) }},
        else_branch = g () => (seq(float[1,5]) b) {{ b = Identity(s) }}> {STACK}""",
    "a loop that ends on the data": f"""s = SequenceEmpty() t = Loop("", yes, s) <body = f (
        int64 i, bool go, seq(float[3,5]) old) => (bool again, seq(float[3,5]) new) {{
        k = Cast<to=1>(i) p = Mul(x, k) new = SequenceInsert(old, p) again = Less(i, n) }}>
        {STACK}""",
    "items whose shapes are data": """s = SequenceEmpty() t = Loop(two, yes, s) <body = f (
        int64 i, bool go, seq(float[?]) old) => (bool again, seq(float[?]) new) {
        k = Add(i, n) r = Range(zero, k, one) p = Cast<to=1>(r) new = SequenceInsert(old, p)
        again = Identity(go) }> y = ConcatFromSequence<axis=0>(t)""",
}


def model_of(nodes):
    model = parse(f"""g (float[3,5] x, int64 n) => (float y) <int64 zero = {{0}}, int64 one = {{1}},
        int64 two = {{2}}, int64 last = {{-1}}, int64[3] sizes = {{1, 0, 4}}, bool yes = {{1}}>
        {{ {nodes} }}""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def outputs(model, feeds):
    return [np.array(y) for y in model.run(feeds).values()]


@pytest.mark.parametrize("name", CASES)
def test_sequences_match_onnxruntime_and_can_be_saved(name, tmp_path):
    model = model_of(CASES[name])
    expected = onnxruntime_outputs(model, FEEDS)
    assert_same(interpret(model, FEEDS), expected)
    kiln.compile(model, kernels="stock").save(tmp_path / "model.kiln")
    assert_same(outputs(kiln.compile(tmp_path / "model.kiln"), FEEDS), expected)


def test_a_loop_does_not_wait_for_the_items_that_it_stores():
    stage = first_stage(load_onnx(model_of(CASES["items whose shapes are data"])), FEEDS)
    assert stage.rest.needed == 2


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "position 1 is out of range"),
        ("s = SequenceEmpty() t = SequenceErase(s) y = SequenceAt(t, one)", "a sequence of 0"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", "its sequence is empty"),
        ("s = SplitToSequence(x, zero) y = SequenceAt(s, one)", "parts of length 0"),
        ("s = SplitToSequence(x, sizes) y = SequenceAt(s, one)", "cannot split axis 0"),
        (f"s = SequenceConstruct(x) t = SequenceInsert(s, n) {STACK}", "differ in element type"),
        (f"{ROWS} y = Sum(x, s)", "input 1 cannot be a sequence"),
        (f"{ROWS} y = HardSwish(s)", "input 0 cannot be a sequence"),
        ("y = SequenceAt(x, one)", r"input 0 cannot be f32\[3,5\]"),
        ("y = SplitToSequence(x)", "the output 'y' is a sequence"),
    ],
)
def test_misuse_is_named(nodes, message):
    with pytest.raises(kiln.KilnError, match=message):
        interpret(model_of(nodes), FEEDS)


class Pieces(torch.nn.Module):
    def forward(self, x, counts):
        total = x[0]
        for row in x.unbind(0):
            total = total * 0.5 + row
        pairs = [part.sum(1) for part in x.split(2, 1)]
        left, right = x.chunk(2, 1)
        return total, torch.stack(pairs), left[:, :2] * right[:, :2], x.repeat_interleave(counts, 0)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_export_follows_the_shapes_and_counts(tmp_path):
    def inputs(rows, columns):
        generator = torch.Generator().manual_seed(rows)
        return torch.randn(rows, columns, generator=generator), torch.arange(rows) * 2 % 3

    path, axes = tmp_path / "pieces.onnx", {"x": {0: "n"}, "counts": {0: "n"}}
    scripted = torch.jit.script(Pieces())
    torch.onnx.export(
        scripted, inputs(3, 6), path, input_names=list(axes), dynamic_axes=axes, dynamo=False
    )
    assert {"onnx.SplitToSequence", "onnx.Loop"} <= {node.op for node in load_onnx(path).nodes}
    model = kiln.compile(path)
    for x, counts in (inputs(3, 6), inputs(5, 6)):
        actual = outputs(model, {"x": x.numpy(), "counts": counts.numpy()})
        assert_same(actual, [y.numpy() for y in Pieces()(x, counts)])
