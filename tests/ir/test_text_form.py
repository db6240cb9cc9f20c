import pytest

from mlx_kiln import ModelError
from mlx_kiln.ir import DType, Graph, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.verify import verify

TEXT = r"""graph(%x : f16[2,8], %"odd \"name\"\n" : f16[8]) {
  %3 = fusion(%x, %"odd \"name\"\n") : f16[2,8], f16[2,8] using fused "why" of {
    %1 = add(%x, %"odd \"name\"\n") : f16[2,8] from "a", "b */"
    %2 = maximum(%1, f16[](-inf)) : f16[2,8]
    return %2, %1
  }
  %4 = result(%3) {index=1} : f16[2,8]
  %5 = pad(%4) {low=[0, 1], high=[2, 0], mode="constant", fill=1e-06} : f16[4,9]
  return %3 as "y", %5 as "../z"
}
"""


def test_text_parses_and_prints_back():
    graph = parse_graph(TEXT)
    assert str(graph) == TEXT
    assert graph.outputs[0].sources == ("a", "b */")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = neg(%x", "line 3, column 1: invalid IR text"),
        ("%y = neg(%missing)", "line 2, column 10: %missing is not defined"),
        ("%y = neg(@missing)", "@missing is not defined"),
        ("%x = neg(%x)", "%x is defined twice"),
        ("%y = neg(%x) : f32[3]", r"declared as f32\[3\], but gives f32\[2\]"),
        ("%y = add(%x, f32[3](1, 2, 3))", "do not broadcast"),
        ("%y = add(%x, f16[](1))", "different types"),
        ("%y = add(%x, f32[2](1))", "do not fill"),
        ("%y = slice(%x) {axis=0, start=0, count=1, stpe=1}", "slice has no attribute 'stpe'"),
        ('%y = reduce(%x) {how="median", axes=[0]}', "reduce cannot take how='median'"),
        ("%y = reshape(%x) {shape=2}", "reshape cannot take shape=2"),
        ("%y = levitate(%x)", "no such op"),
        ("%y = result(%x) {index=1} : f32[2]", "has no result 1"),
    ],
)
def test_faults_are_named(line, message):
    with pytest.raises(ModelError, match=message):
        parse_graph(f"graph(%x : f32[2]) {{\n{line}\nreturn %y }}")


def test_a_stray_input_is_named():
    stray = input_node("stray", TensorType(DType.f32, (2,)))
    with pytest.raises(ModelError, match="'stray' is not one of the graph's inputs"):
        verify(Graph((), (Node("neg", (stray,), types=stray.types),)))
