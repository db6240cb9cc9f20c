"""Applies rules to a graph, operands first, and to whatever the rules build."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mlx_kiln.ir import Builder, DType, Graph, Node, Shape
from mlx_kiln.ir.graph import ancestors, sources_of
from mlx_kiln.passes.matching.patterns import Op
from mlx_kiln.settings import Settings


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
    """The function takes the rewriter, the matched node, and the pattern's names as keywords."""
    return lambda replacement: Rule(pattern, replacement)


class Rewriter(Builder):
    """A builder that applies rules to each node that it makes."""

    def __init__(self, graph: Graph, rules: Sequence[Rule], context: Context) -> None:
        super().__init__()
        self.settings = context.settings
        self.consumers: Sequence[Node] = ()
        """The users, in the old graph, of the node that is being rewritten."""
        self._graph = graph
        self._context = context
        self._uses: Counter[Node] = Counter()
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for each in rules:
            for op in each.pattern.ops:
                self._rules[op].append(each)

    def run(self) -> Graph:
        graph, outputs = self._graph, set(self._graph.outputs)
        users, uses = graph.users, self._uses

        def rewritten(node: Node, operands: tuple[Node, ...]) -> Node:
            self.consumers = consumers = users[node]
            new = self.add(node) if operands == node.inputs else self.rebuild(node, operands)
            uses[new] = uses.get(new, 0) + len(consumers) + (node in outputs)
            return new

        result = graph.mapped(rewritten)
        # An unchanged graph keeps its order and its users, which are dear to find again.
        return graph if result.outputs == graph.outputs else result

    def is_shared(self, node: Node, uses: int = 1) -> bool:
        """Whether replacing one user would leave the node to be computed all the same."""
        return self._uses[node] > uses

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
        for each in self._rules.get(node.op, ()):
            if not each.pattern.may_match(node):
                continue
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
    """The pass that applies these rules."""
    return lambda graph, context: Rewriter(graph, rules, context).run()
