"""Elementary functions and activations."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from mlx_kiln.frontends.building.basics import apply, scaled, where, widen
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.frontends.pytorch.ops.promotion import wide_type
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.types import require

_SAME_NAME = (
    "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p sigmoid silu sin sinh sqrt tan "
    "tanh"
)
_ERFC_VANISHES = 11
"""From here on erfc is 0 in float32."""
_LEAST_HALF_SLOPE = 2**-14
_SOFTPLUS_IS_LINEAR = 20
"""From here on softplus equals its operand in float32."""


def _elementary(b: Builder, out: Result, x: Node, *, op: str) -> Node:
    return b.emit(op, b.cast(x, out.dtype))


for _name in _SAME_NAME.split():
    converter(_name, op=_name)(_elementary)


def _require_short(out: Result) -> None:
    require(out.dtype is not DType.f64, "it has only the digits of float32")


@converter("erf")
def error_function(b: Builder, out: Result, x: Node) -> Node:
    _require_short(out)
    return _elementary(b, out, x, op="erf")


@converter("erfc")
def complementary_error_function(b: Builder, out: Result, x: Node) -> Node:
    """It keeps its digits in the tail, where 1 - erf has none."""
    _require_short(out)
    x = b.cast(x, DType.f32)
    size = apply(b, "minimum", b.emit("abs", x), _ERFC_VANISHES)
    t = apply(b, "div", 2, apply(b, "add", size, 2))
    centred, series = apply(b, "sub", t, 0.5), b.scalar(0, t)
    for coefficient in _erfc_series():
        series = apply(b, "add", b.emit("mul", series, centred), coefficient)
    tail = b.emit("mul", t, b.emit("exp", b.emit("sub", series, b.emit("mul", size, size))))
    return where(b, apply(b, "less", x, 0), apply(b, "sub", 2, tail), tail)


@cache
def _erfc_series() -> list[float]:
    """log(erfc(x) / t) + x^2 in falling powers of t - 1/2, where t is 2 / (2 + x)."""

    def exact(centred: float) -> float:
        x = 2 / (t := centred + 0.5) - 2
        return math.log(math.erfc(x) / t) + x * x

    span = (2 / (2 + _ERFC_VANISHES) - 0.5, 0.5)
    fitted = Chebyshev.interpolate(np.vectorize(exact), 10, span)
    return list(fitted.convert(kind=Polynomial).coef[::-1])


@converter("atan2", name="ArcTan2")
@converter("log2", name="Log", arguments=(0,))
@converter("log10", name="Log", arguments=(1,))
def by_primitive(
    b: Builder, out: Result, *operands: Node, name: str, arguments: tuple[int, ...] = ()
) -> Node:
    """MLX's own function, which is exact where a formula would not be, as at log2(8)."""
    dtype = wide_type(out.dtype)
    return b.emit(
        "primitive",
        *(b.cast(x, dtype) for x in operands),
        name=name,
        arguments=arguments,
        takes=(dtype.name,) * len(operands),
        gives=(dtype.name,),
        shapes=(broadcast_shape(*(x.shape for x in operands)),),
    )


@converter("exp2")
def power_of_two(b: Builder, out: Result, x: Node) -> Node:
    return apply(b, "pow", 2, b.cast(x, out.dtype))


@converter("relu")
def relu(b: Builder, out: Result, x: Node) -> Node:
    return apply(b, "maximum", x, 0)


@converter("leaky_relu")
def leaky_relu(b: Builder, out: Result, x: Node, slope: float) -> Node:
    """A slope that a half type holds to its full precision is rounded to it, which saves casts."""
    x = x if _LEAST_HALF_SLOPE <= abs(slope) <= 1 else widen(b, x)
    return where(b, apply(b, "less", 0, x), x, apply(b, "mul", x, slope))


@converter("elu")
def elu(b: Builder, out: Result, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    x = widen(b, x)
    is_above = apply(b, "less", 0, x)
    curve = b.emit("expm1", scaled(b, where(b, is_above, 0, x), input_scale))
    return scaled(b, where(b, is_above, x, scaled(b, curve, alpha)), scale)


@converter("gelu")
def gelu(b: Builder, out: Result, x: Node, approximate: str) -> Node:
    _require_short(out)
    return b.emit({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@converter("softplus")
def softplus(b: Builder, out: Result, x: Node, beta: float, threshold: float) -> Node:
    if beta == 1 and threshold >= _SOFTPLUS_IS_LINEAR and out.dtype is not DType.f64:
        return b.emit("softplus", x)
    x = widen(b, x)
    steep = scaled(b, x, beta)
    curve = apply(b, "div", b.emit("softplus", steep), beta)
    return where(b, apply(b, "less", threshold, steep), x, curve)
