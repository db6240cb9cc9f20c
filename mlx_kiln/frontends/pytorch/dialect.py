"""The `aten.*` ops: PyTorch's own, by overload. They expand without PyTorch, so files hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from mlx_kiln.frontends.building.basics import broadcast
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.table import DIALECT_OPS

PREFIX = "aten."
ATTRIBUTES = ("arguments", "gives", "shapes")
"""The arguments in the schema's order, and the types and shapes of the results that are read.

Those that only describe the result, such as `dtype` and `device`, are left out.
"""
OPERAND = "%"
"""Stands among the arguments for the node's next operand."""

Operand = Node | float
"""A tensor or a Python number."""


@dataclass(frozen=True)
class Result:
    """The type of an op's first result, and how many of its results are read."""

    dtype: DType
    shape: Shape
    count: int = 1


Converter = Callable[..., Node | Sequence[Node]]
"""Takes the builder, the `Result` and the op's arguments. It raises for a form that it lacks.

What it returns is cast to each result's type, and reshaped or broadcast to its shape.
"""
_Function = TypeVar("_Function", bound=Converter)
CONVERTERS: dict[str, Converter] = {}


def converter(
    names: str, namespace: str = "aten", **fixed: Any
) -> Callable[[_Function], _Function]:
    """Register a function for the overloads in `names`, with `fixed` as further arguments."""

    def register(function: _Function) -> _Function:
        for name in names.split():
            CONVERTERS[f"{namespace}.{name}"] = partial(function, **fixed)
            DIALECT_OPS[f"{namespace}.{name}"] = expand
        return function

    return register


def expand(b: Builder, node: Node, operands: Sequence[Node]) -> list[Node]:
    types = list(zip(node.attrs["gives"], node.attrs["shapes"], strict=True))
    if all(0 in shape for _, shape in types):
        return [b.full(shape, 0, dtype) for dtype, shape in types]
    remaining = iter(operands)

    def filled(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(filled, argument))
        return next(remaining) if argument == OPERAND else argument

    first = Result(*types[0], count=len(types))
    made = CONVERTERS[node.op](b, first, *filled(node.attrs["arguments"]))
    results = [made] if isinstance(made, Node) else made[: len(types)]
    return [_fitted(b, x, *type_) for x, type_ in zip(results, types, strict=True)]


def _fitted(b: Builder, x: Node, dtype: DType, shape: Shape) -> Node:
    if 0 in shape:
        return b.full(shape, 0, dtype)
    x = b.cast(x, dtype)
    return b.reshape(x, shape) if x.size == math.prod(shape) else broadcast(b, x, shape)
