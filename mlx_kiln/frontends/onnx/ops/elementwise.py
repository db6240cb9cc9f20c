"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from typing import Literal

from mlx_kiln.frontends.building.basics import apply, clamp, combine, scaled, where, widen
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Builder, DType, Node

_UNARY = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "bit_not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "is_nan",
    "Log1p": "log1p",
    "Neg": "neg",
    "Not": "not",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "bit_and",
    "BitwiseOr": "bit_or",
    "BitwiseXor": "bit_xor",
    "Div": "div",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "mul",
    "Or": "or",
    "Sub": "sub",
}
RoundMode = Literal["up", "down", "nearest"]


def unary(b: Builder, x: Node, *, op: str) -> Node:
    return b.emit(op, x)


def binary(b: Builder, x: Node, y: Node, *, op: str) -> Node:
    return b.emit(op, x, y)


for _function, _table in ((unary, _UNARY), (binary, _BINARY)):
    for _op_type, _op in _table.items():
        converter(_op_type, op=_op)(_function)


@converter("Greater", op="less")
@converter("GreaterOrEqual", op="less_equal")
def mirrored(b: Builder, x: Node, y: Node, *, op: str) -> Node:
    return b.emit(op, y, x)


@converter("Sum", op="add")
@converter("Max", op="maximum")
@converter("Min", op="minimum")
def variadic(b: Builder, *operands: Node, op: str) -> Node:
    return combine(b, op, operands)


@converter("Mean")
def mean(b: Builder, *operands: Node) -> Node:
    total = combine(b, "add", (widen(b, x) for x in operands))
    return b.cast(apply(b, "div", total, len(operands)), operands[0].dtype)


@converter("Xor")
def xor(b: Builder, x: Node, y: Node) -> Node:
    return b.emit("not", b.emit("equal", x, y))


@converter("Mod")
def mod(b: Builder, x: Node, y: Node, *, fmod: bool = False) -> Node:
    return b.emit("fmod" if fmod else "mod", x, y)


@converter("BitShift")
def bit_shift(b: Builder, x: Node, y: Node, *, direction: Literal["LEFT", "RIGHT"]) -> Node:
    return b.emit(f"shift_{direction.lower()}", x, y)


@converter("Pow")
def power(b: Builder, x: Node, y: Node) -> Node:
    if x.dtype.is_float or not y.dtype.is_float:
        exact = y.dtype is x.dtype or (y.scalar is not None and y.scalar in range(-256, 257))
        base = x if exact else widen(b, x)
    else:
        base = b.cast(x, DType.f64)
    return b.cast(b.emit("pow", base, b.cast(y, base.dtype)), x.dtype)


@converter("Reciprocal")
def reciprocal(b: Builder, x: Node) -> Node:
    return apply(b, "div", 1, x)


@converter("IsInf")
def is_inf(
    b: Builder, x: Node, *, detect_negative: bool = True, detect_positive: bool = True
) -> Node:
    if detect_negative and detect_positive:
        return apply(b, "equal", b.emit("abs", x), math.inf)
    if detect_negative or detect_positive:
        return apply(b, "equal", x, math.inf if detect_positive else -math.inf)
    return b.full(x.shape, False, DType.bool)


@converter("Where")
def choose(b: Builder, condition: Node, yes: Node, no: Node) -> Node:
    return b.emit("where", condition, yes, no)


@converter("Clip")
def clip(
    b: Builder,
    x: Node,
    low: Node | None = None,
    high: Node | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Node:
    for op, operand, attribute in (("maximum", low, min), ("minimum", high, max)):
        if operand is not None:
            x = b.emit(op, x, b.reshape(operand, ()))
        elif attribute is not None:
            x = apply(b, op, x, attribute)
    return x


@converter("Cast")
def cast(
    b: Builder, x: Node, *, to: DType, saturate: bool = True, round_mode: RoundMode = "up"
) -> Node:
    """`saturate` and `round_mode` only concern 8-bit floats, which `to` cannot be."""
    return b.cast(x, to)


@converter("CastLike")
def cast_like(
    b: Builder, x: Node, like: Node, *, saturate: bool = True, round_mode: RoundMode = "up"
) -> Node:
    return b.cast(x, like.dtype)


@converter("BitCast")
def bit_cast(b: Builder, x: Node, *, to: DType) -> Node:
    return b.emit("bitcast", x, dtype=to)


@converter("Relu")
def relu(b: Builder, x: Node) -> Node:
    return apply(b, "maximum", x, 0)


@converter("LeakyRelu")
def leaky_relu(b: Builder, x: Node, *, alpha: float = 0.01) -> Node:
    return prelu(b, x, b.scalar(alpha, x))


@converter("PRelu")
def prelu(b: Builder, x: Node, slope: Node) -> Node:
    return where(
        b, apply(b, "less", 0, x), x, b.emit("mul", x, slope)
    )  # 0 has the slope's gradient


@converter("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    return where(b, apply(b, "less", alpha, x), x, 0)


@converter("Elu")
def elu(b: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    is_above = apply(b, "less", 0, x)  # 0 has the curve's gradient
    return where(b, is_above, x, scaled(b, b.emit("expm1", where(b, is_above, 0, x)), alpha))


@converter("Selu")
def selu(
    b: Builder, x: Node, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Node:
    return scaled(b, elu(b, x, alpha=alpha), gamma)


@converter("HardSigmoid")
def hard_sigmoid(b: Builder, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clamp(b, apply(b, "add", scaled(b, x, alpha), beta), 0, 1)


@converter("Softsign")
def softsign(b: Builder, x: Node) -> Node:
    return b.emit("div", x, apply(b, "add", b.emit("abs", x), 1))


@converter("Gelu")
def gelu(b: Builder, x: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return b.emit("gelu" if approximate == "none" else "gelu_tanh", x)


@converter("Swish")
def swish(b: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    return b.emit("mul", x, b.emit("sigmoid", scaled(b, x, alpha)))
