"""Checks new values against the weights that they are for, and puts them in place."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.runtime.inputs import as_array, as_given
from mlx_kiln.weights.names import name_for, own_weights, torch_weights, with_weights

_NAMES_SHOWN = 5


def checked_values(
    given: Mapping[str, Any], types: Mapping[str, TensorType], *, strict: bool, keep_floats: bool
) -> dict[str, mx.array]:
    """Floats are rounded to their weight's type; with `keep_floats`, unless they are MLX's."""
    if strict and (unknown := [name for name in given if name not in types]):
        near = difflib.get_close_matches(unknown[0], types, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise InputError(f"the model has no weight {listed(unknown)}.{hint}")
    return {
        name: _checked(name, value, types[name], keep_floats and isinstance(value, mx.array))
        for name, value in given.items()
        if name in types
    }


def _checked(name: str, value: Any, type_: TensorType, keep_floats: bool) -> mx.array:
    what = f"the weight {name!r}"
    array = as_given(value, what)
    if array.shape != type_.shape:
        raise InputError(f"{what} has shape {list(array.shape)}; expected {type_}")
    is_float = mx.issubdtype(array.dtype, mx.floating)
    if is_float != type_.dtype.is_float or array.dtype == mx.complex64:
        raise InputError(f"{what} holds {str(array.dtype).split('.')[-1]}; expected {type_}")
    if array.dtype == type_.dtype.mlx or (is_float and keep_floats):
        return array
    return as_array(to_numpy(array), type_.dtype, name, "weight")


def updated(graphs: Sequence[Graph], values: Mapping[str, mx.array]) -> list[Graph]:
    """The graphs with checked values for their weights."""
    weights = (torch_weights(graphs[0]) if len(graphs) == 1 else {}) | own_weights(graphs)
    new = {}
    for name, value in values.items():
        weight = weights[name]
        new[weight] = weight.constant.replaced(
            weight.stored(to_numpy(value)), name_for(weight, name)
        )
    return [with_weights(graph, new) for graph in graphs]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
