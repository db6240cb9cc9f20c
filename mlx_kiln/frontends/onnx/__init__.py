"""The ONNX frontend: a file becomes a graph of `onnx.*` nodes, which expand into the IR's ops."""

from __future__ import annotations

from pathlib import Path

import onnx

from mlx_kiln.frontends.onnx import ops
from mlx_kiln.frontends.onnx.files import read_model
from mlx_kiln.frontends.onnx.functions import register_standard_functions
from mlx_kiln.frontends.onnx.importer import import_model
from mlx_kiln.ir import Graph
from mlx_kiln.ir.bulk import building_in_bulk

__all__ = ["load_onnx", "ops"]

register_standard_functions()


@building_in_bulk()
def load_onnx(source: Path | onnx.ModelProto) -> Graph:
    """Read a model. Only its inputs and constants have types until it is specialised."""
    if isinstance(source, onnx.ModelProto):
        return import_model(source, {}, folder=None)
    return import_model(*read_model(source), source.parent)
