"""What each op of the format takes: its operands' kinds, and its attributes' values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mlx_kiln.frontends.lattice.syntax import Named, Type
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import require

MAX_EXTENT = 2**20
"""Of a stride, a padding or a dilation. It keeps the arithmetic on cells within int64."""

MAX_TAPS = 2**15

Reader = Callable[[Any], Any]
"""Turns an attribute into a Python value, or raises a ValueError that says what it must be."""

_SPARSE_FIELDS = {"rank = 3", "coord = batch_x_y_z", "feature = row_channel"}
_FLOATS = (DType.f32, DType.f16)


def kind_and_dtype(type_: Type) -> tuple[str, DType]:
    """The kind is "tensor", "sparse", or a family of weights."""
    if isinstance(type_, TensorType):
        return "tensor", type_.dtype
    for dtype in _FLOATS:
        if type_.name == "!lattice.weight" and type_.fields[1:] == (str(dtype),):
            return f"{type_.fields[0]} weight", dtype
        sparse_fields = {*_SPARSE_FIELDS, f"dtype = {dtype}"}
        if type_.name == "!lattice.sparse_tensor" and set(type_.fields) == sparse_fields:
            return "sparse", dtype
    raise ValueError(f"the type {type_} is unknown")


def word(enum: str, *words: str) -> Reader:
    def read(value: Any) -> str:
        known = [Named(f"#lattice.{enum}", (each,)) for each in words]
        require(value in known, f"#lattice.{enum}<...> with one of {', '.join(words)}")
        return words[known.index(value)]

    return read


def one_of(*options: str | int) -> Reader:
    def read(value: Any) -> Any:
        require(value in options, " or ".join(map(repr, options)))
        return value

    return read


def _instance(kind: type, wanted: str) -> Reader:
    def read(value: Any) -> Any:
        require(isinstance(value, kind), wanted)
        return value

    return read


def _scalar(kind: type, wanted: str, test: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> Any:
        is_number = isinstance(value, kind) or (isinstance(value, int) and abs(value) < 2**63)
        require(is_number and test(value), wanted)
        return kind(value)

    return read


def _triple(kind: type, wanted: str, test: Callable[[float], bool]) -> Reader:
    wanted = f"an array of three {wanted}"
    element = _scalar(kind, wanted, test)

    def read(value: Any) -> tuple[Any, ...]:
        require(isinstance(value, tuple) and len(value) == 3, wanted)
        return tuple(map(element, value))

    return read


_EXTENTS = _triple(int, f"integers from 1 to {MAX_EXTENT}", lambda n: 1 <= n <= MAX_EXTENT)
_NUMBER = _scalar(float, "a number", lambda _: True)
_POSITIVE = _scalar(float, "a number above 0", lambda x: x > 0)
_TEXT = _instance(str, "a string")


def _kernel_size(value: Any) -> Any:
    require(math.prod(_EXTENTS(value)) <= MAX_TAPS, f"at most {MAX_TAPS} taps in all")
    return value


_ATTRIBUTES: dict[str, Reader] = {
    "accumulation": one_of("canonical_f32"),
    "alpha": _scalar(float, "a number from 0 up", lambda x: x >= 0),
    "approximate": word("gelu_approx", "none", "precise", "tanh", "fast"),
    "axis": one_of(-1, 1),
    "batch_size": _scalar(int, "an integer from -1 up", lambda n: -1 <= n < 2**31),
    "beta": _POSITIVE,
    "coord_order": word("coord", "batch_x_y_z"),
    "dilation": _EXTENTS,
    "eps": _POSITIVE,
    "fill": _NUMBER,
    "interpolation": word("point_interpolation", "nearest", "linear"),
    "join": word("join", "inner", "left", "right", "outer"),
    "kernel_size": _kernel_size,
    "layout": word(
        "weight_layout", "conv3d_o_xyz_i", "linear_o_i", "embedding_n_c", "channel_c", "bias_c"
    ),
    "lhs_fill": _NUMBER,
    "mode": word("pool_mode", "sum", "max", "avg"),
    "op": word("binary_op", "add", "sub", "mul", "maximum", "minimum"),
    "origin": _triple(float, "finite numbers", math.isfinite),
    "packing": _instance(Named, "#lattice.packing<...>"),
    "padding": _triple(int, f"integers from 0 to {MAX_EXTENT}", lambda n: 0 <= n <= MAX_EXTENT),
    "reduction": word("voxel_reduction", "sum", "mean"),
    "rhs_fill": _NUMBER,
    "storage_key": _TEXT,
    "stride": _EXTENTS,
    "sym_name": _TEXT,
    "threshold": _NUMBER,
    "voxel_size": _triple(float, "finite numbers above 0", lambda x: 0 < x < math.inf),
}


@dataclass(frozen=True)
class OpSchema:
    function: Callable[..., Any]
    """Takes the scope, the operands' values, and the attributes as keywords."""
    operands: tuple[str, ...]
    """Their kinds. A last one that ends in "?" may be left out."""
    attributes: dict[str, Reader]


SCHEMAS: dict[str, OpSchema] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def lattice_op(
    name: str, *operands: str, attributes: tuple[str, ...] = (), **readers: Reader
) -> Callable[[_Function], _Function]:
    """Declare an op. Its attributes are the function's required keywords, and `attributes`."""

    def declare(function: _Function) -> _Function:
        keywords = [
            parameter.name
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
        ]
        known = _ATTRIBUTES | readers
        table = {key: known[key] for key in (*keywords, *attributes)}
        SCHEMAS[f"lattice.{name}"] = OpSchema(function, operands, table)
        return function

    return declare
