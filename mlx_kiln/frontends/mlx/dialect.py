"""The `mlx.*` ops. Each expands through its converter, or else is replayed as one stock step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.ir.ops.primitives import COMPLEX, REPLAYS, held_type
from mlx_kiln.ir.table import DIALECT_OPS, infer_types
from mlx_kiln.ir.types import require

PREFIX = "mlx."
USER_KERNEL = f"{PREFIX}CustomKernel"
ATTRIBUTES = ("arguments", "takes", "gives", "shapes")
"""The primitive's own, its operands' and results' element types, and its results' shapes."""


@dataclass(frozen=True)
class Primitive:
    """What a converter is told, besides the primitive's own arguments."""

    operands: Sequence[Node]
    shape: Shape
    dtype: DType


Converter = Callable[..., "Node | Sequence[Node] | None"]
"""Takes the builder, the `Primitive` and its arguments. None leaves it to be replayed.

The result may be smaller than the primitive's, if it broadcasts to that.
"""
_CONVERTERS: dict[str, Converter] = {}


def converter(*names: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(names, function))
        DIALECT_OPS.update((PREFIX + name, _expand) for name in names)
        return function

    return register


def _expand(b: Builder, node: Node, operands: Sequence[Node]) -> Sequence[Node]:
    name, attrs = node.op.removeprefix(PREFIX), node.attrs
    types = list(map(held_type, attrs["gives"], attrs["shapes"]))
    made = None
    if name in _CONVERTERS and COMPLEX not in (*attrs["takes"], *attrs["gives"]):
        primitive = Primitive(operands, types[0].shape, types[0].dtype)
        made = _CONVERTERS[name](b, primitive, *attrs["arguments"])
    if made is None:
        return _replayed(b, name, node, operands)
    results = [
        x if x.shape == type_.shape else b.emit("broadcast", x, shape=type_.shape)
        for x, type_ in zip([made] if isinstance(made, Node) else made, types, strict=True)
    ]
    require([x.type for x in results] == types, "its results are not those that were traced")
    return results


def _replayed(b: Builder, name: str, node: Node, operands: Sequence[Node]) -> list[Node]:
    if name not in REPLAYS:
        raise UnsupportedError(f"this form of {name} cannot be replayed")
    attrs = {"name": name, **node.attrs}
    step = Node("primitive", tuple(operands), attrs, infer_types("primitive", operands, attrs))
    # It is lazy, so this only lets a form that cannot be replayed raise now, and not in a run.
    stock_function(step)(*(mx.zeros(x.shape, x.dtype.mlx) for x in operands))
    return _results(b.emit("primitive", *operands, **attrs))


def _user_kernel(b: Builder, node: Node, operands: Sequence[Node]) -> list[Node]:
    return _results(b.emit("user_kernel", *operands, **node.attrs))


def _results(node: Node) -> list[Node]:
    return [result_node(node, index) for index in range(len(node.types))]


DIALECT_OPS.update((PREFIX + name, _expand) for name in REPLAYS)
DIALECT_OPS[USER_KERNEL] = _user_kernel


@cache
def type_name(dtype: mx.Dtype) -> str:
    return next((each.name for each in DType if each.mlx == dtype), COMPLEX)


def argument(value: Any) -> Any:
    """One of a primitive's arguments, in a form that can be hashed and saved."""
    if isinstance(value, list | tuple):
        return tuple(map(argument, value))
    return type_name(value) if isinstance(value, mx.Dtype) else value
