"""Patterns over nodes. A match gives the nodes that the pattern names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import mlx.core as mx

from mlx_kiln.ir import Node, traits

Bindings = dict[str, Node]


class Pattern(Protocol):
    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        """Return each way in which a node matches, as `bound` with further names."""

    def admits(self, op: str) -> bool:
        """Whether it could match a node of this op."""


def _each(patterns: Sequence[Pattern], nodes: Sequence[Node], bound: Bindings) -> list[Bindings]:
    found = [bound]
    for pattern, node in zip(patterns, nodes, strict=False):
        if len(found) == 1:
            found = pattern.matches(node, found[0])
        elif found:
            found = [each for partial in found for each in pattern.matches(node, partial)]
    return found


class Value:
    """Any node. Two uses of one name must be the same node."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        if self.name is None:
            return [bound]
        return [{**bound, self.name: node}] if bound.get(self.name, node) is node else []

    def admits(self, op: str) -> bool:
        return True


ANY = Value()


class Scalar(Value):
    """A one-element constant; if `value` is given, that value as closely as its type can say."""

    def __init__(self, value: float | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self.value = value

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        if (scalar := node.scalar) is None:
            return []
        inexact = node.dtype.is_float and (self.value or 0) * 2 % 1 != 0
        tolerance = mx.finfo(node.dtype.mlx).eps if inexact else 0.0
        is_close = self.value is None or math.isclose(scalar, self.value, rel_tol=tolerance)
        return super().matches(node, bound) if is_close else []

    def admits(self, op: str) -> bool:
        return op == "constant"


class Op:
    """One of some ops. With no operand patterns, any operands will do."""

    def __init__(self, ops: str | Sequence[str], *operands: Pattern, name: str | None = None):
        self.ops = frozenset([ops] if isinstance(ops, str) else ops)
        self.operands, self._itself = operands, Value(name)

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        if node.op not in self.ops:
            return []
        named, operands, inputs = self._itself.matches(node, bound), self.operands, node.inputs
        if not (named and operands):
            return named
        if len(operands) != len(inputs):
            return []
        if len(operands) == 1:
            return operands[0].matches(inputs[0], named[0])
        found = _each(operands, inputs, named[0])
        return (
            found + _each(operands, inputs[::-1], named[0]) if traits(node).commutative else found
        )

    def admits(self, op: str) -> bool:
        return op in self.ops

    def may_read(self, ops: Sequence[str]) -> bool:
        """Whether it could match a node whose operands have these ops."""
        return all(any(map(operand.admits, ops)) for operand in self.operands)


class Product(Op):
    """Factors multiplied in any order and any grouping."""

    def __init__(self, *factors: Pattern) -> None:
        super().__init__("mul", *factors)

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        return [
            each
            for factors in _factorings(node, len(self.operands))
            for order in itertools.permutations(factors)
            for each in _each(self.operands, order, bound)
        ]

    def may_read(self, ops: Sequence[str]) -> bool:
        return "mul" in ops or super().may_read(ops)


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

    def matches(self, node: Node, bound: Bindings) -> list[Bindings]:
        return [each for option in self.options for each in option.matches(node, bound)]

    def admits(self, op: str) -> bool:
        return any(option.admits(op) for option in self.options)


def maybe_cast(pattern: Pattern) -> Pattern:
    return Either(Op("cast", pattern), pattern)
