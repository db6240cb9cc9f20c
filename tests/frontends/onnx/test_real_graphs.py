"""Control flow, functions and the odd corners of real graphs, through the public interface."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper

import mlx_kiln as kiln
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.printer import named_weights
from mlx_kiln.ir.types import to_numpy
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import Sketch, assert_same, interpret, onnxruntime_outputs, parse

X = Draw(0).normal(3, 4)

BRANCHES = """g (float[3,4] x, bool c) => (y) {
    doubled = Add(x, x)
    y = If(c) <
        then_branch = a () => (float[] t) { t = Relu(doubled) },
        else_branch = b () => (float[] e) {
            total = ReduceSum<keepdims=0>(x)
            zero = Constant<value = float {0}>()
            positive = Greater(total, zero)
            e = If(positive) <
                then_branch = c () => (float[] p) { p = Transpose(doubled) },
                else_branch = d () => (float[] q) { q = Concat<axis=0>(x, doubled) }>
        }>
}"""
WHILE = """g (float[3,4] x, int64 most, bool start) => (y, sums) {
    limit = Constant<value = float {50}>()
    y, sums = Loop(most, start, x) <body = b (int64 i, bool c, float[3,4] v)
            => (bool again, float[3,4] w, float size) {
        step = Cast<to=1>(i)
        w = Sum(v, x, step)
        size = ReduceL1<keepdims=0>(w)
        again = Less(size, limit)
    }>
}"""
GROWING = """g (float[3,4] x) => (y) {
    three = Constant<value = int64 {3}>()
    y = Loop(three, , x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
        d = Identity(c)
        w = Concat<axis=0>(v, x)
    }>
}"""
SCAN = """g (float[3,4] x, float[3] start) => (last, all) {
    last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1],
            body = b (float[3] s, float[3] item) => (float[3] t, float[3] o) {
        t = Add(s, item)
        o = Mul(t, start)
    }>
}"""
FUNCTIONS = """g (float[3,4] x) => (y, z) {
    y = local.Twice<slope=0.5>(x)
    z = local.Leak(x)
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <slope> (a) => (c) { b = local.Leak<slope: float = @slope>(a) c = local.Leak(b) }
<domain: "local", opset_import: ["": 21]>
Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
MASKED = """g (float[3,4] x) => (y) {
    zero = Constant<value = float {0}>()
    positive = Greater(x, zero)
    at = NonZero(positive)
    rows = Transpose(at)
    picked = GatherND(x, rows)
    count = Size(picked)
    first = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    steps = Range(first, count, one)
    weights = Cast<to=1>(steps)
    y = Mul(picked, weights)
}"""


def case(text, **feeds):
    return parse(text), {name: np.asarray(value) for name, value in {"x": X, **feeds}.items()}


CONTROL_FLOW = {
    "then": case(BRANCHES, c=True),
    "else then": case(BRANCHES, c=False, x=np.abs(X)),
    "else else": case(BRANCHES, c=False, x=-np.abs(X)),
    "stopped by its condition": case(WHILE, most=100, start=True),
    "stopped by its count": case(WHILE, most=2, start=True),
    "never started": case(WHILE, most=5, start=False),
    "state that grows": case(GROWING),
    "scan": case(SCAN, start=X[:, 0].copy()),
    "functions": case(FUNCTIONS),
    "data-dependent shape": case(MASKED),
    "nothing selected": case(MASKED, x=-np.abs(X)),
}


def run(source, feeds):
    return [to_numpy(x) for x in kiln.compile(source).run(feeds).values()]


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_matches_onnxruntime_after_printing_and_parsing(name):
    model, feeds = CONTROL_FLOW[name]
    graph = kiln.load(model)
    parsed = parse_graph(str(graph), named_weights(graph))
    assert str(parsed) == str(graph)
    assert_same(run(parsed, feeds), onnxruntime_outputs(model, feeds))


def test_a_warm_call_compiles_no_stage_again(tmp_path):
    model = kiln.compile(parse(MASKED), dump_dir=tmp_path)
    model(X)
    dumped = set(tmp_path.iterdir())
    model(2 * X)
    assert set(tmp_path.iterdir()) == dumped
    model(np.abs(X))
    assert set(tmp_path.iterdir()) > dumped


def test_outputs_may_be_inputs_constants_and_inner_values():
    model = parse("""g (float[3,4] x, float[2] w) => (float[3,4] x, float[2] w, inner, y, same)
        <float[2] w = {1, 2}> { inner = Sigmoid(x) y = Mul(x, inner) same = Identity(y) }""")
    assert_same(run(model, {"x": X}), onnxruntime_outputs(model, {"x": X}))


def test_nodes_need_not_be_sorted():
    model = parse("g (float[3,4] x) => (y) { y = Neg(b) b = Relu(a) a = Add(x, x) }")
    assert_same(run(model, {"x": X}), [-np.maximum(2 * X, 0)])


@pytest.mark.parametrize("batch", [0, 1])
def test_empty_and_scalar_tensors(batch):
    d, s = Draw(0), Sketch()
    image = s.op("Conv", s.input(d.normal(batch, 2, 4, 4)), d.normal(3, 2, 3, 3))
    image = s.op("Softmax", s.op("Relu", image))
    total = s.op("Add", s.op("ReduceSum", image, keepdims=0), s.input(d.normal()))
    model = s.model(image, s.op("Tanh", total))
    assert_same(run(model, s.feeds), onnxruntime_outputs(model, s.feeds))


def test_int64_keeps_every_digit():
    s, x = Sketch(), np.array([2**62 + 1, -(2**53) - 1, 2**31])
    y = s.op("Div", s.op("Add", s.input(x), np.int64(2**40 + 1)), np.int64(1))
    y = s.op("Pad", y, [1, 0], np.int64(2**60 + 1))
    s.op("Max", y, np.int64(-(2**62) - 1))
    assert_same(run(s.model(), s.feeds), [np.array([2**60 + 1, *(x + 2**40 + 1)])])


@pytest.mark.parametrize(("op", "attrs"), [("Div", {}), ("Mod", {"fmod": 1})])
def test_the_lowest_integer_divides_towards_zero(op, attrs):
    s = Sketch()
    s.op(op, s.input(np.int32([-(2**31)] * 2)), np.int32([7, -7]), **attrs)
    assert_same(run(s.model(), s.feeds), onnxruntime_outputs(s.model(), s.feeds))


@pytest.mark.parametrize(("op", "function"), [("Div", np.floor_divide), ("Mod", np.mod)])
def test_integer_division_never_ends_the_process(op, function):
    s, x, y = Sketch(), np.int32([5, 5, -(2**31)]), np.int32([0, -1, -1])
    s.op(op, s.input(x), s.input(y))
    with np.errstate(all="ignore"):
        assert_same(run(s.model(), s.feeds), [function(x, y)])


def test_float64_keeps_every_digit():
    rng, s = np.random.default_rng(0), Sketch()
    x, weight, vector = (
        rng.normal(size=(1, 4, 6, 5)),
        rng.normal(size=(4, 2, 3, 3)),
        rng.normal(size=4),
    )
    y = s.op("Conv", s.input(x), weight, vector, group=2, pads=[1] * 4)
    y = s.op("Gelu", s.op("InstanceNormalization", y, vector, vector, epsilon=0.25))
    y = s.op("Softmax", s.op("Resize", y, None, None, [1, 4, 7, 9], mode="linear"))
    s.op("Mul", y, np.float64(1 + 1e-9))
    x, weight, vector = map(torch.tensor, (x, weight, vector))
    y = F.conv2d(x, weight, vector, padding=1, groups=2)
    y = F.gelu(F.instance_norm(y, weight=vector, bias=vector, eps=0.25))
    expected = F.interpolate(y, (7, 9), mode="bilinear").softmax(-1) * (1 + 1e-9)
    assert_same(run(s.model(), s.feeds), [expected.numpy()], 1e-12)


def test_bfloat16_weights_and_inputs():
    d, s = Draw(0), Sketch()
    x, weight = (d.normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((3, 16), (16, 8)))
    s.op("MatMul", s.input(x), weight)
    expected = (x.astype(np.float64) @ weight.astype(np.float64)).astype(ml_dtypes.bfloat16)
    assert_same(run(s.model(), s.feeds), [expected], 2**-7)


def test_group_norm_18_has_one_scale_for_each_group():
    d, s = Draw(0), Sketch(opset=18)
    x, (scale, shift) = d.normal(2, 6, 4), d.normal(2, 2)
    s.op("GroupNormalization", s.input(x), scale, shift, num_groups=2)
    vectors = (torch.tensor(vector).repeat_interleave(3) for vector in (scale, shift))
    assert_same(interpret(s.model(), s.feeds), [F.group_norm(torch.tensor(x), 2, *vectors).numpy()])


@pytest.mark.parametrize("scale", [0.7, 1.2, 1 / 3])
def test_a_scale_means_the_ratio_that_it_was_rounded_from(scale):
    s, x = Sketch(), Draw(0).normal(1, 1, 30)
    attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    s.op("Resize", s.input(x), None, np.float32([1, 1, scale]), **attrs)
    expected = F.interpolate(torch.tensor(x), scale_factor=scale).numpy()
    assert_same(interpret(s.model(), s.feeds), [expected], 0)


def test_sparse_initializer():
    model = parse("g (float[3,4] x) => (y) { y = Add(x, w) }")
    values = helper.make_tensor("w", TensorProto.FLOAT, [2], [5, 7])
    indices = helper.make_tensor("", TensorProto.INT64, [2, 2], [0, 1, 2, 3])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 4]))
    assert_same(interpret(model, {"x": X}), onnxruntime_outputs(model, {"x": X}))


@pytest.mark.parametrize("index", [3, -4, 2**32])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterND"])
def test_an_index_out_of_range_is_an_error(op, index):
    s = Sketch()
    s.op(op, s.input(X), s.input([[index]]), *[X[:1]] * (op == "ScatterND"))
    with pytest.raises(kiln.InputError, match=rf"{op}_0.*index {index} is out of range"):
        run(s.model(), s.feeds)


def test_a_constant_index_out_of_range_is_an_error():
    s = Sketch()
    s.op("Gather", s.input(X), [0, 3])
    with pytest.raises(kiln.ModelError, match="index 3 is out of range"):
        run(s.model(), s.feeds)


def test_random_ops_draw_apart_and_have_their_distribution():
    s, zeros = Sketch(), np.zeros(20_000, np.float32)
    normals = [s.op("RandomNormalLike", zeros, mean=3.0, scale=2.0) for _ in range(2)]
    uniform = s.op("RandomUniform", shape=zeros.shape, low=1.0, high=3.0, seed=1.0)
    coins = s.op("Bernoulli", zeros + 0.2)
    classes = s.op("Multinomial", np.log(np.float32([[0.1, 0.9]])), sample_size=zeros.size)
    dropped = s.op("Dropout", zeros + 1, np.float32(0.75), np.True_)
    model = kiln.compile(s.model(*normals, uniform, coins, classes, dropped))
    mx.random.seed(0)
    first, second = ([np.array(x) for x in model()] for _ in range(2))
    np.testing.assert_allclose([x.mean() for x in first], [3, 3, 2, 0.2, 0.9, 1], rtol=0.05)
    np.testing.assert_allclose(
        [x.std() for x in first], [2, 2, 3**-0.5, 0.4, 0.3, 3**0.5], rtol=0.05
    )
    assert np.abs(np.corrcoef([first[0], first[1], second[0]]) - np.eye(3)).max() < 0.05


def test_names_are_only_text(tmp_path):
    names = ['a"b\n*/ #include <x>', "../../up", "é %1 @w \\"]
    weight = onnx.numpy_helper.from_array(X, names[1])
    nodes = [helper.make_node("Mul", names[:2], [names[2]], name="".join(names))]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape) for name in names[::2])
    graph = kiln.load(helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weight])))
    parsed = parse_graph(str(graph), named_weights(graph))
    folder = tmp_path / "a" / "b"
    results = kiln.compile(parsed, kernels="generated", dump_dir=folder).run({names[0]: X})
    assert_same([np.array(results[names[2]])], [X * X])
    assert all(folder in path.parents for path in tmp_path.rglob("*") if path.is_file())
    kernels = [path.read_text() for path in folder.rglob("*.metal")]
    assert kernels and not any("<x>" in text for text in kernels)
