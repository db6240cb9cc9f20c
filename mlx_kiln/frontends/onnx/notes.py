"""Reads what an ONNX graph declares, and what PyTorch's exporters leave in it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from onnx import GraphProto, NodeProto, ValueInfoProto

from mlx_kiln.errors import KilnError
from mlx_kiln.frontends.onnx.structure import weight_names
from mlx_kiln.frontends.onnx.tensors import type_of
from mlx_kiln.ir import TensorType
from mlx_kiln.ir.notes import Notes

_SCOPES = "pkg.torch.onnx.name_scopes"
"""A list of the paths of the modules around a node, from the outermost, and then its own name."""


def notes_of(graph: GraphProto) -> Notes:
    weights = set(weight_names(graph))
    names = {node.name: path for node in graph.node if (path := module_path(node))}
    # The older exporter keeps one of several equal weights, and copies it under the others' names.
    copies = (x for x in graph.node if x.op_type == "Identity" and weights.intersection(x.input))
    names |= {node.name: name for node in copies for name in node.output}
    return Notes(
        _types(value for value in graph.input if value.name in weights),
        _types(graph.output),
        {node: name for node, name in names.items() if node and isinstance(name, str)},
    )


def module_path(node: NodeProto) -> str:
    scopes = next((str(item.value) for item in node.metadata_props if item.key == _SCOPES), "")
    return str(["", "", *re.findall(r"'([^']*)'", scopes)][-2])


def _types(values: Iterable[ValueInfoProto]) -> dict[str, TensorType]:
    types = {}
    for value in values:
        with suppress(KilnError):  # it may be left untyped
            types[value.name] = type_of(value)
    return types
