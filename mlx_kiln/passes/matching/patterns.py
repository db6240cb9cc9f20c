"""Patterns over nodes. A match yields the nodes that the pattern names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import mlx.core as mx

from mlx_kiln.ir import Node, traits

Bindings = dict[str, Node]


class Pattern(Protocol):
    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]: ...


def _bind(name: str | None, node: Node, bound: Bindings) -> Iterator[Bindings]:
    if name is None:
        yield bound
    elif bound.get(name, node) is node:
        yield {**bound, name: node}


def _each(
    patterns: Sequence[Pattern], nodes: Sequence[Node], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for partial in patterns[0].matches(nodes[0], bound):
        yield from _each(patterns[1:], nodes[1:], partial)


class Value:
    """Any node. Two uses of one name must be the same node."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        return _bind(self.name, node, bound)


ANY = Value()


class Scalar(Value):
    """A one-element constant; if `value` is given, that value as closely as its type can say."""

    def __init__(self, value: float | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self.value = value

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        if node.scalar is None:
            return
        inexact = node.dtype.is_float and (self.value or 0) * 2 % 1 != 0
        tolerance = mx.finfo(node.dtype.mlx).eps if inexact else 0.0
        if self.value is None or math.isclose(node.scalar, self.value, rel_tol=tolerance):
            yield from _bind(self.name, node, bound)


class Op:
    """One of some ops. With no operand patterns, any operands will do."""

    def __init__(self, ops: str | Sequence[str], *operands: Pattern, name: str | None = None):
        self.ops = (ops,) if isinstance(ops, str) else tuple(ops)
        self.operands = operands
        self.name = name
        self._operand_ops = [x.ops for x in operands if type(x) is Op] if type(self) is Op else []

    def may_match(self, node: Node) -> bool:
        """Whether a node's operands have the ops that it asks for. It is a quick first test."""
        return not any(map({x.op for x in node.inputs}.isdisjoint, self._operand_ops))

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        if node.op not in self.ops or len(self.operands) not in (0, len(node.inputs)):
            return
        for named in _bind(self.name, node, bound):
            for operands in self._orders(node):
                yield from _each(self.operands, operands, named)

    def _orders(self, node: Node) -> Iterator[Sequence[Node]]:
        yield node.inputs
        if self.operands and traits(node).commutative:
            yield node.inputs[::-1]


class Product(Op):
    """Factors multiplied in any order and any grouping."""

    def __init__(self, *factors: Pattern) -> None:
        super().__init__("mul", *factors)

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        for factors in _factorings(node, len(self.operands)):
            for order in itertools.permutations(factors):
                yield from _each(self.operands, order, bound)


def _factorings(node: Node, count: int) -> Iterator[tuple[Node, ...]]:
    if count == 1:
        yield (node,)
    elif node.op == "mul":
        for split in range(1, count):
            for left in _factorings(node.inputs[0], split):
                for right in _factorings(node.inputs[1], count - split):
                    yield left + right


class Either:
    def __init__(self, *options: Pattern) -> None:
        self.options = options

    def matches(self, node: Node, bound: Bindings) -> Iterator[Bindings]:
        for option in self.options:
            yield from option.matches(node, bound)


def maybe_cast(pattern: Pattern) -> Pattern:
    return Either(Op("cast", pattern), pattern)
