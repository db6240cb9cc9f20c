"""Finds the nodes that need float32 in a model that otherwise runs in half."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import mlx.core as mx

from mlx_kiln.ir import Constant, DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.ops.movement import fill_of
from mlx_kiln.ir.table import is_local, multiplies
from mlx_kiln.passes.normalising.statistics import parts_of_statistics, variables
from mlx_kiln.passes.normalising.token_sums import SUMS

ADJUSTABLE = (DType.f32, DType.f16, DType.bf16)
AUTHORS_CAST = "the model casts it to float32"
AUTHORS_PRODUCT = "the model casts this product to float32"

_SMALL_PRODUCT = 16
"""Terms in a sum. So few map coordinates, and are no layer of a network."""
_MERGED_TAPS = 8
"""The most weights that the phases of an upsample add together."""
_CARRIERS = ("add", "sub", "mul", "neg", "cast", "where")
"""The elementwise ops whose result is as large as an operand."""


def wide_values(graph: Graph, half: DType | None, names: Mapping[str, str]) -> dict[Node, str]:
    """Return the nodes that stay in float32, with the reasons. With no `half`, only `names` do."""
    found = dict(_named(graph, names))
    if half:
        for nodes, reason in (
            (_positions(graph), "it makes an angle, a coordinate or an index"),
            (parts_of_statistics(graph), "it is a statistic, until that has been applied"),
            (_out_of_range(graph, half), f"a constant does not fit in {half}"),
        ):
            found = dict.fromkeys(nodes, reason) | found
    return {node: reason for node, reason in found.items() if node.inputs and _has_floats(node)}


def _has_floats(node: Node) -> bool:
    is_plain = node.op not in ("bitcast", "result") and len(node.types) == 1
    return is_plain and any(x.dtype in ADJUSTABLE for x in (node, *node.inputs))


def _is_layer(node: Node) -> bool:
    has_window = node.op == "conv" and math.prod(node.inputs[1].shape[1:-1]) > 1
    return has_window or node.op == "attention" or multiplies(node) > _SMALL_PRODUCT * node.size


def _named(graph: Graph, names: Mapping[str, str]) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes:
        for reason in filter(None, map(names.get, node.sources)):
            # A norm or an attention that a cast was meant for is float32 inside anyway.
            if reason != AUTHORS_CAST or is_local(node) or node.op in SUMS:
                yield node, reason


def _positions(graph: Graph) -> set[Node]:
    """What leads to an op that needs digits, as far back as there are digits to keep.

    A layer's result has none, so an activation such as Snake does not widen its residual stream.
    Added to a grid, as a flow is to the pixels' coordinates, it has.
    """
    rounded: set[Node] = set()
    precise = set(graph.inputs)
    for node in graph.nodes:
        if _is_layer(node) or not rounded.isdisjoint(node.inputs):
            rounded.add(node)
        if node.is_constant:
            is_precise = node.size > max(node.shape, default=1)  # a grid, and no bias
        else:
            is_precise = node not in rounded or (is_local(node) and bool(precise & {*node.inputs}))
        if is_precise and node.dtype in ADJUSTABLE:
            precise.add(node)
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [user in found and not _is_sampled(node, user) for user in graph.users[node]]
        to_integer = node.op == "cast" and not node.dtype.is_float and node.dtype is not DType.bool
        passes_on = is_local(node) or node.op in (*SUMS, "resample", "pool") or multiplies(node)
        is_wanted = any(readers) and (all(readers) or node in precise)
        can_help = passes_on and node.dtype in ADJUSTABLE and not _is_layer(node)
        if traits(node).needs_digits or to_integer or (is_wanted and can_help):
            found.add(node)
    for node in filter(is_local, graph.nodes):  # such as the fraction, x - floor(x)
        if set() < variables(node) <= found:
            found.add(node)
    return found


def _is_sampled(x: Node, reader: Node) -> bool:
    """Whether it is the image that is read at some positions, and not those positions."""
    own = traits(reader)
    return own.needs_digits and own.side_operands and x is not reader.inputs[0]


def _read_by_layers(graph: Graph) -> set[Node]:
    """The values that reach a layer or a norm as they are, as a mask does not."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if _is_layer(node) or traits(node).scales_channels:
            found.update(node.inputs[:3])
        elif node in found and (node.op in _CARRIERS or kind_of(node) is Kind.INDEX_MAP):
            found.update(node.inputs)
    return found


def _scales_misfit(node: Node, half: DType, room: float) -> bool:
    """Whether a packed weight's scales would lose digits in half, or its largest codes overflow."""
    if node.op not in ("unpack", "dequantise", "quantised_matmul"):
        return False
    scales = node.inputs[2 if multiplies(node) else 1]
    if not scales.is_constant or scales.dtype not in ADJUSTABLE or scales.dtype is half:
        return False
    least, most = mx.finfo(half.mlx).smallest_normal, room / 2 ** node.attrs["bits"]
    return ask(_size_class, scales.constant, least, most) != 1


def _size_class(constant: Constant, least: float, most: float) -> float:
    """A size that stands for any on the same side of these limits. Zero fits too."""
    size = constant.bound if least <= constant.bound <= most else constant.largest
    return math.inf if size > most else least / 2 if 0 < size < least else 1


def _out_of_range(graph: Graph, half: DType) -> set[Node]:
    """The readers of such a constant, and of each value that it leaves as huge or as tiny."""
    limits = mx.finfo(half.mlx)
    most, least = limits.max, 16 * limits.smallest_normal * limits.eps

    def size_of(x: Node, most: float) -> float:
        if not x.is_constant or x.dtype not in ADJUSTABLE or x.dtype is half:
            return 1
        return ask(_size_class, x.constant, least, most)

    found: set[Node] = set()
    huge: set[Node] = set()
    tiny: set[Node] = set()
    activations = _read_by_layers(graph)
    for node in graph.nodes:
        room = most / _MERGED_TAPS if node.op == "conv" and half is DType.f16 else most
        # An attention's mask keeps its own type.
        operands = node.inputs[:3] if node.op == "attention" else node.inputs
        if traits(node).side_operands and not multiplies(node):
            operands = operands[:1]
        sizes = [math.inf if x in huge else size_of(x, room) for x in operands]
        sizes += [abs(fill_of(node))] * math.isfinite(fill_of(node))
        sizes += [math.inf] * _scales_misfit(node, half, room)
        is_huge = any(size > room for size in sizes)
        is_tiny, reads_tiny = any(0 < size < least for size in sizes), not tiny.isdisjoint(operands)
        moves = kind_of(node) is Kind.INDEX_MAP
        if is_huge or is_tiny or (reads_tiny and not _is_layer(node)):
            found.add(node)
        # A huge value that is only chosen, as by nan_to_num, is not one that a layer is meant for.
        is_guard = node.op == "where" and node in activations
        if is_huge and (moves or node.op in _CARRIERS or traits(node).expands) and not is_guard:
            huge.add(node)
        # An epsilon, on its way to the division or the logarithm that it guards.
        if (is_tiny and node.op in ("add", "maximum", "where")) or (
            reads_tiny and (moves or node.op in ("sqrt", "cast"))
        ):
            tiny.add(node)
    return found
