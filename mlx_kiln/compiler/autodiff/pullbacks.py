"""Opens each `pullback` into the gradients of its body's ops, so that they fuse like any others."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_kiln.codegen.step import body_of
from mlx_kiln.compiler.autodiff.adjoints import ADJOINTS
from mlx_kiln.compiler.autodiff.singular_points import like_pytorch
from mlx_kiln.errors import KilnError, UnsupportedError
from mlx_kiln.frontends.building.basics import combine, concat, part, widen
from mlx_kiln.frontends.mlx.tracer import graph_of
from mlx_kiln.ir import Builder, Graph, Node, Shape
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.ir.ops.gradients import pullback
from mlx_kiln.ir.rows import Rows
from mlx_kiln.ir.table import is_local, traits
from mlx_kiln.passes.specialise import specialise

_TRACED = ("matmul", "reduce", "softmax", "l2_norm", "conv")
"""Besides the local ops, those whose gradient in MLX is ops that we fuse. Others stay one step."""
_MOST_SCORES = 2**25
"""That one step of an attention's gradient stores."""


def with_open_pullbacks(graph: Graph) -> Graph:
    if not any(x.op == "pullback" for x in graph.nodes):
        return graph
    build, results = _Differentiator(), dict[Node, Sequence[Node]]()

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op == "result" and node.inputs[0] in results:
            return results[node.inputs[0]][int(node.attrs["index"])]
        if node.op != "pullback":
            return build.rebuild(node, operands)
        results[node] = build.gradients(operands, **node.attrs)
        return results[node][0]

    return graph.mapped(rebuild)


class _Differentiator(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._traces: dict[Hashable, Graph | None] = {}

    def gradients(self, operands: Sequence[Node], body: Graph, wanted: Shape) -> list[Node]:
        """Walk the body backwards. Its values are shared with a forward pass that has them too."""
        values = dict(zip(body.inputs, operands, strict=False))
        varying = {body.inputs[index] for index in wanted}
        for node in body.nodes:
            values[node] = self.rebuild(node, [values[x] for x in node.inputs])
            has_floats = any(type_.dtype.is_float and type_.size for type_ in node.types)
            if has_floats and node.op != "stop_gradient" and not varying.isdisjoint(node.inputs):
                varying.add(node)
        terms: dict[tuple[Node, int], list[Node]] = {}

        def receive(x: Node, term: Node) -> None:
            key = (x.inputs[0], x.attrs["index"]) if x.op == "result" else (x, 0)
            terms.setdefault(key, []).append(self.cast(term, x.dtype))

        for output, cotangent in zip(body.outputs, operands[len(body.inputs) :], strict=True):
            receive(output, cotangent)
        for node in filter(varying.__contains__, reversed(body.nodes)):
            read = [i for i in range(len(node.types)) if (node, i) in terms]
            pulled = [i for i, x in enumerate(node.inputs) if x in varying and x.dtype.is_float]
            if read and pulled:
                with self.standing_for(node.sources):
                    cotangents = {i: combine(self, "add", terms[node, i]) for i in read}
                    own = node.reading(tuple(values[x] for x in node.inputs))
                    for index, term in zip(pulled, self._of(own, cotangents, pulled), strict=True):
                        receive(node.inputs[index], term)
        inputs = (body.inputs[index] for index in wanted)
        return [
            combine(self, "add", terms.get((x, 0)) or [self.full(x.shape, 0, x.dtype)])
            for x in inputs
        ]

    def _of(self, node: Node, cotangents: dict[int, Node], wanted: list[int]) -> Sequence[Node]:
        """Return one node's gradients for the `wanted` operands."""
        if adjoint := ADJOINTS.get(node.op):
            found = [adjoint(self, node, cotangents[0], index) for index in wanted]
            if all(found):
                return list(filter(None, found))
        if node.op == "attention":
            return self._by_queries(node, cotangents[0], wanted)
        if (is_local(node) or node.op in _TRACED) and (graph := self._trace(node, wanted)):
            operands = [*node.inputs, cotangents[0]]
            return graph.mapped(self._named, operands).outputs
        return self._stock(node, cotangents, wanted)

    def _named(self, node: Node, operands: tuple[Node, ...]) -> Node:
        return self.rebuild(replace(node, sources=self.sources) if operands else node, operands)

    def _trace(self, node: Node, wanted: list[int]) -> Graph | None:
        """Return MLX's gradient of the node's meaning; None if it cannot be imported."""
        imitation = like_pytorch(node)
        types = tuple(x.type for x in (*node.inputs, node))
        key = (imitation or node.op, types, tuple(node.attrs.items()), tuple(wanted))

        def gradients(*arrays: mx.array) -> list[mx.array]:
            def meaning(*varying: mx.array) -> mx.array:
                changed = dict(zip(wanted, varying, strict=True))
                operands = (changed.get(index, x) for index, x in enumerate(arrays[:-1]))
                return (imitation or stock_function(node))(*operands)

            return mx.vjp(meaning, [arrays[index] for index in wanted], [arrays[-1]])[1]

        if key not in self._traces:
            try:
                graph = graph_of(gradients, types)
                self._traces[key] = specialise(graph, graph.input_types).graph
            except (KilnError, ValueError, RuntimeError):
                self._traces[key] = None
        return self._traces[key]

    def _stock(self, node: Node, cotangents: dict[int, Node], wanted: list[int]) -> list[Node]:
        """Return the gradients as one step, in which MLX differentiates the node's meaning."""
        alone = body_of(node)
        body = alone.with_outputs(alone.outputs[index] for index in cotangents)
        operands = (*node.inputs, *cotangents.values())
        try:  # it is lazy, so this only makes an op without a gradient raise now
            with mx.stream(mx.cpu):
                zeros = (mx.zeros(x.shape, x.dtype.mlx) for x in operands)
                pullback(*zeros, body=body, wanted=tuple(wanted))
        except (ValueError, RuntimeError) as error:
            where = ", ".join(map(repr, node.sources))
            raise UnsupportedError(f"MLX cannot differentiate {where}: {error}") from error
        step = self.emit("pullback", *operands, body=body, wanted=tuple(wanted))
        return [result_node(step, index) for index in range(len(wanted))]

    def _by_queries(self, node: Node, dy: Node, wanted: list[int]) -> list[Node]:
        """Differentiate an attention for a few queries at a time, so that few scores are stored."""
        (batch, queries, heads, _), keys = node.shape, node.inputs[1].shape[1]
        most, part_of = max(1, _MOST_SCORES // (batch * heads * keys)), traits(node).part
        strips = [Rows(1, at, min(queries, at + most)) for at in range(0, queries, most)]
        if not (part_of and (own := part_of(node, strips[0]))):
            return self._stock(node, {0: dy}, wanted)
        found = []
        for rows in strips:
            operands = list(node.inputs)
            for index, read in own.reads.items():
                operands[index] = part(self, operands[index], read.axis, rows.start, rows.height)
            cotangent = part(self, dy, 1, rows.start, rows.height)
            found.append(self._stock(self.rebuild(node, operands), {0: cotangent}, wanted))
        return [
            concat(self, parts, own.reads[index].axis)
            if index in own.reads
            else combine(self, "add", (widen(self, x) for x in parts))
            for index, parts in zip(wanted, zip(*found, strict=True), strict=True)
        ]
