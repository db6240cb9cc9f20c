"""Gives the frames that an app keeps for its next chunk a buffer of their own, written once.

Such an output is a slice of a layer's input. As a view it would keep all of that input alive, and
in strips it would be computed a second time.
"""

from __future__ import annotations

from mlx_kiln.ir import Builder, Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.row_regions import ROW_NORMS
from mlx_kiln.ir.rows import Rows, all_rows, part_of
from mlx_kiln.passes.fusion.grouping import LARGE
from mlx_kiln.passes.matching.rewriter import Context

_LONGEST_CHAIN = 12


def separate_caches(graph: Graph, context: Context) -> Graph:
    """Compute a row norm and its activation in two parts, of which the second is the output.

    The last frames of any other large value are copied.
    """
    if (outputs := tuple(map(_from_own_part, graph.outputs))) != graph.outputs:
        graph = graph.with_outputs(outputs)
    results = (x.inputs[0] if x.op == "transpose" else x for x in graph.outputs)
    tails = {x.inputs[0]: x for x in results if _is_tail(x) and graph.use_count(x.inputs[0]) > 1}
    chains = {x: chain for x, tail in tails.items() if (chain := _chain(graph, x, tail))}
    copied = {tail for x, tail in tails.items() if x not in chains and _is_worth_freeing(x, tail)}
    if not (chains or copied):
        return graph
    build, new, made = Builder(), dict[Node, Node](), dict[Node, Node]()

    def part(chain: list[Node], rows: Rows) -> Node:
        own: dict[Node, Node] = {}
        for node in chain:
            operands = [own.get(x) or new.get(x, x) for x in node.inputs]
            for index, read in _reads(node, rows).items():
                if node.inputs[index] not in own:
                    operands[index] = build.slice(
                        operands[index], read.axis, read.start, read.height
                    )
            own[node] = build.rebuild(node, operands)
        return own[chain[-1]]

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if chain := chains.get(node):
            axis, start = (tails[node].attrs[key] for key in ("axis", "start"))
            head = part(chain, Rows(axis, 0, start))
            made[tails[node]] = tail = part(chain, Rows(axis, start, node.shape[axis]))
            made[node] = build.emit("concat", head, tail, axis=axis)
            context.fired["separate_cache"] += 1
        elif node in copied:
            made[node] = build.emit("copy", node.reading(operands))
            context.fired["separate_cache"] += 1
        new[node] = made.get(node) or node.reading(operands)
        return new[node]

    return graph.mapped(rebuild)


def _from_own_part(x: Node) -> Node:
    """Return an output, but as a slice of a concat's last part if it needs none of the others."""
    if x.op == "transpose":
        return x.reading((_from_own_part(x.inputs[0]),))
    if not _is_tail(x) or (joined := x.inputs[0]).op != "concat":
        return x
    axis, last = x.attrs["axis"], joined.inputs[-1]
    if axis != joined.attrs["axis"] or (start := last.shape[axis] - x.shape[axis]) < 0:
        return x
    return _from_own_part(Builder().rebuild(x, [last], start=start)) if start else last


def _is_tail(x: Node) -> bool:
    if x.op != "slice" or x.attrs["step"] != 1 or not 0 < x.attrs["axis"] < x.rank - 1:
        return False
    start, count = x.attrs["start"], x.attrs["count"]
    return bool(start and count and start + count == x.inputs[0].shape[x.attrs["axis"]])


def _is_worth_freeing(x: Node, tail: Node) -> bool:
    return bool(x.inputs) and x.size >= max(LARGE, 2 * tail.size)


def _reads(node: Node, rows: Rows) -> dict[int, Rows]:
    part = part_of(node, rows)
    assert part is not None
    return dict(part.reads)


def _chain(graph: Graph, end: Node, tail: Node) -> list[Node]:
    """Return the ops from a norm of each row up to this value, if nothing else reads them."""
    rows = all_rows(end, tail.attrs["axis"])

    def is_local(x: Node) -> bool:
        is_by_row = x.op in ROW_NORMS or kind_of(x) is Kind.ELEMENTWISE
        return is_by_row and x.shape == end.shape and bool(part_of(x, rows))

    def behind(x: Node) -> list[Node]:
        return [] if x.op in ROW_NORMS else list(filter(is_local, x.inputs))

    chain = list(ancestors([end], operands_of=behind)) if is_local(end) else []
    if len(chain) > _LONGEST_CHAIN or [x for x in chain if x.op in ROW_NORMS] != chain[:1]:
        return []
    is_private = all(graph.use_count(x) == sum(x in y.inputs for y in chain) for x in chain[:-1])
    return chain if is_private else []
