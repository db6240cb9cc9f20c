"""Finds the nodes that need float32 in a model that otherwise runs in half."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes

from mlx_kiln.ir import Constant, DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.elementwise import is_square
from mlx_kiln.ir.ops.movement import fill_of
from mlx_kiln.ir.table import is_view, multiplies

ADJUSTABLE = (DType.f32, DType.f16, DType.bf16)
AUTHORS_CAST = "the model casts it to float32"
AUTHORS_PRODUCT = "the model casts this product to float32"

_SMALL_PRODUCT = 16
"""Terms in a sum. So few map coordinates, and are no layer of a network."""
_MERGED_TAPS = 8
"""The most weights that the phases of an upsample add together."""
_CARRIERS = ("add", "sub", "mul", "neg", "cast", "where")
"""The elementwise ops whose result is as large as an operand."""
_SUMS = ("reduce", "cumulative")
_WEIGHTED_SUMS = ("pool", "conv", "matmul")
"""The ops that can be one."""


def wide_values(graph: Graph, half: DType | None, names: Mapping[str, str]) -> dict[Node, str]:
    """Each with the reason. With no `half`, types are the source's, and only `names` count."""
    found = dict(_named(graph, names))
    if half:
        for nodes, reason in (
            (_positions(graph), "it makes an angle, a coordinate or an index"),
            (_statistics(graph), "it is a statistic, until that has been applied"),
            (_out_of_range(graph, half), f"a constant does not fit in {half}"),
        ):
            found = dict.fromkeys(nodes, reason) | found
    return {node: reason for node, reason in found.items() if node.inputs and _has_floats(node)}


def _has_floats(node: Node) -> bool:
    is_plain = node.op not in ("bitcast", "result") and len(node.types) == 1
    return is_plain and any(x.dtype in ADJUSTABLE for x in (node, *node.inputs))


def _is_local(node: Node) -> bool:
    return kind_of(node) in (Kind.ELEMENTWISE, Kind.INDEX_MAP)


def _is_layer(node: Node) -> bool:
    has_window = node.op == "conv" and math.prod(node.inputs[1].shape[1:-1]) > 1
    return has_window or node.op == "attention" or multiplies(node) > _SMALL_PRODUCT * node.size


def _named(graph: Graph, names: Mapping[str, str]) -> Iterator[tuple[Node, str]]:
    for node in graph.nodes:
        for reason in filter(None, map(names.get, node.sources)):
            # A norm or an attention that a cast was meant for is float32 inside anyway.
            if reason != AUTHORS_CAST or _is_local(node) or node.op in _SUMS:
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
            is_precise = node not in rounded or (_is_local(node) and bool(precise & {*node.inputs}))
        if is_precise and node.dtype in ADJUSTABLE:
            precise.add(node)
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [user in found for user in graph.users[node]]
        to_integer = node.op == "cast" and not node.dtype.is_float and node.dtype is not DType.bool
        passes_on = _is_local(node) or node.op in (*_SUMS, "resample", "pool") or multiplies(node)
        is_wanted = any(readers) and (all(readers) or node in precise)
        can_help = passes_on and node.dtype in ADJUSTABLE and not _is_layer(node)
        if traits(node).needs_digits or to_integer or (is_wanted and can_help):
            found.add(node)
    for node in filter(_is_local, graph.nodes):  # such as the fraction, x - floor(x)
        if set() < _variables(node) <= found:
            found.add(node)
    return found


def _statistics(graph: Graph) -> set[Node]:
    """Sums and means, any squares or exponentials that they add up, and what applies them."""
    found: set[Node] = set()
    statistics = _covariances(graph)
    for node in graph.nodes:
        terms = _terms(node.inputs[0]) if node.op in (*_SUMS, *_WEIGHTED_SUMS) else []
        adds = node.op in _SUMS and node.attrs.get("how") not in ("max", "min")
        smooths = node.op in _WEIGHTED_SUMS and (terms or node.inputs[0] in statistics)
        if adds or (smooths and _is_weighted_sum(node)) or _is_gram_matrix(node):
            statistics.add(node)
            found.update(terms)
        elif node.op == "add" and all(map(_is_term, _variables(node))):
            statistics.add(node)
            found |= _variables(node)
        elif _is_local(node) and not statistics.isdisjoint(node.inputs):
            (statistics if _variables(node) <= statistics else found).add(node)
    return found | statistics


def _is_weighted_sum(node: Node) -> bool:
    """An average pool, or a product with no negative weight, such as a blur. A layer has some."""
    if node.op == "pool":
        return node.attrs["how"] not in ("max", "min")
    weight = node.inputs[1] if node.op in _WEIGHTED_SUMS else None
    return weight is not None and weight.is_constant and ask(_is_never_negative, weight.constant)


def _is_never_negative(constant: Constant) -> bool:
    return bool((constant.numpy() >= 0).all())


def _covariances(graph: Graph) -> set[Node]:
    """In `blur(x * y) - blur(x) * blur(y)`, all between x and y and the difference."""
    found: set[Node] = set()
    sums: set[Node] = set()  # so that no other product's weights are read
    for node in graph.nodes:
        moves_a_sum = kind_of(node) is Kind.INDEX_MAP and not sums.isdisjoint(node.inputs)
        if node.op in _WEIGHTED_SUMS or moves_a_sum:
            sums.add(node)
        elif node.op == "mul" and sums >= {*node.inputs} and all(map(_local_mean, node.inputs)):
            differences = [user for user in graph.users[node] if user.op in ("add", "sub")]
            means = (x for reader in (node, *differences) for x in reader.inputs)
            found.update([node], *map(_local_mean, means))
    return found


def _local_mean(mean: Node) -> set[Node]:
    """The weighted sums and moves that make this value, and any product that they start from."""
    path = set(ancestors([mean], operands_of=_summed_or_moved))
    if not any(map(_is_weighted_sum, path)):
        return set()
    return {x for x in path if x.op == "mul" or _summed_or_moved(x)}


def _summed_or_moved(node: Node) -> Sequence[Node]:
    if kind_of(node) is Kind.INDEX_MAP:
        return node.inputs
    return node.inputs[:1] if _is_weighted_sum(node) else ()


def _is_gram_matrix(node: Node) -> bool:
    def unmoved(x: Node) -> Node:
        return unmoved(x.inputs[0]) if is_view(x) and x.op != "slice" else x

    return node.op == "matmul" and unmoved(node.inputs[0]) is unmoved(node.inputs[1])


def _variables(node: Node) -> set[Node]:
    return {x for x in node.inputs if x.dtype.is_float and not x.is_constant}


def _is_term(x: Node) -> bool:
    return is_square(x) or x.op in ("exp", "pow")


def _terms(x: Node, depth: int = 5) -> list[Node]:
    """The nodes from a square, a power or an exponential up to this one, if it is that near."""
    if _is_term(x):
        return [x] if x.op == "mul" else [x, *filter(_is_local, x.inputs[:1])]
    nearer = (_terms(operand, depth - 1) for operand in x.inputs if depth and _is_local(x))
    paths = [node for path in nearer for node in path]
    return [x, *paths] if paths else []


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
    least, most = float(ml_dtypes.finfo(half.numpy).smallest_normal), room / 2 ** node.attrs["bits"]
    return ask(_size_class, scales.constant, least, most) != 1


def _size_class(constant: Constant, least: float, most: float) -> float:
    """A size that stands for any on the same side of these limits. Zero fits too."""
    size = constant.bound if least <= constant.bound <= most else constant.largest
    return math.inf if size > most else least / 2 if 0 < size < least else 1


def _out_of_range(graph: Graph, half: DType) -> set[Node]:
    """The readers of such a constant, and of each value that it leaves as huge or as tiny."""
    limits = ml_dtypes.finfo(half.numpy)
    most, least = float(limits.max), 16 * float(limits.smallest_subnormal)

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
