"""Exporters' roundabout spellings of `isinf`, `any` and `all`, which copy to 64 bits."""

from __future__ import annotations

import math

from mlx_kiln.ir import DType, Node
from mlx_kiln.passes.matching.patterns import Either, Op, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

_CAST = Op("cast", Value("x"), name="cast")
_INFINITY = Either(Scalar(math.inf, "infinity"), Scalar(-math.inf, "infinity"))


@rule(Op("equal", Either(Op("abs", _CAST, name="magnitude"), _CAST), _INFINITY))
def find_infinities_before_widening(
    build: Rewriter, node: Node, cast: Node, x: Node, infinity: Node, magnitude: Node | None = None
) -> Node | None:
    """`isinf` is exported on a copy in float64, which only the CPU has."""
    if cast.dtype is not DType.f64 or not x.dtype.is_float:
        return None
    tested = build.rebuild(magnitude, [x]) if magnitude else x
    return build.rebuild(node, [tested, build.cast(infinity, x.dtype)])


@rule(Op("reduce", _CAST))
def reduce_before_counting(build: Rewriter, node: Node, cast: Node, x: Node) -> Node | None:
    """`any` and `all` are exported as the extreme of a copy in integers."""
    if x.dtype is not DType.bool or node.dtype.is_float or node.attrs["how"] not in ("max", "min"):
        return None
    return build.rebuild(cast, [build.rebuild(node, [x])])


_COUNT = Op("reduce", _CAST, name="count")


@rule(Op("less", Scalar(0), Either(_COUNT, Op("reshape", _COUNT))))
def any_without_counting(
    build: Rewriter, node: Node, count: Node, cast: Node, x: Node
) -> Node | None:
    """The older exporter spells `any` as a count above zero."""
    is_count = x.dtype is DType.bool and cast.dtype is DType.i64 and count.attrs["how"] == "sum"
    if not is_count or not x.size:
        return None
    build.absorb(cast)
    return build.reshape(build.rebuild(count, [x], how="max"), node.shape)


@rule(Op("cast", Either(_CAST, Op("reshape", _CAST))))
def drop_round_trip_of_flags(build: Rewriter, node: Node, cast: Node, x: Node) -> Node | None:
    return build.reshape(x, node.shape) if node.dtype is x.dtype is DType.bool else None


FLAGS = (
    find_infinities_before_widening,
    reduce_before_counting,
    any_without_counting,
    drop_round_trip_of_flags,
)
