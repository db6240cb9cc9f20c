"""Element types and tensor types."""

from __future__ import annotations

import enum
import math
import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np
import numpy.typing as npt

Shape = tuple[int, ...]
Array = npt.NDArray[Any]
Value: TypeAlias = "Array | mx.array"

DYNAMIC = -1
"""The size of an input axis that is only known when the model is called."""


class DType(enum.Enum):
    """An element type, named as the text form spells it."""

    bool = ("bool", mx.bool_)
    i8 = ("int8", mx.int8)
    i16 = ("int16", mx.int16)
    i32 = ("int32", mx.int32)
    i64 = ("int64", mx.int64)
    u8 = ("uint8", mx.uint8)
    u16 = ("uint16", mx.uint16)
    u32 = ("uint32", mx.uint32)
    u64 = ("uint64", mx.uint64)
    bf16 = ("bfloat16", mx.bfloat16)
    f16 = ("float16", mx.float16)
    f32 = ("float32", mx.float32)
    f64 = ("float64", mx.float64)

    def __init__(self, numpy_name: str, mlx: mx.Dtype) -> None:
        self.numpy_name, self.mlx, self.itemsize = numpy_name, mlx, mlx.size
        self.is_float = mx.issubdtype(mlx, mx.floating)
        self.is_half = self.is_float and self.itemsize == 2

    # An Enum's own are slow, and attributes are hashed and spelt for every node.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self._name_

    __str__ = __repr__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bf16:
            # It teaches NumPy the name. Most models do not need it, and it can be slow to import.
            import ml_dtypes  # noqa: F401
        return np.dtype(self.numpy_name)

    @staticmethod
    def of(array: Array | mx.array) -> DType:
        """The element type of an array. Raises KeyError for a type that the IR lacks."""
        return _BY_MLX[array.dtype] if isinstance(array, mx.array) else _of_numpy(array.dtype)


_BY_MLX = {dtype.mlx: dtype for dtype in DType}


@cache
def _of_numpy(given: np.dtype[Any]) -> DType:
    return {x.numpy: x for x in DType if x.numpy_name == given.name}[given]


@dataclass(frozen=True, eq=False, init=False, slots=True, weakref_slot=True)
class TensorType:
    """An element type and a shape. After specialisation every type is static.

    Equal types are one object, so comparing or hashing one costs nothing.
    """

    dtype: DType
    shape: Shape
    ranked: bool
    size: int = field(init=False, repr=False)
    nbytes: int = field(init=False, repr=False)
    _text: str = field(init=False, repr=False)

    def __new__(cls, dtype: DType, shape: Shape, ranked: bool = True) -> TensorType:
        return _interned(dtype, shape, ranked)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.dtype, self.shape, self.ranked)

    @property
    def wide_bytes(self) -> int:
        """Its size once half elements are widened to float32."""
        return self.size * max(4, self.dtype.itemsize)

    @property
    def is_static(self) -> bool:
        return self.ranked and DYNAMIC not in self.shape

    def admits(self, shape: Shape) -> bool:
        """Whether a tensor of this shape may stand for the type."""
        return not self.ranked or (
            len(shape) == len(self.shape)
            and all(ours in (DYNAMIC, its) for ours, its in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return self._text


_TYPES: WeakValueDictionary[tuple[DType, Shape, bool], TensorType] = WeakValueDictionary()
_TYPES_LOCK = threading.RLock()


@lru_cache(4096)  # planning drops and remakes the same types many times
def _interned(dtype: DType, shape: Shape, ranked: bool) -> TensorType:
    shape, new = tuple(map(operator.index, shape)), object.__new__(TensorType)
    size, sizes = math.prod(shape), ",".join(map(str, shape)).replace(str(DYNAMIC), "?")
    text = f"{dtype._name_}[{sizes if ranked else '*'}]"
    values = dtype, shape, ranked, size, size * dtype.itemsize, text
    for name, value in zip(TensorType.__dataclass_fields__, values, strict=True):
        object.__setattr__(new, name, value)
    with _TYPES_LOCK:
        return _TYPES.setdefault((dtype, shape, ranked), new)


def merged_types(types: Sequence[Mapping[str, TensorType]]) -> dict[str, TensorType]:
    """The last of them, with an axis made dynamic where an earlier one has another size."""
    merged = {}
    for name, last in types[-1].items() if types else ():
        shapes = [each[name].shape for each in types if name in each]
        sizes = (n[0] if len(set(n)) == 1 else DYNAMIC for n in zip(*shapes, strict=False))
        merged[name] = TensorType(last.dtype, tuple(sizes), len(set(map(len, shapes))) == 1)
    return merged


class TypeMismatchError(ValueError):
    """An op was given operands or attributes that do not fit together."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise TypeMismatchError(problem)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def to_mlx(array: Value) -> mx.array:
    if isinstance(array, mx.array):
        return array
    dtype = DType.of(array)
    if dtype is DType.bf16:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, dtype=dtype.mlx)  # without a dtype, MLX narrows float64


def to_numpy(array: Value) -> Array:
    if not isinstance(array, mx.array):
        return array
    if array.dtype == mx.bfloat16:
        return np.array(array.view(mx.uint16)).view(DType.bf16.numpy)
    return np.array(array)
