"""Lowers each step of an optimised graph to kernel launches and stock ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlx_kiln.codegen.attention import lower_attention
from mlx_kiln.codegen.cells import lower_cells
from mlx_kiln.codegen.conv import ConvLowering
from mlx_kiln.codegen.elementwise import lower_elementwise
from mlx_kiln.codegen.exact_conv import lower_exact_conv
from mlx_kiln.codegen.exact_norm import ExactNormLowering
from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.norms import PARTIALS, NormLowering, lower_merge_moments
from mlx_kiln.codegen.resample import ResampleLowering
from mlx_kiln.codegen.row_pools import lower_row_pool
from mlx_kiln.codegen.winograd import lower_by_planes
from mlx_kiln.ir import Graph, Node, Settings
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import ancestors, beneath_reshapes, result_node
from mlx_kiln.ir.ops.fused import anchor_of, normalised_operand
from mlx_kiln.ir.ops.gathers import ROW_POOLS


@dataclass(frozen=True, eq=False)
class Lowered:
    """What runs for one node of the optimised graph, in order."""

    node: Node
    work: tuple[Node, ...]
    operands: tuple[Node, ...]
    results: tuple[Node, ...]
    """What holds each of the node's results, and then any moments that it gathers."""

    @property
    def launches(self) -> list[Launch]:
        return [node.attrs["launch"] for node in self.work if node.op == "launch"]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Node, ...]
    steps: tuple[Lowered, ...]
    outputs: tuple[Node, ...]


def lower(graph: Graph, settings: Settings) -> Program:
    lowering = _Lowering(settings)
    results: dict[Node, Sequence[Node]] = {node: [node] for node in graph.inputs}
    done = set(graph.inputs)
    steps = []
    for node in graph.nodes:
        if node.op == "result":
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
            continue
        operands = tuple(results[x][0] for x in node.inputs)
        results[node] = lowering.node(node, operands)
        work = tuple(ancestors(results[node], done))
        done.update(work)
        steps.append(Lowered(node, work, operands, tuple(results[node])))
    return Program(graph.inputs, tuple(steps), tuple(results[out][0] for out in graph.outputs))


class _Lowering:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._partials: dict[Node, Node] = {}

    def node(self, node: Node, operands: tuple[Node, ...]) -> Sequence[Node]:
        variant = node.choice.variant if node.choice else "stock"
        if node.op == "fused" and variant == "stock":
            return inline(node.attrs["body"], operands)
        if node.op == "fused":
            return self._generated(node.attrs["body"], operands, variant, node.attrs.get("moments"))
        node = replace(node, inputs=operands)
        if node.op == "attention" and variant in ("whole", "chunked"):
            return [lower_attention(node, self._settings, self._softmax)]
        if variant == "winograd" and node.rank == 5:
            return [lower_by_planes(node, self._settings)]
        if variant == "sorted_keys":
            return lower_cells(node, self._settings)
        if variant == "merged_moments":
            return lower_merge_moments(node, self._settings)
        return [result_node(node, index) for index in range(len(node.types))]

    def _softmax(self, body: Graph, operands: tuple[Node, ...]) -> Node:
        if self._settings.kernels == "stock":
            return inline(body, operands)[0]
        return self._generated(body, operands, "fused")[0]

    def _generated(
        self, body: Graph, operands: tuple[Node, ...], variant: str, moments: int | None = None
    ) -> list[Node]:
        stored = dict(zip(body.inputs, operands, strict=True))
        anchor = anchor_of(body)
        if anchor is None:
            held = lower_elementwise(body, stored, self._settings)
        elif variant == "torch_order":
            held = lower_exact_conv(body, anchor, stored, self._settings)
        elif variant in ("torch_vector", "torch_scalar"):
            norm = ExactNormLowering(body, anchor, stored, self._settings)
            held = norm.lower(vectorised=variant == "torch_vector")
        elif anchor.op == "conv":
            held = ConvLowering(body, anchor, stored, self._settings).lower(moments or 0)
        elif anchor.op in ROW_POOLS:
            held = lower_row_pool(body, anchor, stored, self._settings)
        elif anchor.op == "resample":
            lowering = ResampleLowering(body, anchor, stored, self._settings)
            held = lowering.one_kernel() if variant == "fused" else lowering.separable()
        elif variant == "fused":
            held = NormLowering(body, anchor, stored, self._settings).one_kernel()
        else:
            index = normalised_operand(body) if variant == "given_moments" else None
            partials = None if index is None else self._partials[beneath_reshapes(operands[index])]
            held = NormLowering(body, anchor, stored, self._settings).two_passes(partials)
        results = [held[output] for output in body.outputs]
        if PARTIALS in held:
            results.append(held[PARTIALS])
            self._partials[results[0]] = held[PARTIALS]
        return results
