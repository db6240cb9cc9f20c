"""Finds the parts of a graph that compute a statistic, whose sums overflow or cancel in half."""

from __future__ import annotations

from mlx_kiln.ir import Graph, Kind, Node, kind_of
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.elementwise import is_square
from mlx_kiln.ir.table import is_local, is_view
from mlx_kiln.passes.normalising.token_sums import SUMS, is_never_negative, normalises, token_sums

_PRODUCTS = ("conv", "matmul")
_MAY_BE_MEANS = ("pool", *_PRODUCTS)


def variables(node: Node) -> set[Node]:
    return {x for x in node.inputs if x.dtype.is_float and not x.is_constant}


def parts_of_statistics(graph: Graph) -> set[Node]:
    """Sums and means, the terms that they add up, and what applies them."""
    found = token_sums(graph)
    statistics = _covariances(graph) | {node for node in found if not normalises(node)}
    for node in graph.nodes:
        terms = _terms_added_by(node, graph)
        if _is_statistic(node, terms, statistics):
            statistics.add(node)
            found.update(terms)
        elif is_local(node) and not statistics.isdisjoint(node.inputs):
            (statistics if variables(node) <= statistics else found).add(node)
    return found | statistics


def _is_statistic(node: Node, terms: list[Node], earlier: set[Node]) -> bool:
    if node.op in SUMS:
        return node.attrs.get("how") not in ("max", "min")
    if node.op in _MAY_BE_MEANS:
        reads_one = bool(terms) or _averaged(node) in earlier
        return _is_gram_matrix(node) or (reads_one and _is_mean(node))
    return bool(terms) and variables(node) - {*terms} <= earlier


def _terms_added_by(node: Node, graph: Graph) -> list[Node]:
    if node.op in SUMS:
        x = node.inputs[0]
        is_dot_product = x.op == "mul" and len(graph.users[x]) == 1
        return _terms(x) or [x] * is_dot_product
    if node.op in _MAY_BE_MEANS:
        return _terms(_averaged(node))
    return [*filter(_is_term, variables(node))] if node.op == "add" else []


def _is_term(x: Node) -> bool:
    return is_square(x) or x.op in ("exp", "pow")


def _terms(x: Node, depth: int = 5) -> list[Node]:
    """The nodes from a square, a power or an exponential up to this one, if it is that near."""
    if _is_term(x):
        return [x] if x.op == "mul" else [x, *filter(is_local, x.inputs[:1])]
    nearer = (_terms(operand, depth - 1) for operand in x.inputs if depth and is_local(x))
    paths = [node for path in nearer for node in path]
    return [x, *paths] if paths else []


def _is_gram_matrix(node: Node) -> bool:
    def unmoved(x: Node) -> Node:
        return unmoved(x.inputs[0]) if is_view(x) and x.op != "slice" else x

    return node.op == "matmul" and unmoved(node.inputs[0]) is unmoved(node.inputs[1])


def _is_mean(node: Node) -> bool:
    """Whether it is an average pool, or a product with no negative weight, such as a blur."""
    if node.op not in _PRODUCTS:
        return node.op == "pool" and node.attrs["how"] not in ("max", "min")
    weights = (x.constant for x in node.inputs[:2] if x.is_constant)
    return any(ask(is_never_negative, weight) for weight in weights)


def _averaged(node: Node) -> Node:
    """Return the operand that a mean averages. A product may have its weight on the left."""
    return node.inputs[1 if node.op in _PRODUCTS and node.inputs[0].is_constant else 0]


def _covariances(graph: Graph) -> set[Node]:
    """In `blur(x * y) - blur(x) * blur(y)`, all between x and y and the difference."""
    found: set[Node] = set()
    candidates: set[Node] = set()  # so that the weights of no other product are read
    for node in graph.nodes:
        moves_one = kind_of(node) is Kind.INDEX_MAP and not candidates.isdisjoint(node.inputs)
        if node.op in _MAY_BE_MEANS or moves_one:
            candidates.add(node)
        elif (
            node.op == "mul" and candidates >= {*node.inputs} and all(map(_averaging, node.inputs))
        ):
            differences = [user for user in graph.users[node] if user.op in ("add", "sub")]
            means = (x for reader in (node, *differences) for x in reader.inputs)
            found.update([node], *map(_averaging, means))
    return found


def _averaging(value: Node) -> set[Node]:
    """The means and moves that make a value, with any product that they start from."""

    def passed_on(node: Node) -> tuple[Node, ...]:
        if kind_of(node) is Kind.INDEX_MAP:
            return node.inputs
        return (_averaged(node),) if _is_mean(node) else ()

    path = set(ancestors([value], operands_of=passed_on))
    return {x for x in path if x.op == "mul" or passed_on(x)} if any(map(_is_mean, path)) else set()
