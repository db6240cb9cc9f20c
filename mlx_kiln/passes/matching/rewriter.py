"""Applies rules to a graph, operands first, and to whatever the rules build."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter

from mlx_kiln.ir import Builder, DType, Graph, Node, Shape
from mlx_kiln.ir.builder import is_foldable
from mlx_kiln.ir.graph import ancestors, sources_of
from mlx_kiln.passes.matching.patterns import Op
from mlx_kiln.settings import Settings

_op_of = attrgetter("op")


@dataclass(frozen=True)
class Declined:
    """Why a rewrite or a fusion did not happen, where a user might wonder."""

    reason: str


@dataclass
class Context:
    """A pass's settings, and its record of the rules that fired or declined."""

    settings: Settings
    fired: Counter[str] = field(default_factory=Counter)
    declined: list[tuple[str, tuple[str, ...], str]] = field(default_factory=list)
    """The rule, the source nodes, and the reason."""
    kept_wide: dict[str, str] = field(default_factory=dict)
    """The model's nodes that the pass has kept in float32, each with the reason."""


Replacement = Callable[..., "Node | Declined | None"]


@dataclass(frozen=True)
class Rule:
    """A pattern, and the function that replaces what it matches."""

    pattern: Op
    replacement: Replacement


def rule(pattern: Op) -> Callable[[Replacement], Rule]:
    """Make a rule of a function that takes the rewriter, the node and the pattern's names."""
    return lambda replacement: Rule(pattern, replacement)


class _RuleIndex:
    """Finds the rules that may match a node, by its op and its operands' ops."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.ops = {op for each in rules for op in each.pattern.ops}

        @lru_cache(1024)
        def rules_for(op: str, *read: str) -> list[Rule]:
            return [x for x in rules if x.pattern.admits(op) and x.pattern.may_read(read)]

        self.rules_for = rules_for


class Rewriter(Builder):
    """A builder that applies rules to each node that it makes."""

    def __init__(self, graph: Graph, rules: _RuleIndex, context: Context) -> None:
        super().__init__()
        self.settings = context.settings
        self._graph, self._context = graph, context
        self._ops, self._rules_for = rules.ops, rules.rules_for
        self._current: Node
        self._new: dict[Node, Node] = {}
        """For each old node that has been replaced."""
        self._old: dict[Node, list[Node]] = defaultdict(list)
        """For each replacement, the nodes that it stands for."""

    def finds_work(self) -> bool:
        """Whether any node, as it stands, would be folded or rewritten."""
        for node in self._graph.nodes:
            self._current = node
            if node.inputs and node.inputs[0].is_constant and is_foldable(node):
                return True
            if node.op in self._ops and self.improve(node) is not node:
                return True
        return False

    def run(self) -> Graph:
        graph, replaced = self._graph, self._new
        for node in graph.nodes:
            self._current, inputs = node, node.inputs
            new = self.add(node.reading(tuple(map(replaced.get, inputs, inputs))))
            if new is not node:
                replaced[node] = new
                self._old[new].append(node)
        return graph.with_outputs(replaced.get(x, x) for x in graph.outputs)

    @property
    def consumers(self) -> Sequence[Node]:
        """The users, in the old graph, of the node that is being rewritten."""
        return self._graph.users[self._current]

    def is_shared(self, node: Node, uses: int = 1) -> bool:
        """Whether replacing one user would leave the node to be computed all the same."""
        graph = self._graph
        is_kept = node.op != "input" and node in graph.users and node not in self._new
        old = [node] * (is_kept and node is not self._current) + self._old.get(node, [])
        return sum(map(graph.use_count, old)) > uses

    def absorb(self, *nodes: Node) -> None:
        """Let what the current rule builds also stand for these nodes."""
        self.sources = tuple(dict.fromkeys(sources_of(nodes) + self.sources))

    def absorb_between(self, root: Node, *leaves: Node) -> None:
        self.absorb(*ancestors([root], leaves))

    def full(self, shape: Shape, value: float, dtype: DType) -> Node:
        """Return a filled tensor. Layers share it, so it carries the names of none."""
        with self.standing_for(()):
            return super().full(shape, value, dtype)

    def improve(self, node: Node) -> Node:
        if node.op not in self._ops:
            return node
        for each in self._rules_for(node.op, *map(_op_of, node.inputs)):
            name = each.replacement.__name__
            for bound in each.pattern.matches(node, {}):
                outer, self.sources = self.sources, node.sources
                outcome = each.replacement(self, node, **bound)
                self.sources = outer
                if isinstance(outcome, Declined):
                    self._context.declined.append((name, node.sources, outcome.reason))
                    break
                if outcome is not None and outcome.type == node.type:
                    self._context.fired[name] += 1
                    return outcome
        return node


def rewriting(*rules: Rule) -> Callable[[Graph, Context], Graph]:
    """Return the pass that applies these rules. It rebuilds a graph only if one of them fires."""
    index = _RuleIndex(rules)

    def apply(graph: Graph, context: Context) -> Graph:
        trial = Context(context.settings)
        if graph.has_twins or Rewriter(graph, index, trial).finds_work():
            return Rewriter(graph, index, context).run()
        context.declined += trial.declined
        return graph

    return apply
