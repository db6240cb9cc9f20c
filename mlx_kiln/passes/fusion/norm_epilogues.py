"""Moves a norm over channels, and its activation, into the step of the convolution before it.

The step then stores what the next layer reads, and an app's cache, and the norm takes no pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlx_kiln.ir import Builder, Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors, input_node, maker_of, result_node, sources_of
from mlx_kiln.ir.ops.fusion import anchor_of, op_of
from mlx_kiln.passes.fusion.open_norms import by_row_factors
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.settings import MAX_BUFFERS, Fusions

_NORMS = ("rms_norm", "l2_norm")
"""Those that need only a row's sum of squares."""
_SPARE_BUFFERS = 10
"""For the sizes, and for the convolution's own scratch."""


def conv_before(norm: Node) -> Node | None:
    """Return the convolution of an unfused graph whose epilogue a norm could join."""
    if norm.op not in _NORMS:
        return None
    x = _unsliced(norm.inputs[0])

    def epilogue(y: Node) -> list[Node]:
        is_elementwise = kind_of(y) is Kind.ELEMENTWISE
        return [z for z in y.inputs if is_elementwise and z.shape == x.shape]

    # Past a residual there are earlier ones. The nearest has the step that makes the operand.
    nearest = [x]
    for y in nearest:
        if y.op == "conv":
            return y
        nearest += [z for z in epilogue(y) if z not in nearest]
    return None


def merge_norms(graph: Graph, context: Context, fusions_of: Callable[[Node], Fusions]) -> Graph:
    """Return a fused graph in which each convolution that can has taken in the norm after it."""
    readers: dict[Node, list[Node]] = {}
    for step in graph.nodes:
        if value := _normalised_value(step):
            readers.setdefault(value, []).append(step)
    readers = {x: steps for x, steps in readers.items() if _takes_a_norm(maker_of(x), fusions_of)}
    if not readers:
        return graph
    layers, merges = graph.depths(lambda x: op_of(x) == "conv"), dict[Node, _Merge]()
    for value, steps in readers.items():
        conv = maker_of(value)
        merge = _Merge(conv, value, steps)
        # An operand of an earlier layer cannot depend on this one.
        is_acyclic = all(layers[x] < layers[conv] for x in merge.operands)
        if is_acyclic and merge.fits and conv not in merges:
            merges |= dict.fromkeys((conv, *steps), merge)
            context.fired["fuse_norm_epilogue"] += 1
    return _with_merges(graph, merges) if merges else graph


class _Merge:
    """A convolution's step, with the steps that normalise one of its results or slices of it."""

    def __init__(self, conv: Node, value: Node, norms: Sequence[Node]) -> None:
        self._conv, self._value, self._norms = conv, value, norms
        read = (x for step in (conv, *norms) for x in step.inputs if x is not value)
        self.operands = list(dict.fromkeys(read))

    @property
    def fits(self) -> bool:
        """Whether the norms share one factor for each row, and a kernel has the buffers."""
        kinds = {(x.op, x.attrs["eps"]) for x in map(anchor_of, self._norms)}
        results = sum(len(step.types) for step in (self._conv, *self._norms))
        return len(kinds) == 1 and len(self.operands) + results + _SPARE_BUFFERS <= MAX_BUFFERS

    def step(self, graph: Graph, operands: tuple[Node, ...]) -> dict[tuple[Node, int], Node]:
        """Build the merged step, and return what stands for each old step's each result."""
        build, conv = Builder(), self._conv
        inner = {x: input_node(f"in{i}", x.type) for i, x in enumerate(self.operands)}
        parameters, body = tuple(inner.values()), conv.attrs["body"]
        own = body.mapped(Node.reading, [inner[x] for x in conv.inputs]).outputs
        index = self._value.attrs.get("index", 0)
        inner[self._value], outputs = own[index], {(conv, i): x for i, x in enumerate(own)}
        if not graph.is_output(self._value) and {*self._norms} >= {*_readers(graph, self._value)}:
            del outputs[conv, index]
        for step in self._norms:
            results = _on_all_rows(build, step.attrs["body"], [inner[x] for x in step.inputs])
            outputs |= {(step, i): x for i, x in enumerate(results)}
        body = Graph(parameters, tuple(dict.fromkeys(outputs.values())))
        types, sources = tuple(x.type for x in body.outputs), sources_of((conv, *self._norms))
        merged = Node("fusion", operands, {"body": body}, types, sources, conv.choice)
        results = [result_node(merged, i) for i in range(len(types))]
        return {key: results[body.outputs.index(x)] for key, x in outputs.items()}


def _with_merges(graph: Graph, merges: dict[Node, _Merge]) -> Graph:
    new, results = {x: x for x in graph.inputs}, dict[tuple[Node, int], Node]()

    def reads(node: Node) -> Sequence[Node]:
        return merges[maker_of(node)].operands if maker_of(node) in merges else node.inputs

    for node in ancestors(graph.outputs, set(graph.inputs), reads):
        operands = tuple(new[x] for x in reads(node))
        if merge := merges.get(maker_of(node)):
            if (key := (maker_of(node), node.attrs.get("index", 0))) not in results:
                results |= merge.step(graph, operands)
            new[node] = results[key]
        else:
            new[node] = node.reading(operands)
    return graph.with_outputs(new[x] for x in graph.outputs)


def _on_all_rows(build: Builder, body: Graph, operands: Sequence[Node]) -> list[Node]:
    """Apply a norm's body, but take its slice last, so that several slices share the work."""
    rows = next(x for x in body.nodes if x.op in _NORMS).inputs[0]

    def rebuild(node: Node, new: tuple[Node, ...]) -> Node:
        with build.standing_for(node.sources):
            if node is rows:
                return new[0]
            if node.op in _NORMS:
                return by_row_factors(build, node, *new)
            return build.rebuild(node, new) if node.inputs else build.add(node)

    results = body.mapped(rebuild, operands).outputs
    return [build.rebuild(rows, [x]) if rows.op == "slice" else x for x in results]


def _normalised_value(step: Node) -> Node | None:
    """Return the operand of a step that only normalises it, or a slice, and finishes each row."""
    if step.op != "fusion" or op_of(step) not in _NORMS:
        return None
    body: Graph = step.attrs["body"]
    norm = anchor_of(step)
    rows = norm.inputs[0]
    x = _unsliced(rows)
    if x not in body.inputs or body.use_count(x) > 1 or body.use_count(rows) > 1:
        return None
    _, *after = after_norm = [y for y in body.nodes if norm in ancestors([y])]
    others = {y for node in after for y in node.inputs}.difference(after_norm)
    is_plain = all(kind_of(y) is Kind.ELEMENTWISE and y.shape == norm.shape for y in after)
    is_by_channel = rows is x or all(y.size == (y.shape or (1,))[-1] for y in others)
    if is_plain and is_by_channel and {*body.outputs} <= {*after_norm}:
        return step.inputs[body.inputs.index(x)]
    return None


def _takes_a_norm(step: Node, fusions_of: Callable[[Node], Fusions]) -> bool:
    if step.op != "fusion" or op_of(step) != "conv":
        return False
    conv, body = anchor_of(step), step.attrs["body"]
    is_in_order = all(x.shape == conv.shape for x in body.outputs)
    is_woven = any(x.op == "interleave" for x in body.users[conv])
    return is_in_order and not is_woven and Fusions.ROW_NORM in fusions_of(conv)


def _unsliced(x: Node) -> Node:
    """Return the operand of a slice that takes a run of whole rows; any other value as it is."""
    is_run = x.op == "slice" and x.attrs["step"] == 1 and x.attrs["axis"] < x.rank - 1
    return x.inputs[0] if is_run else x


def _readers(graph: Graph, value: Node) -> list[Node]:
    return [x for x in graph.users[value] if x.op != "result"]
