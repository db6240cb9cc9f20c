"""A pass rebuilds a graph only if there is something to do, and its index hides no match."""

import itertools

import pytest

from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.passes.matching.patterns import Either, Op, Product, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Context, Declined, rewriting, rule

X = Value("x")


@rule(Op("neg", Op("neg", X, name="inner")))
def cancel(build, node, inner, x):
    return Declined("it is shared") if build.is_shared(inner) else x


def applied(graph, *rules):
    context = Context(Options().settings)
    return rewriting(*rules)(graph, context), context


def test_a_graph_in_which_no_rule_fires_is_kept_with_the_reasons():
    graph = parse_graph("graph(%x : f32[4]) { %a = neg(%x) %b = neg(%a) return %a, %b }")
    result, context = applied(graph, cancel)
    assert result is graph
    assert [(name, why) for name, _, why in context.declined] == [("cancel", "it is shared")]


def test_a_replacement_inherits_the_readers_of_what_it_replaces():
    graph = parse_graph(
        "graph(%x : f32[4]) { %e = exp(%x) %a = neg(%e) %b = neg(%a) %c = abs(%b) return %c, %b }"
    )
    seen = []
    look = rule(Op("abs", X))(lambda build, node, x: seen.append((x.op, build.is_shared(x, 2))))
    applied(graph, cancel, look)
    assert seen == [("exp", True)]


def test_equal_nodes_are_merged_and_constants_folded_though_no_rule_fires():
    graph = parse_graph("graph(%x : f32[2]) { %y = add(%x, f32[2](1, 2)) return %y }")
    (y,) = graph.outputs
    twins = graph.with_outputs([y, Node(y.op, y.inputs, y.attrs, y.types)])
    assert len(set(applied(twins, cancel)[0].outputs)) == 1
    unfolded = Graph((), (Node("neg", y.inputs[1:], {}, y.types),))
    assert applied(unfolded, cancel)[0].outputs[0].constant.numpy().tolist() == [-1, -2]


@pytest.mark.parametrize("factors", list(itertools.permutations(["%e", "%x", "f32[](2)"])))
def test_a_product_is_found_in_every_order_and_grouping(factors):
    pattern = Product(Either(Op("exp", X), Op("abs", X)), X, Scalar(2))
    replaced = rule(pattern)(lambda build, node, x: x)
    for products in ("%p = mul({}, {}) %y = mul(%p, {})", "%p = mul({1}, {2}) %y = mul({0}, %p)"):
        text = f"graph(%x : f32[4]) {{ %e = exp(%x) {products.format(*factors)} return %y }}"
        result, _ = applied(parse_graph(text), replaced)
        assert result.outputs == result.inputs
