"""Elementwise primitives and reductions."""

from __future__ import annotations

import math
from functools import partial

import mlx.core as mx

from mlx_kiln.frontends.mlx.dialect import Primitive, converter
from mlx_kiln.frontends.mlx.movement import sliding_windows
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.graph import beneath_reshapes
from mlx_kiln.ir.types import to_numpy

_SAME_NAME = "Abs Ceil Cos Cosh Erf Exp Expm1 Floor Log1p Maximum Minimum Round Sigmoid Sign Sin"
_OPS = {name: name.lower() for name in f"{_SAME_NAME} Less Sinh Tan Tanh".split()} | {
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")},
    "Divide": "div",
    "LessEqual": "less_equal",
    "LogicalAnd": "and",
    "LogicalNot": "not",
    "LogicalOr": "or",
    "Negative": "neg",
    "Power": "pow",
    "Remainder": "mod",
    "Select": "where",
    "StopGradient": "stop_gradient",
}
_BITWISE = ("bit_and", "bit_or", "bit_xor", "shift_left", "shift_right")
_REDUCTIONS = ("min", "max", "sum", "prod", "min", "max")
"""By MLX's number for each. The first two are `all` and `any`."""

BROADCASTING = {
    *_OPS,
    *("Add", "Subtract", "Multiply", "Square", "Sqrt", "Log", "LogAddExp", "AsType"),
    *("Equal", "NotEqual", "Greater", "GreaterEqual", "BitwiseBinary", "ArcTan2", "FloorDivide"),
}
"""The primitives that can do without the broadcasts which MLX puts before them."""


def _direct(op: str, b: Builder, p: Primitive) -> Node:
    return b.emit(op, *p.operands)


def _on_numbers(op: str, b: Builder, p: Primitive) -> Node | None:
    """A kernel would take true + true for 2."""
    return None if p.dtype is DType.bool else b.emit(op, *p.operands)


def _swapped(op: str, b: Builder, p: Primitive) -> Node:
    return b.emit(op, *reversed(p.operands))


for _name, _op in _OPS.items():
    converter(_name)(partial(_direct, _op))
converter("Add")(partial(_on_numbers, "add"))
converter("Subtract")(partial(_on_numbers, "sub"))
converter("Greater")(partial(_swapped, "less"))
converter("GreaterEqual")(partial(_swapped, "less_equal"))


@converter("Multiply")
def multiply(b: Builder, p: Primitive) -> Node:
    return _mean(b, *p.operands) or b.emit("mul", *p.operands)


def _mean(b: Builder, x: Node, factor: Node) -> Node | None:
    """MLX's mean is a sum, times the reciprocal of its length in the sum's own type."""
    total = beneath_reshapes(x)
    if total.op != "reduce" or total.attrs["how"] != "sum" or not x.dtype.is_float:
        return None
    count = math.prod(total.inputs[0].shape[axis] for axis in total.attrs["axes"])
    if not count or factor.scalar is None or factor.scalar != b.scalar(1 / count, x).scalar:
        return None
    pooled = _pooled(b, total.inputs[0], total.attrs["axes"], "mean")
    return b.reshape(pooled or b.rebuild(total, how="mean"), x.shape)


def _pooled(b: Builder, x: Node, axes: Shape, how: str) -> Node | None:
    """`nn.MaxPool` and `nn.AvgPool` reduce a strided view of the windows."""
    if not (x.dtype.is_float and (windows := sliding_windows(x, axes))):
        return None
    pooled = b.emit("pool", x.inputs[0], how=how, **windows)
    return b.reshape(pooled, [1 if axis in axes else n for axis, n in enumerate(x.shape)])


@converter("Square")
def square(b: Builder, p: Primitive) -> Node:
    return b.emit("mul", *p.operands, *p.operands)


@converter("Sqrt")
def square_root(b: Builder, p: Primitive, reciprocal: bool) -> Node:
    root = b.emit("sqrt", *p.operands)
    return b.emit("div", b.scalar(1, root), root) if reciprocal else root


@converter("Log")
def logarithm(b: Builder, p: Primitive, base: int) -> Node | None:
    """The bases are 2, 10 and e. The first two are replayed, to keep their powers exact."""
    return b.emit("log", *p.operands) if base == 2 else None


@converter("LogAddExp")
def softplus(b: Builder, p: Primitive) -> Node | None:
    x, y = p.operands
    return b.emit("softplus", x) if y.scalar == 0 else None


@converter("Equal")
def equal(b: Builder, p: Primitive, equal_nan: bool) -> Node | None:
    return None if equal_nan else b.emit("equal", *p.operands)


@converter("NotEqual")
def not_equal(b: Builder, p: Primitive) -> Node:
    return b.emit("not", b.emit("equal", *p.operands))


@converter("BitwiseBinary")
def bitwise(b: Builder, p: Primitive, how: int) -> Node:
    return b.emit(_BITWISE[how], *p.operands)


@converter("AsType")
def cast(b: Builder, p: Primitive, _: str) -> Node:
    return b.cast(p.operands[0], p.dtype)


def arange(start: float, stop: float, step: float, dtype: DType) -> mx.array:
    return mx.arange(start, stop, step, dtype.mlx, stream=mx.cpu if dtype is DType.f64 else None)


@converter("Arange")
def constant_range(b: Builder, p: Primitive, start: float, stop: float, step: float) -> Node:
    check_table(*p.shape)
    return b.constant(to_numpy(arange(start, stop, step, p.dtype)), p.dtype)


@converter("Reduce")
def reduce(b: Builder, p: Primitive, number: int, axes: Shape) -> Node | None:
    (x,), how = p.operands, _REDUCTIONS[number]
    if not x.size:
        return None
    if how == "max" and (pooled := _pooled(b, x, axes, how)):
        return pooled
    return b.emit("reduce", b.cast(x, p.dtype), how=how, axes=tuple(sorted(axes)))


@converter("ArgReduce")
def arg_reduce(b: Builder, p: Primitive, is_max: int, axis: int) -> Node:
    how = "max" if is_max else "min"
    return b.cast(b.emit("arg_reduce", *p.operands, how=how, axis=axis), p.dtype)


@converter("Softmax")
def softmax(b: Builder, p: Primitive, precise: bool) -> Node:
    return b.emit("softmax", *p.operands)
