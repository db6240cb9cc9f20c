"""Attention from matrix products and a generated softmax, over a number of queries at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS, queries_a_chunk
from mlx_kiln.ir.settings import Settings

Generate = Callable[[Graph, tuple[Node, ...]], Node]


def lower_attention(node: Node, settings: Settings, generate: Generate) -> Node:
    """`generate` turns a body and its operands into a launch."""
    build = Builder()
    wide = node.attrs["scores"]
    q, k, v, *masks = node.inputs
    (batch, queries, heads, _), (_, keys, shared, _) = q.shape, k.shape
    if node.attrs["scale"] != 1:
        q = build.cast(q, wide)
        q = build.emit("mul", q, build.scalar(node.attrs["scale"], q))
    q = build.transpose(build.cast(q, wide), SWAP_HEADS_AND_TOKENS)
    k = build.transpose(build.cast(k, wide), (0, 2, 3, 1))
    v = build.transpose(v, SWAP_HEADS_AND_TOKENS)
    chunk = queries_a_chunk(node, settings)
    parts = []
    for start in range(0, queries, chunk):
        count = min(chunk, queries - start)
        mine, *own_masks = (
            x if x.shape[2] in (1, count) else build.slice(x, 2, start, count) for x in (q, *masks)
        )
        # Heads that share keys are stacked as more queries.
        stacked = (batch, shared, heads // shared * count)
        scores = build.emit("matmul", build.reshape(mine, (*stacked, q.shape[3])), k)
        operands = (build.reshape(scores, (batch, heads, count, keys)), *own_masks)
        weights = generate(_softmax_body(node, operands), operands)
        part = build.emit("matmul", build.reshape(weights, (*stacked, keys)), v)
        part = build.reshape(part, (batch, heads, count, v.shape[3]))
        if own_masks and node.attrs["masked_rows"] == "zero":
            top = build.emit("reduce", own_masks[0], how="max", axes=(3,))
            dead = build.emit("equal", top, build.scalar(-math.inf, top))
            part = build.emit("where", dead, build.scalar(0, part), part)
        parts.append(build.transpose(part, SWAP_HEADS_AND_TOKENS))
    return parts[0] if len(parts) == 1 else build.emit("concat", *parts, axis=1)


def _softmax_body(node: Node, operands: tuple[Node, ...]) -> Graph:
    build = Builder()
    inputs = tuple(input_node(f"in{i}", operand.type) for i, operand in enumerate(operands))
    scores = inputs[0]
    for mask in inputs[1:]:
        # Narrowed to half, a mask's lowest float32 would become infinite, and its row NaN.
        common = scores.dtype if mask.dtype is scores.dtype else DType.f32
        scores = build.emit("add", build.cast(scores, common), build.cast(mask, common))
    return Graph(inputs, (build.cast(build.emit("softmax", scores), node.dtype),))
