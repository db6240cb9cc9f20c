import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln import InputError, ModelError
from mlx_kiln.frontends.onnx import load_onnx
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.passes import specialise as module
from tests.frontends.onnx.support import first_stage, interpret, parse

X = np.arange(12, dtype=np.float32).reshape(3, 4)
RESHAPES = """g (float[3,4] x, int64[2] a, int64[1] b) => (y, z, early) {
    early = Neg(x)
    [first] y = Reshape(early, a)
    [second] z = Reshape(x, b)
}"""


def ops(graph):
    return [node.op for node in graph.nodes if not node.is_constant]


def test_shape_arithmetic_folds_away():
    model = parse("""g (float[N,M] x) => (y) {
        sizes = Shape(x)
        total = ReduceProd(sizes)
        [flatten] y = Reshape(x, total)
    }""")
    stage = first_stage(load_onnx(model), {"x": X})
    assert stage.rest is None
    assert ops(stage.graph) == ["reshape"]
    assert (stage.graph.outputs[0].shape, stage.graph.outputs[0].sources) == ((12,), ("flatten",))


def test_a_graph_of_core_ops_is_kept():
    graph = parse_graph('graph(%x : f32[3,4]) { %1 = neg(%x) %2 = add(%1, %x) return %2 as "y" }')
    assert str(first_stage(graph, {"x": X}).graph) == str(graph)


def test_a_branch_that_is_not_taken_is_never_expanded():
    model = parse("""g (float[3,4] x) => (y) {
        no = Constant<value = bool {0}>()
        y = If(no) <then_branch = t () => (float[] p) { p = MatMul(x, x) },
                    else_branch = e () => (float[] q) { q = Neg(x) }>
    }""")
    assert ops(first_stage(load_onnx(model), {"x": X}).graph) == ["neg"]


def resumed(stage, a):
    return stage.rest.resume(
        evaluate(stage.graph, [mx.array(X), mx.array(a), mx.array(np.array([12]))])
    )


@pytest.fixture
def waiting():
    return first_stage(
        load_onnx(parse(RESHAPES)), {"x": X, "a": np.array([0, 0]), "b": np.array([0])}
    )


def test_one_stage_computes_all_that_does_not_wait(waiting):
    assert (ops(waiting.graph), waiting.rest.waiting) == (["neg"], ("first", "second"))
    last, inputs = resumed(waiting, np.array([6, 2]))
    assert (last.rest, last.graph.output_names) == (None, ("y", "z", "early"))
    for actual, expected in zip(
        evaluate(last.graph, inputs), (-X.reshape(6, 2), X.ravel(), -X), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_equal_values_give_the_same_stage(waiting):
    stage = resumed(waiting, np.array([6, 2]))[0]
    assert resumed(waiting, np.array([2, 6]))[0] is not stage
    assert resumed(waiting, np.array([6, 2]))[0] is stage


def test_the_cache_of_stages_is_bounded(monkeypatch, request):
    monkeypatch.setattr(module, "_CACHED_STAGES", 1)
    waiting = request.getfixturevalue("waiting")
    stages = [resumed(waiting, np.array(shape))[0] for shape in ([6, 2], [2, 6], [6, 2])]
    assert stages[0] is not stages[2]


def test_a_bad_value_is_the_fault_of_the_input(waiting):
    with pytest.raises(InputError, match=r"'first'.*cannot reshape"):
        resumed(waiting, np.array([5, 5]))


@pytest.mark.parametrize(("declared", "error"), [("3,4", ModelError), ("N,4", InputError)])
def test_a_mismatch_is_the_fault_of_the_input_only_if_it_was_free(declared, error):
    graph = load_onnx(parse(f"g (float[{declared}] x) => (y) {{ [square] y = MatMul(x, x) }}"))
    with pytest.raises(error, match="'square'"):
        first_stage(graph, {"x": X})


def counting_loop(trips, start):
    return parse(f"""g (float[3,4] x) => (y) {{
        trips = Constant<value = int64 {{{trips}}}>()
        size = Constant<value_ints = [100]>()
        ones = ConstantOfShape<value = float[1] {{1}}>(size)
        y = Loop(trips, , {start}) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {{
            d = Identity(c)
            one = Div(v, v)
            w = Add(v, one)
        }}>
    }}""")


@pytest.mark.parametrize("start", ["x", "ones"])
def test_a_long_loop_unrolls_without_recursion(start):
    (y,) = interpret(counting_loop(1100, start), {"x": np.ones_like(X)})
    np.testing.assert_array_equal(y, 1101)


def test_an_endless_loop_is_refused():
    with pytest.raises(ModelError, match="10,000 iterations"):
        interpret(counting_loop(2**62, "x"), {"x": X})
