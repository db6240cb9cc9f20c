"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import apply, where, widen
from mlx_kiln.frontends.pytorch.dialect import Operand, Result, converter
from mlx_kiln.frontends.pytorch.ops.promotion import (
    as_type,
    for_arithmetic,
    for_comparison,
    wide_type,
)
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require

_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "bit_or"), "or"),
    **dict.fromkeys(("mul", "minimum", "bit_and"), "and"),
}


def combined(b: Builder, op: str, x: Node, y: Node) -> Node:
    if x.dtype is not DType.bool:
        return b.emit(op, x, y)
    if op == "bit_xor":
        return b.emit("not", b.emit("equal", x, y))
    return b.emit(_ON_BOOLEANS[op], x, y)


@converter("mul.Tensor mul.Scalar", op="mul")
@converter("div.Tensor div.Scalar", op="div")
def product(b: Builder, out: Result, x: Operand, y: Operand, *, op: str) -> Node:
    return combined(b, op, *for_arithmetic(b, out.dtype, x, y))


@converter("add.Tensor add.Scalar", op="add")
@converter("sub.Tensor sub.Scalar", op="sub")
def sum_(b: Builder, out: Result, x: Operand, y: Operand, alpha: float, *, op: str) -> Node:
    if alpha == 1:
        return product(b, out, x, y, op=op)
    x, y, factor = (as_type(b, each, wide_type(out.dtype)) for each in (x, y, alpha))
    return combined(b, op, x, combined(b, "mul", y, factor))


@converter("maximum", op="maximum")
@converter("minimum", op="minimum")
@converter("fmod.Tensor fmod.Scalar", op="fmod")
@converter("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", op="mod")
@converter("bitwise_and.Tensor bitwise_and.Scalar", op="bit_and")
@converter("bitwise_or.Tensor bitwise_or.Scalar", op="bit_or")
@converter("bitwise_xor.Tensor bitwise_xor.Scalar", op="bit_xor")
@converter("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", op="shift_left")
@converter("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", op="shift_right")
def in_result_type(b: Builder, out: Result, x: Operand, y: Operand, *, op: str) -> Node:
    return combined(b, op, as_type(b, x, out.dtype), as_type(b, y, out.dtype))


@converter("floor_divide floor_divide.Scalar", rounding="floor")
@converter("div.Tensor_mode div.Scalar_mode")
def divide(b: Builder, out: Result, x: Operand, y: Operand, rounding: str | None) -> Node:
    x, y = for_arithmetic(b, out.dtype, x, y)
    if rounding == "floor":
        return _floored_quotient(b, widen(b, x), widen(b, y))
    quotient = b.emit("div", x, y)
    return truncate(b, out, quotient) if rounding else quotient


def _floored_quotient(b: Builder, x: Node, y: Node) -> Node:
    """It agrees with the remainder, which the floor of a rounded quotient need not."""
    rest = b.emit("fmod", x, y)
    whole = b.emit("div", b.emit("sub", x, rest), y)
    opposed = combined(b, "bit_xor", apply(b, "less", rest, 0), apply(b, "less", y, 0))
    overshoots = b.emit("and", opposed, b.cast(rest, DType.bool))
    floored = b.emit("sub", whole, b.cast(overshoots, x.dtype))
    if not x.dtype.is_float:
        return floored
    return where(b, apply(b, "equal", y, 0), b.emit("div", x, y), b.emit("round", floored))


@converter("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(b: Builder, out: Result, x: Operand, y: Operand) -> Node:
    base, exponent = for_arithmetic(b, out.dtype, x, y)
    if not isinstance(y, Node) and abs(y) == 0.5:
        return b.emit("sqrt", base) if y > 0 else inverse_root(b, out, base)
    if out.dtype.is_float or (not isinstance(y, Node) and y >= 0):
        return b.emit("pow", base, exponent)
    # Of the integers, only 1 and -1 have negative powers that do not round to 0.
    vanishes = b.emit(
        "and", apply(b, "less", exponent, 0), apply(b, "less", 1, absolute(b, out, base))
    )
    return where(b, vanishes, 0, b.emit("pow", base, b.emit("abs", exponent)))


@converter("rsqrt")
def inverse_root(b: Builder, out: Result, x: Node) -> Node:
    return apply(b, "div", 1, b.emit("sqrt", b.cast(x, out.dtype)))


@converter("reciprocal")
def reciprocal(b: Builder, out: Result, x: Node) -> Node:
    return apply(b, "div", 1, b.cast(x, out.dtype))


@converter("abs")
def absolute(b: Builder, out: Result, x: Node) -> Node:
    return b.emit("abs", x)


@converter("neg")
def negate(b: Builder, out: Result, x: Node) -> Node:
    return b.emit("neg", x)


@converter("sign")
def sign(b: Builder, out: Result, x: Node) -> Node:
    """That of NaN is 0."""
    if x.dtype is DType.bool:
        return x
    above, below = apply(b, "less", 0, x), apply(b, "less", x, 0)
    return b.emit("sub", b.cast(above, x.dtype), b.cast(below, x.dtype))


@converter("floor", op="floor")
@converter("ceil", op="ceil")
@converter("round", op="round")
def rounded(b: Builder, out: Result, x: Node, *, op: str) -> Node:
    return b.emit(op, x) if x.dtype.is_float else x


@converter("trunc")
def truncate(b: Builder, out: Result, x: Node) -> Node:
    if not x.dtype.is_float:
        return x
    return where(b, apply(b, "less", x, 0), b.emit("ceil", x), b.emit("floor", x))


@converter("clamp clamp.Tensor hardtanh")
@converter("clamp_min clamp_min.Tensor", high=None)
def clamp(b: Builder, out: Result, x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = b.cast(x, out.dtype)
    for op, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = combined(b, op, x, as_type(b, bound, out.dtype))
    return x


@converter("eq.Tensor eq.Scalar", op="equal")
@converter("lt.Tensor lt.Scalar", op="less")
@converter("le.Tensor le.Scalar", op="less_equal")
def compare(b: Builder, out: Result, x: Operand, y: Operand, *, op: str) -> Node:
    return b.emit(op, *for_comparison(b, x, y))


@converter("gt.Tensor gt.Scalar", op="less")
@converter("ge.Tensor ge.Scalar", op="less_equal")
def compare_mirrored(b: Builder, out: Result, x: Node, y: Operand, *, op: str) -> Node:
    return compare(b, out, y, x, op=op)


@converter("ne.Tensor ne.Scalar")
def differs(b: Builder, out: Result, x: Node, y: Operand) -> Node:
    return b.emit("not", compare(b, out, x, y, op="equal"))


@converter("isnan")
def is_nan(b: Builder, out: Result, x: Node) -> Node:
    return b.emit("is_nan", x) if x.dtype.is_float else b.constant(False, DType.bool)


@converter("isinf")
def is_infinite(b: Builder, out: Result, x: Node) -> Node:
    if not x.dtype.is_float:
        return b.constant(False, DType.bool)
    return apply(b, "equal", b.emit("abs", x), math.inf)


@converter("logical_and", op="bit_and")
@converter("logical_or", op="bit_or")
@converter("logical_xor", op="bit_xor")
def logical(b: Builder, out: Result, x: Node, y: Node, *, op: str) -> Node:
    return combined(b, op, b.cast(x, DType.bool), b.cast(y, DType.bool))


@converter("logical_not bitwise_not")
def invert(b: Builder, out: Result, x: Node) -> Node:
    return b.emit("not" if out.dtype is DType.bool else "bit_not", b.cast(x, out.dtype))


@converter("where.self")
def choose(b: Builder, out: Result, condition: Node, yes: Node, no: Node) -> Node:
    arms = (b.cast(x, out.dtype) for x in (yes, no))
    return b.emit("where", b.cast(condition, DType.bool), *arms)


@converter("view.dtype")
def reinterpret(b: Builder, out: Result, x: Node) -> Node:
    if x.dtype is out.dtype:
        return x
    require(DType.bool not in (x.dtype, out.dtype), "a boolean has no bits to reinterpret")
    return b.emit("bitcast", x, dtype=out.dtype)
