"""Checks new values against the weights that they are for, and puts them in place."""

from __future__ import annotations

import difflib
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, Graph, TensorType
from mlx_kiln.ir.types import Value, to_numpy
from mlx_kiln.runtime.inputs import converted, in_numpy
from mlx_kiln.weights.names import (
    Weight,
    check_not_folded,
    folded_error,
    name_for,
    own_weights,
    weights_by_any_name,
    with_weights,
)

_NAMES_SHOWN = 5
_SAMPLE = 4096


def checked_values(
    given: Mapping[str, Any], types: Mapping[str, TensorType], *, strict: bool, keep_floats: bool
) -> dict[str, Value]:
    """Floats are rounded to their weight's type; with `keep_floats`, MLX's stay as they are."""
    if strict and (unknown := [name for name in given if name not in types]):
        near = difflib.get_close_matches(unknown[0], types, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"the model has no weight {listed(unknown)}.{hint}")
    return {
        name: _checked(name, value, types[name], keep_floats and isinstance(value, mx.array))
        for name, value in given.items()
        if name in types
    }


def _checked(name: str, value: Any, type_: TensorType, stays_in_mlx: bool) -> Value:
    what = f"the weight {name!r}"
    if isinstance(value, np.ndarray) and value.dtype.name in ("int4", "uint4"):
        value = value.astype(np.int8)  # as `onnx.numpy_helper` gives them
    if stays_in_mlx or (isinstance(value, mx.array) and value.dtype == mx.complex64):
        array, is_float = value, mx.issubdtype(value.dtype, mx.floating)
    else:
        array = to_numpy(value) if isinstance(value, mx.array) else in_numpy(value, what, type_)
        is_float = array.dtype.kind not in "biu"
    if array.shape != type_.shape:
        raise InputError(f"{what} has shape {list(array.shape)}; expected {type_}")
    is_exact = array.dtype == type_.dtype.mlx if isinstance(array, mx.array) else True
    if is_float != type_.dtype.is_float or not (is_float or is_exact):
        raise InputError(f"{what} holds {str(array.dtype).split('.')[-1]}; expected {type_}")
    if isinstance(array, mx.array):
        return array
    result = converted(array, type_.dtype, what)
    is_the_callers = result is array and not isinstance(value, mx.array)
    return result.copy() if is_the_callers else result


def updated(graphs: Sequence[Graph], values: Mapping[str, Value]) -> list[Graph]:
    """The graphs with checked values for their weights."""
    weights = weights_by_any_name(graphs[0]) if len(graphs) == 1 else own_weights(graphs)
    arrays = {name: weights[name].stored(to_numpy(value)) for name, value in values.items()}
    for name in arrays:
        check_not_folded(weights[name], name)
    _check_no_factor_is_lost(weights, arrays)
    new = {
        weights[name]: weights[name].constant.replaced(array, name_for(weights[name], name))
        for name, array in arrays.items()
    }
    settled = {node for weight in new for node in weight.unproved}
    return [_without_doubts(with_weights(graph, new), settled) for graph in graphs]


def _check_no_factor_is_lost(weights: Mapping[str, Weight], arrays: Mapping[str, Array]) -> None:
    """Raise if the only weights that are the file's, rescaled, are ones that may hold a factor."""

    def is_rescaled(name: str) -> bool:
        return _is_rescaled(weights[name].constant.numpy(), arrays[name])

    scaled = [name for name in arrays if weights[name].unproved and is_rescaled(name)]
    if scaled and not any(is_rescaled(name) for name in arrays if not weights[name].unproved):
        raise folded_error(scaled[0])


def _is_rescaled(old: Array, new: Array) -> bool:
    """Whether they differ by more than rounding, and mostly by a factor or a shift."""
    a, b = (x.flat[:_SAMPLE].astype(float) for x in (old, new))
    if not (np.isfinite([a, b]).all() and a.size > 2 and a.std() and b.std()):
        return False
    fit = np.corrcoef(a, b)[0, 1] ** 2
    change, unexplained = np.mean((b - a) ** 2), b.var() * (1 - fit)
    return bool(fit > 0.8 and change > max(1e-4 * np.mean(a**2), 10 * unexplained))


def _without_doubts(graph: Graph, nodes: Container[str]) -> Graph:
    doubtful = {node: doubt for node, doubt in graph.notes.doubtful.items() if node not in nodes}
    is_same = doubtful == graph.notes.doubtful
    return graph if is_same else replace(graph, notes=replace(graph.notes, doubtful=doubtful))


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
