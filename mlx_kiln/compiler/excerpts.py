"""Parts of a graph as graphs of their own, with seeded inputs, to be timed or checked alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from mlx_kiln.codegen.draft import stand_in
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors, result_node
from mlx_kiln.ir.ops.fusion import unfused
from mlx_kiln.ir.ops.movement import copies_behind
from mlx_kiln.ir.types import TensorType, to_mlx

_ROW_STEP = 101


def excerpt(
    nodes: Sequence[Node],
    kept: Sequence[Node],
    aligned: Mapping[Node, bool] | None = None,
) -> Graph:
    """Return the graph of these nodes, which gives the results of those `kept`.

    Constants stay constants, unless `aligned` is given: then float ones become inputs too, and it
    says which inputs kernels may take to start their buffers, as they could in the whole graph.
    """

    def is_input(x: Node) -> bool:
        return x not in nodes and (not x.is_constant or (aligned is not None and x.dtype.is_float))

    new = {}
    for i, x in enumerate(dict.fromkeys(x for node in nodes for x in node.inputs if is_input(x))):
        new[x] = stand_in(f"in{i}", x.type, (aligned or {}).get(x, True))
    inputs = tuple(new.values())
    for node in ancestors(kept, set(new)):
        operands = tuple(new[x] for x in node.inputs)
        new[node] = node.reading(operands)
    return Graph(inputs, tuple(result_node(new[x], i) for x in kept for i in range(len(x.types))))


def signature(node: Node) -> str:
    """Return text that is equal for nodes that do the same work. Timings are kept under it."""
    attrs = ", ".join(
        " ".join(map(signature, value.nodes)) if isinstance(value, Graph) else f"{name}={value}"
        for name, value in node.attrs.items()
        if name not in ("value", "moments")
    )
    gather = copies_behind(node.inputs[0]) if node.op == "conv" else ""
    operands = ", ".join(str(x.type) for x in node.inputs)
    return f"{node.op}({gather}{operands}; {attrs}) -> {len(node.types)}"


def seeded_inputs(graph: Graph) -> list[mx.array]:
    """Draw inputs: noise for floats, and for integers zero, a valid index, or a permutation."""
    permutations = [node.inputs[2] for node in graph.nodes if node.op == "find_repeats"]
    moments = [node.inputs[0] for node in graph.nodes if node.op == "merge_moments"]
    # Weights that keep the sums near 1, or an epilogue such as tanh would magnify their rounding.
    deviations = {
        x: 0.5 / math.sqrt(max(1, math.prod(conv.inputs[1].shape[1:])))
        for conv in unfused(graph).nodes
        if conv.op == "conv"
        for x in ancestors(conv.inputs[1:])
    }
    # With larger ones a recurrence is chaotic.
    deviations |= {
        x.inputs[1]: 0.5 / math.sqrt(max(1, x.shape[-1])) for x in graph.nodes if x.op == "recur"
    }

    def draw(seed: int, x: Node) -> mx.array:
        if x in permutations:
            return mx.arange(x.size)
        if not x.dtype.is_float:
            return mx.zeros(x.shape, x.dtype.mlx)
        noise = _noise(seed, x.type, deviations.get(x, 1))
        return mx.abs(noise) if x in moments else noise

    arrays = [draw(seed, node) for seed, node in enumerate(graph.inputs)]
    mx.eval(arrays)
    return arrays


def _noise(seed: int, type_: TensorType, deviation: float) -> mx.array:
    """Draw noise that is the same on every machine. Its rows overlap, to save memory."""
    shape = type_.shape
    strides = [min(math.prod(shape[i + 1 :]), _ROW_STEP + 2 * i) for i in range(len(shape))]
    length = 1 + sum(max(0, n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    values = np.random.RandomState(seed).normal(0, deviation, length).astype(type_.dtype.numpy)
    # MLX's reductions overrun rows that overlap, unless they have gaps. Halves are widened first.
    if length < type_.size and not type_.dtype.is_half:
        values, strides = values.repeat(2), [2 * stride for stride in strides]
    with mx.stream(mx.cpu):  # which alone has float64
        return mx.as_strided(to_mlx(values), shape, strides)
