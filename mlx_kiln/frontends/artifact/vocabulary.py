"""What a saved graph may hold: frontends' own ops, which are all that the format freezes.

The IR's core ops stay free to change, and a file cannot hand one a value of its own choosing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlx_kiln.errors import ModelError, UnsupportedError
from mlx_kiln.frontends.lattice.dialect import attributes_of
from mlx_kiln.frontends.mlx import dialect as mlx
from mlx_kiln.frontends.onnx.registry import NOTED, SIGNATURES, checked_attribute
from mlx_kiln.frontends.pytorch import dialect as aten
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.table import DIALECT_OPS, LEAVES


def check_vocabulary(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op not in (*LEAVES, "result"):
            _check(node)
        for value in node.attrs.values():
            if isinstance(value, Graph):
                check_vocabulary(value)


def _check(node: Node) -> None:
    for traced in (mlx, aten) if node.op in DIALECT_OPS and node.op != mlx.USER_KERNEL else ():
        if node.op.startswith(traced.PREFIX):
            if node.types or node.choice or node.attrs.keys() != {*traced.ATTRIBUTES}:
                raise ModelError(f"a saved {node.op} has only {', '.join(traced.ATTRIBUTES)}")
            return
    annotations = _annotations(node)
    if node.types or node.choice:
        raise ModelError(f"a saved {node.op} has no type and no variant")
    for name, value in node.attrs.items():
        if name not in annotations:
            raise UnsupportedError(f"this mlx-kiln knows no attribute {name!r} of {node.op}")
        if value is not None:
            checked_attribute(name, value, annotations[name])


def _annotations(node: Node) -> Mapping[str, Any]:
    if node.op in SIGNATURES:
        return {**SIGNATURES[node.op](node.attrs["opset"]).attributes, **dict.fromkeys(NOTED, int)}
    if node.op == mlx.USER_KERNEL:
        raise UnsupportedError(
            f"{node.sources[0]!r} is the model's own Metal kernel, and a .kiln file holds no code"
        )
    if node.op in DIALECT_OPS and node.op.startswith("lattice."):
        return attributes_of(node.op)
    raise UnsupportedError(
        f"{node.op} is no ONNX, MLX, ATen or lattice op that this mlx-kiln knows"
    )
