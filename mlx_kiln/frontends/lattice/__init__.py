"""The lattice frontend: an mlx-lattice artifact becomes a graph of `lattice.*` nodes."""

from __future__ import annotations

from pathlib import Path

from mlx_kiln.errors import ModelError
from mlx_kiln.frontends.lattice import dense_ops, dialect_cells, dialect_features, sparse_ops
from mlx_kiln.frontends.lattice.importer import import_module
from mlx_kiln.frontends.lattice.syntax import MAX_BYTES, parse
from mlx_kiln.frontends.lattice.weights import WEIGHT_FILE, WeightFile
from mlx_kiln.ir import Graph

__all__ = ["dense_ops", "dialect_cells", "dialect_features", "load_lattice", "sparse_ops"]


def load_lattice(path: Path) -> Graph:
    """Read an artifact, given its `graph.mlir`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    weights = WeightFile(path.parent / WEIGHT_FILE)
    try:
        return import_module(parse(data), weights)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
