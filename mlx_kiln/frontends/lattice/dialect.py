"""Declares `lattice.*` nodes, which expand into the IR's ops once their operands have shapes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.cells import Window
from mlx_kiln.ir.table import DIALECT_OPS

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def expansion(function: _Function) -> _Function:
    """The function takes a builder, the operands (`None` if absent) and the attributes.

    A node that has the attribute `dtype` yields features, which are cast to it. Saved models hold
    these nodes, so an op's name, operands, attributes and meaning may be added to but not changed.
    """

    def expand(build: Builder, node: Node, operands: Sequence[Node]) -> Sequence[Node]:
        attrs = {key: value for key, value in node.attrs.items() if key not in ("outputs", "dtype")}
        made = function(build, *(None if x.op == "absent" else x for x in operands), **attrs)
        if "dtype" in node.attrs:
            made = build.cast(made, node.attrs["dtype"])
        return [made] if isinstance(made, Node) else list(made)

    name = f"lattice.{function.__name__}"
    DIALECT_OPS[name], _FUNCTIONS[name] = expand, function
    return function


@cache
def attributes_of(op: str) -> dict[str, Any]:
    """The type of each attribute that the op takes, when it is not `None`."""
    types: dict[str, Any] = {"outputs": int, "dtype": DType}
    for item in inspect.signature(_FUNCTIONS[op], eval_str=True).parameters.values():
        if item.kind is item.VAR_KEYWORD:
            types |= dict.fromkeys(Window._fields, item.annotation)
        elif item.kind is item.KEYWORD_ONLY:
            types[item.name] = float if item.annotation == float | None else item.annotation
    return types


def integers(build: Builder, count: int, start: int = 0) -> Node:
    return build.constant(np.arange(start, start + count), DType.i32)


def column(build: Builder, values: Node) -> Node:
    return build.reshape(values, (values.size, 1))


def flat(build: Builder, values: Node) -> Node:
    return build.reshape(values, (values.size,))


def masked(build: Builder, live: Node, table: Node) -> Node:
    """The table with -1 in the rows that are not live."""
    return build.emit("where", live, table, build.scalar(-1, table))


def runs(build: Builder, labels: Node, count: int) -> tuple[Node, Node]:
    """The rows in order of label, and the edges in that order of the labels 0 to `count` - 1."""
    if not labels.size:
        return labels, build.full((count + 1,), 0, DType.i32)
    order = build.emit("sort_order", labels)
    ascending = build.emit("take", labels, order, axis=0)
    return order, build.emit("count_below", ascending, integers(build, count + 1))


def run_lengths(build: Builder, edges: Node) -> Node:
    count = edges.size - 1
    return build.emit("sub", build.slice(edges, 0, 1, count), build.slice(edges, 0, 0, count))
