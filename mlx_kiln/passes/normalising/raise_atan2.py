"""Recognises atan2, which ONNX lacks, and gives it the values that exporters' spellings lose.

Each spelling corrects atan(y / x) by the signs of x and y, so it is NaN where both are 0. There are
too many to list, so a candidate is tried at points of every combination of signs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice, product

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import Array, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.passes.matching.patterns import Either, Op, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

_X, _Y = Value("x"), Value("y")
_ARCTANGENT = Op("atan", Either(Op("div", _Y, _X), Op("mul", _Y, Op("div", Scalar(1), _X))))
_SIGN_TESTS: dict[str, Callable[..., Array]] = {
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "sign": np.sign,
}
_CORRECTIONS: dict[str, Callable[..., Array]] = {
    "where": np.where,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "cast": np.positive,
}
_MOST_NODES = 48
_YS, _XS = np.array(list(product((-7.0, -1.0, -0.3, 0.0, 0.2, 1.0, 5.0), repeat=2))).T


def _corrected(node: Node) -> Sequence[Node]:
    return node.inputs if node.op in _CORRECTIONS else ()


def _samples(root: Node, angle: Node, y: Node, x: Node) -> Array | None:
    """The root's value at each point, if it depends on nothing but the angle and on signs."""
    signed = {y: _YS, x: _XS, angle: np.arctan(_YS / _XS)}
    values: dict[Node, Array] = {angle: signed[angle]}
    for node in ancestors([root], [angle], _corrected):
        if node.op in _SIGN_TESTS:
            operands = [signed.get(z, 0.0 if z.scalar == 0 else None) for z in node.inputs]
            if any(z is None for z in operands) or sum(z in signed for z in node.inputs) != 1:
                return None
            values[node] = _SIGN_TESTS[node.op](*operands).astype(float)
        elif node.op in _CORRECTIONS:
            if node.op == "cast" and node.inputs[0].dtype.is_float:  # it may round
                return None
            values[node] = _CORRECTIONS[node.op](*map(values.get, node.inputs)).astype(float)
        elif node.scalar is not None:
            values[node] = np.full_like(_XS, node.scalar)
        else:
            return None
    return values[root]


def _is_atan2(root: Node, angle: Node, y: Node, x: Node) -> bool:
    with np.errstate(all="ignore"):
        got = _samples(root, angle, y, x)
    if got is None:
        return False
    # Spellings differ over the sign of pi on the negative x axis.
    got = np.where((_YS == 0) & (_XS < 0), np.abs(got), got)
    tolerance = max(4 * mx.finfo(root.dtype.mlx).eps, 1e-6)
    agrees = np.abs(got - np.arctan2(_YS, _XS)) <= tolerance
    return bool(np.all(agrees | (np.isnan(got) & (_YS == 0) & (_XS == 0))))


def _atan2(build: Rewriter, y: Node, x: Node) -> Node:
    """NumPy's values, and PyTorch's gradient, as the quotient never exceeds 1."""

    def emit(op: str, *operands: Node | float) -> Node:
        return build.emit(op, *(z if isinstance(z, Node) else build.scalar(z, x) for z in operands))

    def is_negative(z: Node) -> Node:  # also of -0
        return emit("or", emit("less", z, 0), emit("less", emit("div", 1, z), 0))

    steep = emit("less", emit("abs", x), emit("abs", y))
    small, large = emit("where", steep, x, y), emit("where", steep, y, x)
    origin = emit("and", emit("equal", x, 0), emit("equal", y, 0))
    corner = emit("and", *(emit("equal", emit("abs", z), math.inf) for z in (x, y)))
    small, large = (
        emit("where", corner, emit("where", emit("less", z, 0), -1, 1), z) for z in (small, large)
    )
    slope = emit("div", emit("where", origin, 0, small), emit("where", origin, 1, large))
    angle, turn = emit("atan", slope), emit("where", is_negative(y), -math.pi, math.pi)
    shallow = emit("where", is_negative(x), emit("add", angle, turn), angle)
    return emit("where", steep, emit("sub", emit("mul", turn, 0.5), angle), shallow)


@rule(Op(("where", "add", "sub")))
def atan2(build: Rewriter, node: Node) -> Node | None:
    if not node.dtype.is_float:
        return None
    # The walk is from the root, so that a long chain of sums is not followed to its start.
    near = [node]
    for each in islice(near, _MOST_NODES):
        near += [operand for operand in _corrected(each) if operand not in near]
    for angle in near if len(near) <= _MOST_NODES else ():
        for bound in _ARCTANGENT.matches(angle, {}):
            if _is_atan2(node, angle, **bound):
                build.absorb_between(node, *bound.values())
                return _atan2(build, **bound)
    return None
