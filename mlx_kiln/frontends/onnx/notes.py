"""Reads what an ONNX graph declares, and what PyTorch's exporters leave in it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from onnx import GraphProto, NodeProto, ValueInfoProto

from mlx_kiln.errors import KilnError
from mlx_kiln.frontends.onnx.foldings import doubtful_readers
from mlx_kiln.frontends.onnx.structure import weight_names
from mlx_kiln.frontends.onnx.tensors import type_of
from mlx_kiln.ir import TensorType
from mlx_kiln.ir.notes import Notes

_SCOPES = "pkg.torch.onnx.name_scopes"
"""A list of the paths of the modules around a node, from the outermost, and then its own name."""
_REWRITES = "pkg.onnxscript.rewriter.rule_name"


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
        {name: module_path(x) for x in graph.node if _has_a_folded_norm(x) for name in x.input[1:]},
        doubtful_readers(graph),
    )


def module_path(node: NodeProto) -> str:
    return str(["", "", *re.findall(r"'([^']*)'", _property(node, _SCOPES))][-2])


def _has_a_folded_norm(node: NodeProto) -> bool:
    return len(node.input) > 1 and "FuseBatchNormInto" in _property(node, _REWRITES)


def _property(node: NodeProto, key: str) -> str:
    return next((str(item.value) for item in node.metadata_props if item.key == key), "")


def _types(values: Iterable[ValueInfoProto]) -> dict[str, TensorType]:
    types = {}
    for value in values:
        with suppress(KilnError):  # it may be left untyped
            types[value.name] = type_of(value)
    return types
