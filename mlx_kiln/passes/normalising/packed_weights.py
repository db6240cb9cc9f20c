"""Lets products and gathers read packed weights as they are.

For any other reader the weight is repacked, so that one kernel expands it in the form it needs.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mlx_kiln.ir import Builder, DType, Graph, Node, Shape
from mlx_kiln.ir.graph import sources_of
from mlx_kiln.ir.ops.codes import words_type
from mlx_kiln.ir.ops.movement import inverse, permuted
from mlx_kiln.ir.ops.packed import AFFINE_GROUPS, REAL_TYPES
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.ir.unpacking import PackedWeight
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.merge_products import merge_siblings
from mlx_kiln.passes.normalising.simplify import TIDYING

_MOVES = ("transpose", "reshape", "cast")


def _weight_of(build: Rewriter, node: Node, perm: Shape) -> PackedWeight | None:
    """The node as a packed weight, with its axes in this order.

    Transposes are merged on the way, so a tied embedding and its product share their words.
    """
    if node.op == "unpack" and node.inputs[0].is_constant:
        build.absorb(node)
        return PackedWeight.of(build, node).transposed(perm)
    if node.op not in _MOVES or node.dtype not in REAL_TYPES or not node.rank:
        return None
    x = node.inputs[0]
    if node.op == "transpose":
        weight = _weight_of(build, x, permuted(node.attrs["perm"], perm))
    elif node.op == "reshape":
        weight = _weight_of(build, x, tuple(range(x.rank)))
        weight = weight and weight.reshaped(node.shape)
        weight = weight and weight.transposed(perm)
    elif x.dtype is DType.f32 or build.settings.precision != "source":
        weight = _weight_of(build, x, perm)
        weight = weight and replace(weight, dtype=node.dtype)
    else:  # the model rounds the weight to half first
        return None
    if weight:
        build.absorb(node)
    return weight


@rule(Op("matmul"))
def multiply_packed(build: Rewriter, node: Node) -> Node | Declined | None:
    x, matrix, *bias = node.inputs
    if matrix.rank != 2 or build.settings.is_exact:
        return None
    if (weight := _weight_of(build, matrix, (1, 0))) is None:
        return None
    depth, block = weight.shape[1], weight.blocks[1]
    groups = [size for size in AFFINE_GROUPS if block >= depth or block % size == 0]
    if not groups:
        return Declined(f"expanded: MLX has no product for blocks of {block} along the sum")
    room = weight.stored_bytes * build.settings.threshold("packed.resident_percent") // 100
    layouts = {size: _bytes_in_groups(weight, size) for size in groups}
    group, (words, terms) = min(layouts.items(), key=lambda layout: sum(layout[1]))
    own_terms = weight.scales.type.nbytes + weight.zeros.type.nbytes
    if depth % group and words + min(terms, own_terms) > room:
        return Declined(f"expanded: rows of {depth} would grow too much in groups of {group}")
    weight = weight.padded(depth + -depth % group)
    y = build.emit(
        "quantised_matmul",
        build.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 1), -depth % group)),
        weight.words,
        *_scales_and_biases(weight, group, kept=words + terms <= room),
        bits=weight.bits,
        group_size=group,
        mode="affine",
        transpose=True,
    )
    return build.emit("add", y, *bias) if bias else y


def _bytes_in_groups(weight: PackedWeight, group: int) -> tuple[int, int]:
    """Return the bytes of the words, and of the scales and biases."""
    rows, count = weight.shape[0], ceil_div(weight.shape[1], group)
    words = words_type((rows, count * group), weight.bits)
    return words.nbytes, 2 * rows * count * weight.dtype.itemsize


def _scales_and_biases(weight: PackedWeight, group: int, kept: bool) -> list[Node]:
    """Return a scale and a bias for every group. Unless they are `kept`, each call makes them."""
    build, (rows, depth) = weight.build, weight.shape
    scales, zeros = (
        x if kept or not x.rank else build.emit("unfolded", x)
        for x in (weight.scales, weight.zeros)
    )
    # From the scales as they are rounded, so that the zero point still stands for zero.
    scales = build.cast(scales, weight.dtype)
    lowest = build.emit("neg", build.cast(zeros, DType.f32))
    biases = build.cast(build.emit("mul", build.cast(scales, DType.f32), lowest), weight.dtype)
    factors = (weight.blocks[0], ceil_div(weight.blocks[1], group))
    return [_spread(build, x, factors, (rows, depth // group)) for x in (scales, biases)]


def _spread(build: Builder, x: Node, factors: Shape, shape: Shape) -> Node:
    """Each element repeated by `factors`, and cut to `shape` where the last block is short."""
    x = build.emit("upsample", x, factors=factors) if max(factors) > 1 else x
    for axis, size in enumerate(shape):
        x = build.slice(x, axis, 0, size) if size < x.shape[axis] else x
    return x


@rule(Op("take", Value("table"), Value("indices")))
def gather_packed(build: Rewriter, node: Node, table: Node, indices: Node) -> Node | None:
    axis = node.attrs["axis"]
    perm = (axis, *(other for other in range(table.rank) if other != axis))
    weight = _weight_of(build, table, perm) if node.size else None
    rows = weight.rows(build.reshape(indices, (indices.size,))) if weight else None
    return rows and build.reshape(build.transpose(rows, inverse(perm)), node.shape)


@rule(Op(_MOVES))
def repack(build: Rewriter, node: Node) -> Node | None:
    weight = _weight_of(build, node, tuple(range(node.rank)))
    return weight.expanded() if weight else None


def _layout_to_merge(graph: Graph, node: Node) -> frozenset[object] | None:
    """Return what merged layers must share; None if a weight would then be held twice."""
    is_layer = node.op == "quantised_matmul" and node.attrs["transpose"]
    if not is_layer or not all(x.is_constant and x.rank == 2 for x in node.inputs[1:]):
        return None
    return frozenset(node.attrs.items()) if graph.use_count(node.inputs[1]) == 1 else None


def _merged(build: Builder, x: Node, layers: list[Node]) -> Node:
    parts = zip(*(layer.inputs[1:] for layer in layers), strict=True)
    weight = [build.emit("concat", *part, axis=0) for part in parts]
    with build.standing_for(sources_of(layers)):
        return build.emit("quantised_matmul", x, *weight, **layers[0].attrs)


_read_packed = rewriting(*TIDYING, multiply_packed, gather_packed)
_repack = rewriting(repack)


def packed_weights(graph: Graph, context: Context) -> Graph:
    if not any(node.op == "unpack" for node in graph.nodes):
        return graph
    graph = _repack(_read_packed(graph, context), context)
    return merge_siblings(graph, context, partial(_layout_to_merge, graph), _merged)
