"""Replaces weights, and whatever is derived from them, in graphs and in recorded facts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.facts import Facts
from mlx_kiln.ir.graph import Graph, Node, ancestors


class Substitution:
    """Whatever does not depend on a replaced weight stays the very same object."""

    def __init__(self, replacements: Mapping[Constant, Constant]) -> None:
        self._constants = dict(replacements)
        self._nodes: dict[Node, Node] = {}

    def constant(self, old: Constant) -> Constant:
        if old not in self._constants:
            derive, operands = old.lineage or (None, ())
            new = tuple(map(self.constant, operands))
            self._constants[old] = derive(*new) if derive and new != operands else old
        return self._constants[old]

    def nodes(self, roots: Iterable[Node]) -> tuple[Node, ...]:
        roots = tuple(roots)
        for old in ancestors(roots, self._nodes):
            inputs = tuple(self._nodes[x] for x in old.inputs)
            attrs = {key: self._value(value) for key, value in old.attrs.items()}
            is_same = inputs == old.inputs and all(attrs[key] is old.attrs[key] for key in attrs)
            self._nodes[old] = (
                old if is_same else Node(old.op, inputs, attrs, old.types, old.sources, old.choice)
            )
        return tuple(self._nodes[root] for root in roots)

    def graph(self, old: Graph) -> Graph:
        outputs = self.nodes(old.outputs)
        return old if outputs == old.outputs else replace(old, outputs=outputs)

    def _value(self, value: Any) -> Any:
        if isinstance(value, Constant):
            return self.constant(value)
        return self.graph(value) if isinstance(value, Graph) else value

    def facts(self, old: Facts) -> Facts | None:
        """The same facts about the new weights; None if one of them does not hold."""
        new = Facts(set(map(self.constant, old.read)))
        if not all(_are_equal(constant, self.constant(constant)) for constant in old.read):
            return None
        for (question, arguments), answer in old.answers.items():
            others = tuple(map(self._value, arguments))
            if others != arguments and question(*others) != answer:
                return None
            new.answers[question, others] = answer
        return new


def _are_equal(a: Constant, b: Constant) -> bool:
    return a is b or (a.type == b.type and a.numpy().tobytes() == b.numpy().tobytes())


def _outline(weight: Constant) -> tuple[object, ...]:
    """All that a pass may know of a weight without reading it."""
    return weight.name, weight.type, weight.is_borrowed, type(weight)


def substitution_between(old: Graph, new: Graph) -> Substitution | None:
    """What turns one graph into the other, if they differ in their weights' values alone."""
    pairs: dict[Constant, Constant] = {}

    def match(a: Any, b: Any) -> bool:
        if isinstance(a, Constant) and isinstance(b, Constant):
            is_weight = a.name and _outline(a) == _outline(b)
            return bool(is_weight or _are_equal(a, b)) and pairs.setdefault(a, b) is b
        if not (isinstance(a, Graph) and isinstance(b, Graph)):
            return bool(a is b or a == b)
        ours, theirs = (*a.inputs, *a.nodes), (*b.inputs, *b.nodes)
        twins = dict(zip(ours, theirs, strict=False))
        return (
            (len(ours), a.output_names) == (len(theirs), b.output_names)
            and tuple(map(twins.get, a.outputs)) == b.outputs
            and all(
                (x.op, tuple(map(twins.get, x.inputs)), x.types, x.sources, x.attrs.keys())
                == (y.op, y.inputs, y.types, y.sources, y.attrs.keys())
                and all(match(value, y.attrs[key]) for key, value in x.attrs.items())
                for x, y in twins.items()
            )
        )

    return Substitution(pairs) if match(old, new) else None
