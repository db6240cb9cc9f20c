"""Recognises activations that exporters spell out."""

from __future__ import annotations

import math

from mlx_kiln.ir import Graph, Node
from mlx_kiln.passes.matching.patterns import Either, Op, Product, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.raise_atan2 import atan2

X = Value("x")
_OVER_ROOT_2 = Either(Op("div", X, Scalar(math.sqrt(2))), Op("mul", X, Scalar(math.sqrt(0.5))))
_CUBIC = Op("add", X, Product(Scalar(0.044715), X, X, X))
_TANH = Op("tanh", Op("mul", Scalar(math.sqrt(2 / math.pi)), _CUBIC))


def _raised(build: Rewriter, op: str, node: Node, x: Node) -> Node:
    build.absorb_between(node, x)
    return build.emit(op, x)


@rule(Op("mul", X, Op("sigmoid", X)))
def silu(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "silu", node, x)


@rule(Product(Op("add", Op("erf", _OVER_ROOT_2), Scalar(1)), X, Scalar(0.5)))
def gelu(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "gelu", node, x)


@rule(Product(Op("add", _TANH, Scalar(1)), X, Scalar(0.5)))
def gelu_tanh(build: Rewriter, node: Node, x: Node) -> Node:
    return _raised(build, "gelu_tanh", node, x)


def raise_activations(graph: Graph, context: Context) -> Graph:
    # The search for atan2 starts from every sum, which few graphs need pay for.
    rare = [atan2] if any(node.op == "atan" for node in graph.nodes) else []
    return rewriting(silu, gelu, gelu_tanh, *rare)(graph, context)
