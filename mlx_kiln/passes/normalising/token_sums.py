"""Finds products that sum over tokens or pixels and are normalised, before or after.

Normalised after, as in linear attention, the sum grows with the image and overflows in half.
Normalised before, as in a soft-argmax, its weights are too small for half, and its result is often
a coordinate. A layer sums over channels, whose number the weights were trained for.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from mlx_kiln.ir import Constant, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.table import is_local, multiplies

SUMS = ("reduce", "cumulative")
_FEW_TERMS = 16
"""Shares of so few are large enough for half."""
_COORDINATES = 4
"""The most columns of a grid."""
_WIDEST_HEAD = 128
"""Attention with wider heads than this, and than its rows, sums over pixels."""
_SATURATING = ("sigmoid", "tanh")


class _Sizes(NamedTuple):
    """Of a product: the terms of each sum, and the two sides of its result."""

    terms: int
    shorter: int
    longer: int


def token_sums(graph: Graph) -> set[Node]:
    """Return the products that sum over tokens, with all up to what normalises them."""
    activations = set(ancestors(graph.inputs, operands_of=lambda x: graph.users.get(x, ())))
    products = {x: sizes for x in graph.nodes if (sizes := _sizes(x, activations))}
    found = {x for x in graph.nodes if x.op == "attention" and _attends_over_pixels(x)}
    for node in graph.nodes:
        if _is_weighted_mean(node, products.get(node)):
            found.update(*(shares | {node} for x in node.inputs[:2] if (shares := _shares(x))))
    return found | _normalised_afterwards(graph, products, activations)


def is_never_negative(constant: Constant) -> bool:
    return bool((constant.numpy() >= 0).all())


def normalises(node: Node) -> bool:
    """Whether it is a norm or a softmax, whose result has the same size whatever its operand's."""
    return node.op == "softmax" or (traits(node).scales_channels and not multiplies(node))


def _sizes(node: Node, activations: set[Node]) -> _Sizes | None:
    """Return a product's sizes; None for a layer, and for what is no product."""
    if node.op == "matmul":
        sides = sorted(node.shape[-2:])
        pairs = zip(node.inputs, node.shape[-2:], strict=False)
        is_layer = any(x not in activations and side > _COORDINATES for x, side in pairs)
        left = node.inputs[0]
        pools = left.is_constant and is_layer and ask(is_never_negative, left.constant)
        return None if is_layer and not pools else _Sizes(node.inputs[0].shape[-1], *sides)
    if node.op != "conv":
        return None
    (x, weight, *_), positions = node.inputs, math.prod(node.shape[1:-1])
    outputs, terms = node.shape[-1] // node.attrs["groups"], math.prod(weight.shape[1:])
    sees_all = positions == 1 < math.prod(x.shape[1:-1])
    is_product = weight in activations and (sees_all or terms == weight.shape[-1])
    if is_product or (sees_all and outputs <= _COORDINATES):
        return _Sizes(terms, *sorted((positions, outputs)))
    return None


def _attends_over_pixels(attention: Node) -> bool:
    """Whether its scores compare channels, or its values are a grid."""
    q, k, v = attention.inputs[:3]
    has_grid = v.shape[3] <= _COORDINATES and v.shape[3] < q.shape[3]
    return has_grid or q.shape[3] > max(q.shape[1], k.shape[1], _WIDEST_HEAD)


def _is_weighted_mean(node: Node, sizes: _Sizes | None) -> bool:
    """Whether it pools its operands, should one of them be shares of a whole."""
    if node.op in SUMS:
        return _adds(node)
    if sizes is None or sizes.terms <= _FEW_TERMS:
        return False
    return sizes.terms > sizes.longer or sizes.shorter <= _COORDINATES


def _factors(node: Node) -> tuple[Node, ...]:
    """The operands that it only moves or multiplies."""
    return node.inputs if kind_of(node) is Kind.INDEX_MAP or node.op in ("mul", "cast") else ()


def _shares(x: Node) -> set[Node]:
    """The nodes from a long softmax or a division by a sum up to this one, if there is either."""

    def carried(node: Node) -> tuple[Node, ...]:
        return node.inputs if _adds(node) else _factors(node)

    found: set[Node] = set()
    for node in ancestors([x], operands_of=carried):
        is_softmax = node.op == "softmax" and node.shape[-1] > _FEW_TERMS
        is_quotient = node.op == "div" and _FEW_TERMS * node.inputs[1].size < node.size
        if is_softmax or (is_quotient and _is_sum(node.inputs[1])) or found & {*carried(node)}:
            found.add(node)
    return found


def _is_sum(x: Node) -> bool:
    """Whether it is a sum, or a sum kept from zero. A deviation is not."""

    def guarded(node: Node) -> tuple[Node, ...]:
        is_guard = node.op in ("add", "maximum") and any(y.is_constant for y in node.inputs)
        return node.inputs if is_guard or node.op in ("reshape", "transpose", "cast") else ()

    return any(node.op in SUMS for node in ancestors([x], operands_of=guarded))


def _totals(graph: Graph, products: dict[Node, _Sizes], activations: set[Node]) -> set[Node]:
    """Sums that leave a small result, and what follows from them and from products with them."""
    found: set[Node] = set()
    for node in graph.nodes:
        reads_one = not found.isdisjoint(node.inputs)
        if node in products and not any(map(_is_softmax, node.inputs)):
            is_total = reads_one or products[node].terms > max(products[node].longer, _FEW_TERMS)
        elif node.op in SUMS:
            is_total = _adds(node) and node.size < node.inputs[0].size / _FEW_TERMS
        else:
            is_total = (
                reads_one and is_local(node) and activations.intersection(node.inputs) <= found
            )
        if is_total and not _divides(node, activations):
            found.add(node)
    return found


def _normalised_afterwards(
    graph: Graph, products: dict[Node, _Sizes], activations: set[Node]
) -> set[Node]:
    totals = _totals(graph, products, activations)
    raw: set[Node] = set()  # what follows from a product, and has not been normalised yet
    long: set[Node] = set()  # the part of that which follows from a sum over tokens
    ends = list(totals.intersection(products))  # their other factor may have been divided already
    for node in graph.nodes:
        reads_long = not long.isdisjoint(node.inputs)
        if reads_long and (normalises(node) or _divides(node, activations)):
            ends.append(node)
            continue
        if reads_long and _shrinks(node):  # by the count, perhaps; a division may still follow
            ends.append(node)
        is_projection = node.op == "matmul" and node.inputs[0] in totals
        is_passed_on = (is_local(node) and node.op not in _SATURATING) or node.op in SUMS
        if node in products and not any(map(_is_softmax, node.inputs)):
            raw.add(node)
            if reads_long or products[node].terms >= products[node].shorter:
                long.add(node)
        elif (is_passed_on or is_projection) and node.dtype.is_float:
            for stage in (raw, long):
                if not stage.isdisjoint(node.inputs):
                    stage.add(node)
    return set(ancestors(ends, operands_of=lambda node: [x for x in node.inputs if x in raw]))


def _adds(node: Node) -> bool:
    return node.op in SUMS and node.attrs.get("how") not in ("max", "min")


def _is_softmax(x: Node) -> bool:
    is_copy = kind_of(x) is Kind.INDEX_MAP or x.op == "cast"
    return _is_softmax(x.inputs[0]) if is_copy else x.op == "softmax"


def _divides(node: Node, activations: set[Node]) -> bool:
    """Whether it divides by an activation, or has a factor that does."""

    def is_inverse(x: Node) -> bool:
        if x.op == "pow":
            return x.inputs[0] in activations and (x.inputs[1].scalar or 0) < 0
        return x.op == "div" and x.inputs[1] in activations

    if node.op not in ("mul", "matmul"):
        return is_inverse(node)
    return any(map(is_inverse, ancestors(node.inputs, operands_of=_factors)))


def _shrinks(node: Node) -> bool:
    is_mean = node.op == "reduce" and node.attrs["how"] == "mean"
    is_scaling = node.op == "mul" and any(abs(x.scalar or 1) < 1 for x in node.inputs)
    return is_mean or is_scaling or node.op == "div"
