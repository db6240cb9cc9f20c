"""Recognises activations that exporters spell out."""

from __future__ import annotations

import math

from mlx_kiln.ir import Graph, Node
from mlx_kiln.passes.matching.patterns import Either, Op, Pattern, Product, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.raise_atan2 import atan2

X = Value("x")
_OVER_ROOT_2 = Either(Op("div", X, Scalar(math.sqrt(2))), Op("mul", X, Scalar(math.sqrt(0.5))))
_TWICE_THE_GATE = Op("add", Op("erf", _OVER_ROOT_2), Scalar(1))


def _twice_the_tanh_gate(x: Pattern) -> Op:
    cubic = Op("add", x, Product(Scalar(0.044715), x, x, x))
    return Op("add", Op("tanh", Op("mul", Scalar(math.sqrt(2 / math.pi)), cubic)), Scalar(1))


_CLIPPED = Op("minimum", Op("maximum", X, Scalar(-10)), Scalar(10))
_GATE = Value("gate")
_HELD = Either(Op("stop_gradient", _GATE), _GATE)


def _raised(build: Rewriter, op: str, node: Node, x: Node) -> Node:
    build.absorb_between(node, x)
    return build.emit(op, x)


@rule(Op("mul", X, Op("sigmoid", X)))
def silu(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "silu", node, x)


@rule(Product(_TWICE_THE_GATE, X, Scalar(0.5)))
def gelu(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "gelu", node, x)


@rule(Op("div", Op("mul", _TWICE_THE_GATE, X), Scalar(2)))
def gelu_by_division(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "gelu", node, x)


@rule(Product(_twice_the_tanh_gate(X), X, Scalar(0.5)))
def gelu_tanh(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "gelu_tanh", node, x)


@rule(
    Op(
        "add",
        Product(_HELD, X, Scalar(0.5)),
        Product(Op("sub", _GATE, _HELD), _CLIPPED, Scalar(0.5)),
    )
)
def gelu_tanh_in_mlx(build: Rewriter, node: Node, x: Node, gate: Node) -> Node | None:
    """Raise MLX's form, which clips where the gate is flat and adds a zero for its gradient."""
    is_gate = any(_twice_the_tanh_gate(_CLIPPED).matches(gate, {"x": x}))
    return _raised(build, "gelu_tanh", node, x) if is_gate else None


def raise_activations(graph: Graph, context: Context) -> Graph:
    # These searches start from every sum, which few graphs need pay for.
    ops, by_sign = {node.op for node in graph.nodes}, {"atan": atan2, "minimum": gelu_tanh_in_mlx}
    rare = [each for op, each in by_sign.items() if op in ops]
    return rewriting(silu, gelu, gelu_by_division, gelu_tanh, *rare)(graph, context)
