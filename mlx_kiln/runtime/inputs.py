"""Checks what the caller passes against what the model takes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, DType, TensorType
from mlx_kiln.ir.types import to_mlx, to_numpy

Types = Mapping[str, TensorType]


def _signature(expected: Types) -> str:
    return ", ".join(f"{name!r}: {type_}" for name, type_ in expected.items()) or "no inputs"


def _check_names(given: Collection[str], needed: Collection[str], expected: Types) -> None:
    problems = [f"there is no input {name!r}" for name in given if name not in expected]
    problems += [f"the input {name!r} is missing" for name in needed if name not in given]
    if problems:
        raise InputError(f"{'; '.join(problems)}. The model takes {_signature(expected)}")


def by_name(positional: Sequence[Any], named: Mapping[str, Any], expected: Types) -> dict[str, Any]:
    if len(positional) > len(expected):
        raise InputError(f"{len(positional)} inputs given. The model takes {_signature(expected)}")
    given = dict(zip(expected, positional, strict=False))
    if twice := given.keys() & named.keys():
        raise InputError(f"the input {twice.pop()!r} is given twice")
    return given | dict(named)


def static_types(shapes: Mapping[str, Sequence[int]], expected: Types) -> dict[str, TensorType]:
    """The inputs' types, given the shapes of at least the dynamic ones."""
    dynamic = [name for name, type_ in expected.items() if not type_.is_static]
    _check_names(shapes, dynamic, expected)
    types = {}
    for name, type_ in expected.items():
        try:
            shape = tuple(map(operator.index, shapes.get(name, type_.shape)))
        except TypeError as error:
            raise InputError(f"the shape of {name!r} must be whole numbers") from error
        if not type_.admits(shape) or any(size < 0 for size in shape):
            raise InputError(f"the input {name!r} has shape {list(shape)}; expected {type_}")
        types[name] = TensorType(type_.dtype, shape)
    return types


def as_arrays(inputs: Mapping[str, Any], expected: Types) -> list[mx.array]:
    """In the model's order, and with its element types."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs go in a dict, by name. The model takes {_signature(expected)}")
    _check_names(inputs, expected, expected)
    return [as_array(inputs[name], type_.dtype, name) for name, type_ in expected.items()]


def as_array(value: Any, dtype: DType, name: str) -> mx.array:
    """Floats round to the model's type. Any other conversion must keep every value."""
    if isinstance(value, mx.array):
        if value.dtype == dtype.mlx:
            return value
        if dtype.is_float and mx.issubdtype(value.dtype, mx.floating):
            wide = mx.float64 in (value.dtype, dtype.mlx)
            return value.astype(dtype.mlx, stream=mx.cpu if wide else None)
        value = to_numpy(value)
    what = f"the input {name!r}"
    return to_mlx(converted(in_numpy(value, what, dtype), dtype, what))


def converted(array: Array, dtype: DType, what: str) -> Array:
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy, order="C", copy=False)
    if result is not array:
        kept = np.isfinite(result) == np.isfinite(array) if dtype.is_float else result == array
        if not kept.all():
            raise InputError(f"{what} holds {array.dtype} values that {dtype} cannot")
    return result


def as_given(value: Any, what: str) -> mx.array:
    """With the element type that it has."""
    if isinstance(value, mx.array):
        return value
    array = in_numpy(value, what, "numbers")
    return to_mlx(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def in_numpy(value: Any, what: str, expected: object) -> Array:
    try:
        is_torch = hasattr(value, "detach")
        if is_torch and "bfloat16" in str(value.dtype):  # which NumPy cannot read
            return np.asarray(value.detach().float()).astype(DType.bf16.numpy)
        array = np.asarray(value.detach() if is_torch else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != DType.bf16.numpy:
        raise InputError(f"{what} holds {array.dtype}; expected {expected}")
    return array
