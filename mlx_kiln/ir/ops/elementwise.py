"""Elementwise ops. Operands broadcast as in NumPy, and never change type implicitly."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.rows import Part, Rows, aligned_rows
from mlx_kiln.ir.table import OPS, Kind, OpDef, TypeRule, temporaries
from mlx_kiln.ir.types import DType, Shape, TensorType, TypeMismatchError, require


def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise TypeMismatchError(f"shapes {shapes} do not broadcast")
                result[axis] = size
    return tuple(result)


def _same(*operands: TensorType) -> TensorType:
    if any(operand.dtype is not operands[0].dtype for operand in operands):
        raise TypeMismatchError(f"operands have different types: {', '.join(map(str, operands))}")
    return TensorType(operands[0].dtype, broadcast_shape(*(x.shape for x in operands)))


def _floating(*operands: TensorType) -> TensorType:
    require(operands[0].dtype.is_float, f"needs a floating-point operand, not {operands[0]}")
    return _same(*operands)


def _boolean(*operands: TensorType) -> TensorType:
    return TensorType(DType.bool, _same(*operands).shape)


def _integral(*operands: TensorType) -> TensorType:
    require(not operands[0].dtype.is_float, f"needs an integer operand, not {operands[0]}")
    return _same(*operands)


def _where_type(condition: TensorType, yes: TensorType, no: TensorType) -> TensorType:
    require(condition.dtype is DType.bool, f"the condition is {condition}, not bool")
    chosen = _same(yes, no)
    return TensorType(chosen.dtype, broadcast_shape(condition.shape, chosen.shape))


def _cast_type(x: TensorType, *, dtype: DType) -> TensorType:
    return TensorType(dtype, x.shape)


def _bitcast_type(x: TensorType, *, dtype: DType) -> TensorType:
    require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    return TensorType(dtype, x.shape)


def _declare(
    name: str, infer: TypeRule, meaning: Callable[..., mx.array], formula: str, **traits: Any
) -> None:
    def part(node: Node, rows: Rows) -> Part:
        return Part(aligned_rows(node, rows, range(len(node.inputs))))

    traits.setdefault("scratch", temporaries(0))
    OPS[name] = OpDef(infer, meaning, Kind.ELEMENTWISE, formula, part=part, **traits)


def _gate(name: str, meaning: Callable[..., mx.array], formula: str, copies: int) -> None:
    """Declare an activation that multiplies its operand by a number from 0 to 1."""
    scratch = temporaries(copies, widens=True)
    _declare(name, _floating, meaning, formula, scratch=scratch, magnitude=abs)


def _guarded(floats: int, integers: int) -> Callable[[Node], int]:
    """The scratch of a division, which takes more temporaries on integers."""
    return lambda node: temporaries(floats if node.dtype.is_float else integers)(node)


def _cast(x: mx.array, *, dtype: DType) -> mx.array:
    return x.astype(dtype.mlx)


def _bitcast(x: mx.array, *, dtype: DType) -> mx.array:
    return x.view(dtype.mlx)


def is_square(node: Node) -> bool:
    while node.op in ("cast", "reshape", "transpose"):
        node = node.inputs[0]
    return node.op == "mul" and node.inputs[0] is node.inputs[1]


def widens(node: Node) -> bool:
    """Whether it casts a half to float32, which a kernel does as it loads."""
    return node.op == "cast" and node.inputs[0].dtype.is_half and node.dtype is DType.f32


def widened(x: mx.array) -> mx.array:
    """A half-precision array as float32; any other as it is."""
    return x.astype(mx.float32) if x.dtype in (mx.float16, mx.bfloat16) else x


def length(squares: mx.array) -> mx.array:
    """The root of a sum of squares. As in PyTorch's norms, its gradient at zero is zero."""
    is_zero = squares == 0
    return mx.where(is_zero, 0, mx.sqrt(mx.where(is_zero, 1, squares)))


def _rounded_once(function: Callable[[mx.array], mx.array]) -> Callable[[mx.array], mx.array]:
    return wraps(function)(lambda x: function(widened(x)).astype(x.dtype))


def _harmless(divisor: mx.array) -> mx.array:
    """1 in place of 0 and -1, on which an x86 processor's integer division may end the process."""
    signed = mx.issubdtype(divisor.dtype, mx.signedinteger)
    return mx.where((divisor == 0) | (signed and divisor == -1), 1, divisor)


def _divide(x: mx.array, y: mx.array) -> mx.array:
    """Integers round towards zero, and give 0 for a divisor of 0."""
    if mx.issubdtype(x.dtype, mx.floating):
        return x / y
    divisor = _harmless(y)
    return mx.where(divisor == y, mx.floor_divide(x - _fmod(x, y), divisor), x * y)


def _mod(x: mx.array, y: mx.array) -> mx.array:
    return mx.remainder(x, y if mx.issubdtype(x.dtype, mx.floating) else _harmless(y))


def _fmod(x: mx.array, y: mx.array) -> mx.array:
    if mx.issubdtype(x.dtype, mx.floating):
        sign = mx.where(x < 0, -1, mx.array(1, x.dtype))  # unlike abs, it keeps the gradient at 0
        return mx.remainder(x * sign, mx.abs(y)) * sign
    floored = _mod(x, y)  # the lowest integer has no absolute value
    return mx.where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def _shift_left(x: mx.array, by: mx.array) -> mx.array:
    return mx.where((by >= 0) & (by < 8 * x.itemsize), x << by, 0)


def _shift_right(x: mx.array, by: mx.array) -> mx.array:
    bits = 8 * x.itemsize
    return mx.where((by >= 0) & (by < bits), x >> by, x >> (bits - 1) >> 1)


@_rounded_once
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@_rounded_once
def _gelu(x: mx.array) -> mx.array:
    return x * 0.5 * (1 + mx.erf(x * math.sqrt(0.5)))


@_rounded_once
def _gelu_tanh(x: mx.array) -> mx.array:
    return x * 0.5 * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_declare("add", _same, mx.add, "{0} + {1}", commutative=True, magnitude=operator.add)
_declare("sub", _same, mx.subtract, "{0} - {1}", magnitude=operator.add)
_declare("mul", _same, mx.multiply, "{0} * {1}", commutative=True, magnitude=operator.mul)
_declare("div", _same, _divide, "metal::precise::divide({0}, {1})", scratch=_guarded(0, 16))
_declare("pow", _same, mx.power, "metal::precise::pow({0}, {1})")
_declare("mod", _same, _mod, "", scratch=_guarded(0, 4), needs_digits=True)
_declare("fmod", _same, _fmod, "", scratch=_guarded(5, 11), needs_digits=True)
_declare("maximum", _same, mx.maximum, "kiln_maximum({0}, {1})", commutative=True, magnitude=max)
_declare("minimum", _same, mx.minimum, "kiln_minimum({0}, {1})", commutative=True, magnitude=max)
_declare("neg", _same, mx.negative, "-{0}")
_declare("stop_gradient", _same, mx.stop_gradient, "{0}", magnitude=abs)
_declare("abs", _same, mx.abs, "metal::fabs({0})")
_declare("sign", _same, mx.sign, "", smooth=False)
_declare("floor", _floating, mx.floor, "metal::floor({0})", smooth=False, needs_digits=True)
_declare("ceil", _floating, mx.ceil, "metal::ceil({0})", smooth=False, needs_digits=True)
_declare("round", _floating, mx.round, "metal::rint({0})", smooth=False, needs_digits=True)
_declare("sqrt", _floating, mx.sqrt, "metal::precise::sqrt({0})")
_declare("exp", _floating, mx.exp, "metal::precise::exp({0})")
_declare("log", _floating, mx.log, "metal::precise::log({0})")
_declare("sin", _floating, mx.sin, "metal::precise::sin({0})", needs_digits=True)
_declare("cos", _floating, mx.cos, "metal::precise::cos({0})", needs_digits=True)
_declare("tanh", _floating, mx.tanh, "metal::precise::tanh({0})", magnitude=lambda _: 1)
_declare("tan", _floating, mx.tan, "", needs_digits=True)
_declare("asin", _floating, mx.arcsin, "")
_declare("acos", _floating, mx.arccos, "")
_declare("atan", _floating, mx.arctan, "")
_declare("sinh", _floating, mx.sinh, "")
_declare("cosh", _floating, mx.cosh, "")
_declare("asinh", _floating, mx.arcsinh, "")
_declare("acosh", _floating, mx.arccosh, "")
_declare("atanh", _floating, mx.arctanh, "")
_declare("expm1", _floating, mx.expm1, "kiln_expm1({0})")
_declare("log1p", _floating, mx.log1p, "")
_declare("erf", _floating, mx.erf, "kiln_erf({0})")
_declare("sigmoid", _floating, mx.sigmoid, "kiln_sigmoid({0})", magnitude=lambda _: 1)
_declare("softplus", _floating, lambda x: mx.logaddexp(x, 0), "kiln_softplus({0})")
_gate("silu", _silu, "{0} * kiln_sigmoid({0})", 1)
_gate("gelu", _gelu, "kiln_gelu({0})", 4)
_gate("gelu_tanh", _gelu_tanh, "kiln_gelu_tanh({0})", 8)
_declare("equal", _boolean, mx.equal, "float({0} == {1})", smooth=False)
_declare("less", _boolean, mx.less, "float({0} < {1})", smooth=False)
_declare("less_equal", _boolean, mx.less_equal, "float({0} <= {1})", smooth=False)
_declare("is_nan", _boolean, mx.isnan, "float(metal::isnan({0}))")
_declare("and", _boolean, mx.logical_and, "{0} * {1}")
_declare("or", _boolean, mx.logical_or, "metal::fmax({0}, {1})")
_declare("not", _boolean, mx.logical_not, "1.0f - {0}")
_declare("bit_and", _integral, mx.bitwise_and, "")
_declare("bit_or", _integral, mx.bitwise_or, "")
_declare("bit_xor", _integral, mx.bitwise_xor, "")
_declare("bit_not", _integral, mx.bitwise_invert, "")
_declare("shift_left", _integral, _shift_left, "", scratch=temporaries(4))
_declare("shift_right", _integral, _shift_right, "", scratch=temporaries(6))
_declare("bitcast", _bitcast_type, _bitcast, "", smooth=False)
_declare(
    "where", _where_type, mx.where, "{0} != 0.0f ? {1} : {2}", magnitude=lambda _, *both: max(both)
)
_declare("cast", _cast_type, _cast, "{0}", magnitude=abs)
