"""Decides what a backward pass computes again, so that the forward pass need not keep it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from mlx_kiln.ir import Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.gradients import backward_nodes
from mlx_kiln.ir.table import is_local, is_view, multiplies
from mlx_kiln.passes.matching.rewriter import Context

_LONGEST_CHAIN = 12
_MOST_SOURCES = 2
"""Tensors that a chain may read. With more, reading its result would be cheaper."""
_BROADCAST = 4
"""An operand that is this many times smaller than its reader is kept, as a statistic is."""
_ROW_OPS = ("layer_norm", "rms_norm", "l2_norm")


def recompute(graph: Graph, context: Context) -> Graph:
    """Repeat in the backward pass each value that one pass over kept values would give."""
    if not (backward := backward_nodes(graph)):
        return graph
    kept = _kept(graph, backward)
    levels = graph.depths(multiplies)
    copies: dict[Hashable, dict[Node, Node]] = defaultdict(dict)

    def copy(x: Node, made: dict[Node, Node]) -> Node:
        if x in kept or not x.inputs:
            return x
        if x not in made:
            context.fired["recompute"] += 1
            made[x] = replace(x, inputs=tuple(copy(y, made) for y in x.inputs))
        return made[x]

    def operands(node: Node) -> Iterator[Node]:
        # Readers between the same two products share a copy, which then fuses into their kernel.
        made = copies[levels[node], kind_of(node) is Kind.ANCHOR]
        return (x if x in backward else copy(x, made) for x in node.inputs)

    return _rewired(graph, backward, operands)


def _rewired(graph: Graph, readers: set[Node], operands: Callable[[Node], Iterator[Node]]) -> Graph:
    """Give the `readers`, and so all that depends on them, other operands."""
    new: dict[Node, Node] = {}
    for node in filter(readers.__contains__, graph.nodes):
        new[node] = node.reading(tuple(new.get(x, x) for x in operands(node)))
    return graph.with_outputs(new.get(x, x) for x in graph.outputs)


def _is_cheap(node: Node) -> bool:
    """Whether it fuses into a kernel that reads it, or that holds its rows."""
    is_of_rows = node.op == "reduce" and node.attrs["axes"] == (node.rank - 1,)
    return (is_local(node) and node.op != "interleave") or is_of_rows or node.op in _ROW_OPS


def _is_side_operand(x: Node, reader: Node) -> bool:
    is_small = _BROADCAST * x.size <= reader.size and kind_of(reader) is not Kind.INDEX_MAP
    return is_small and x.shape[-1:] != (1,)  # a row's statistic comes with the row


def _worth_keeping(side: Node) -> Node:
    """Return what lies beneath views and widening, which a kernel does as it loads."""
    widens = side.op == "cast" and side.inputs[0].dtype.is_half
    return _worth_keeping(side.inputs[0]) if widens or is_view(side) else side


def _kept(graph: Graph, backward: set[Node]) -> set[Node]:
    """Return the forward values that stay alive: those that follow from no earlier one cheaply."""
    needed = {x for node in backward for x in node.inputs} - backward
    for node in reversed(graph.nodes):
        if node in needed and kind_of(node) is Kind.INDEX_MAP and _is_cheap(node):
            needed.update(node.inputs)
    kept: set[Node] = set()

    def chain(node: Node) -> list[Node]:
        """The nodes back to kept values. It stops once it is too long."""
        found = [node]
        for each in found:
            if len(found) <= _LONGEST_CHAIN:
                large = (x for x in each.inputs if x.inputs and not _is_side_operand(x, each))
                found += [x for x in dict.fromkeys(large) if x not in kept and x not in found]
        return found

    for node in (x for x in graph.nodes if x in needed and x.inputs):
        if kind_of(node) is Kind.INDEX_MAP and _is_cheap(node):
            continue  # its operands are needed in its place
        nodes = chain(node)
        sides = {x for each in nodes for x in each.inputs if _is_side_operand(x, each)}
        sources = {x for each in nodes for x in each.inputs if not x.is_constant} - sides
        is_short = len(nodes) <= _LONGEST_CHAIN and len(sources - {*nodes}) <= _MOST_SOURCES
        kept |= {*map(_worth_keeping, sides)} if is_short and all(map(_is_cheap, nodes)) else {node}
    return kept


def checkpointed(graph: Graph, runs: int) -> Graph:
    """Cut the forward pass into runs that keep equally much, and do all but the last again.

    Then only what passes from one run to another stays alive, besides one run's own values.
    """
    backward, levels = backward_nodes(graph), graph.depths(multiplies)
    ends = (x for x in graph.nodes if x not in backward and not _is_cheap(x))
    forward = {x for x in ancestors(ends) if x.inputs}
    kept = {x for node in graph.nodes if node not in forward for x in node.inputs} & forward
    by_level = [0] * (max(levels.values()) + 1)
    for x in kept:
        by_level[levels[x]] += x.type.nbytes
    total = max(1, sum(by_level))
    # Counted from the end, so that the run which is not repeated is a full one.
    run_of = [runs * sum(by_level[level + 1 :]) // total for level in range(len(by_level))]

    def stays(x: Node) -> bool:
        readers = [y for y in graph.users[x] if y in forward]
        is_passed_on = any(run_of[levels[y]] != run_of[levels[x]] for y in readers)
        is_small = any(_is_side_operand(x, y) for y in readers) or x.op == "norm_factors"
        return (
            not run_of[levels[x]] or is_small or (is_passed_on and (x in kept or not _is_cheap(x)))
        )

    again: dict[Node, Node] = {}
    for node in (x for x in graph.nodes if x in forward and not stays(x)):
        again[node] = replace(node, inputs=tuple(again.get(x, x) for x in node.inputs))
    readers = {x for x in graph.nodes if x not in forward}
    return _rewired(graph, readers, lambda node: (again.get(x, x) for x in node.inputs))
