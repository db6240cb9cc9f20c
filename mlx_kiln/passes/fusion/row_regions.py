"""Merges steps into row regions, each of which one kernel runs with a whole row at hand.

A region grows back from its last step, over steps that nothing else reads. So it has no further
results, and can make no cycle.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors, input_node, result_node, sources_of
from mlx_kiln.ir.ops.fusion import CHAIN, anchor_of, op_of, unfused
from mlx_kiln.ir.row_regions import reduces_rows, routes_of
from mlx_kiln.ir.table import is_local, is_view
from mlx_kiln.passes.fusion.grouping import not_generated
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.settings import KERNEL_TYPES, MAX_BUFFERS

_MOST_STEPS, _MOST_NODES, _MOST_REDUCTIONS = 48, 160, 8
"""These bound the text of a kernel."""


def merge_rows(graph: Graph, context: Context) -> Graph:
    """Return a fused graph with each row region as one step."""
    finder = _Finder(graph, context.settings.threshold("rows.elements"))
    if not (regions := finder.regions()):
        return graph
    context.fired["fuse_rows"] += len(regions)
    owners = {result: region for region in regions for result in region.results}
    new = {x: x for x in graph.inputs}

    def reads(node: Node) -> Sequence[Node]:
        return owners[node].operands if node in owners else node.inputs

    for node in ancestors(graph.outputs, set(graph.inputs), reads):
        if node in new:
            continue
        operands = tuple(new[x] for x in reads(node))
        if region := owners.get(node):
            body = region.body
            types, attrs = tuple(x.type for x in body.outputs), {"body": body, "by_rows": True}
            step = Node("fusion", operands, attrs, types, sources_of(body.nodes))
            new.update((x, result_node(step, i)) for i, x in enumerate(region.results))
        else:
            new[node] = node.reading(operands)
    return graph.with_outputs(new[x] for x in graph.outputs)


class _RowRegion:
    """Some steps as one body. `results` are those of their values that are read elsewhere."""

    def __init__(self, steps: Collection[Node], results: Sequence[Node]) -> None:
        self.results = results
        self.steps = list(
            ancestors(results, operands_of=lambda x: [y for y in x.inputs if y in steps])
        )
        read = dict.fromkeys(x for step in self.steps for x in step.inputs if x not in steps)
        self.operands = [x for x in read if x.scalar is None]
        inner = {x: input_node(f"in{i}", x.types[0]) for i, x in enumerate(self.operands)}
        parameters = tuple(inner.values())
        for step in self.steps:
            inner[step] = step.reading(tuple(inner.get(x, x) for x in step.inputs))
        # Each step has its own copy of the index maps that it reads.
        body = unfused(Graph(parameters, tuple(inner[x] for x in results)))
        self.body = _without_repeats(body)

    def is_sound(self, longest_row: int) -> bool:
        """Whether it is a row region, and one kernel has room for it."""
        routes, buffers = routes_of(self.body), len(self.operands) + len(self.results) + 2
        if not routes or len(routes) > _MOST_REDUCTIONS or len(self.body.nodes) > _MOST_NODES:
            return False
        most = longest_row * next(iter(routes.values())).rows
        return buffers <= MAX_BUFFERS and all(x.size <= min(most, 2**31 - 1) for x in self.results)


class _Finder:
    def __init__(self, graph: Graph, longest_row: int) -> None:
        self._graph, self._longest_row = graph, longest_row
        self._taken: set[Node] = set()
        self._after_reductions: set[Node] = set()
        """The steps that a row region could end with."""
        for step in graph.nodes:
            follows = not self._after_reductions.isdisjoint(step.inputs)
            if self._reduces(step) or (follows and self._may_join(step)):
                self._after_reductions.add(step)

    def regions(self) -> list[_RowRegion]:
        by_reader: dict[object, list[_RowRegion]] = {}
        for last in reversed(self._graph.nodes):
            may_end = last in self._after_reductions and last not in self._taken and _computes(last)
            if may_end and (region := self._ending_at(last)):
                self._taken.update(region.steps)
                self._add(by_reader.setdefault(self._only_reader(last) or region, []), region)
        return [region for siblings in by_reader.values() for region in siblings]

    def _add(self, siblings: list[_RowRegion], region: _RowRegion) -> None:
        """Join a region to one that the same step reads, as queries and keys, if both fit."""
        for index, other in enumerate(siblings):
            both = _RowRegion({*region.steps, *other.steps}, [*region.results, *other.results])
            if both.is_sound(self._longest_row):
                siblings[index] = both
                return
        siblings.append(region)

    def _only_reader(self, step: Node) -> Node | None:
        """Return the one step that reads a step's one result, through views."""
        while len(step.types) == self._graph.use_count(step) == len(self._graph.users[step]) == 1:
            (step,) = self._graph.users[step]
            if not is_view(step):
                return None if step in self._taken else step
        return None

    def _ending_at(self, last: Node) -> _RowRegion | None:
        """Return the largest region that ends with a step, if it has more than that one."""
        private = self._private_to(last)
        if sum(map(_computes, private)) < 2:
            return None
        results = [last, *(x for x in self._graph.users[last] if x.op == "result")]
        reductions, best = {last} if self._reduces(last) else set(), None
        for step in filter(self._reduces, private):
            steps = self._needed(private, reductions | {step}) | {*results}
            if step not in steps or sum(map(_computes, steps)) < 2:
                continue
            if (region := _RowRegion(steps, results)).is_sound(self._longest_row):
                reductions, best = reductions | {step}, region
        return best

    def _private_to(self, last: Node) -> list[Node]:
        """Return a step and those that only lead to it, each after all that read it."""
        found, graph = [last], self._graph
        for step in found:
            for x in step.inputs:
                is_private = not graph.is_output(x) and all(y in found for y in graph.users[x])
                is_new = x not in found and x not in self._taken and len(found) < _MOST_STEPS
                if is_private and is_new and (self._reduces(x) or self._may_join(x)):
                    found.append(x)
        return found

    def _needed(self, private: list[Node], reductions: set[Node]) -> set[Node]:
        """Return these reductions, the steps after them, and the chains that only they read."""
        after: set[Node] = set()
        for step in reversed(private):
            if step in reductions or not (after.isdisjoint(step.inputs) or self._reduces(step)):
                after.add(step)
        # A norm has taken its prologue already, and a smaller chain would be computed many times.
        sizes = {x.inputs[0].size for x in reductions if x.op == "reduce"}
        steps = {private[0]}
        for step in private[1:]:
            is_wanted = step in after or (step.size in sizes and not self._reduces(step))
            if is_wanted and steps.issuperset(self._graph.users[step]):
                steps.add(step)
        return {x for x in steps if x.op != "result" or x.inputs[0] in steps}

    def _reduces(self, step: Node) -> bool:
        node = anchor_of(step)
        if not reduces_rows(node) or not node.dtype.is_float or node.dtype not in KERNEL_TYPES:
            return False
        x = node.inputs[0]
        return 0 < x.size < 2**31 and x.shape[-1] <= self._longest_row

    def _may_join(self, step: Node) -> bool:
        """Whether a step has no anchor, and the emitter can write it."""
        if step.op == "result":
            return self._reduces(step.inputs[0]) or self._may_join(step.inputs[0])
        return op_of(step) == CHAIN or (is_local(step) and not not_generated(step))


def _computes(step: Node) -> bool:
    return not (is_view(step) or step.op == "result")


def _without_repeats(body: Graph) -> Graph:
    first: dict[Hashable, Node] = {}

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        return first.setdefault((node.op, operands, *node.attrs.items()), node.reading(operands))

    return body.mapped(rebuild)
