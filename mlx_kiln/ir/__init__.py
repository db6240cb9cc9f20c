"""The intermediate representation: graphs, types, the op table, the verifier and the text form."""

from mlx_kiln.ir import ops
from mlx_kiln.ir.builder import Builder
from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.graph import Choice, Graph, Node
from mlx_kiln.ir.table import OPS, Kind, kind_of, traits
from mlx_kiln.ir.types import Array, DType, Shape, TensorType

__all__ = [
    "OPS",
    "Array",
    "Builder",
    "Choice",
    "Constant",
    "DType",
    "Graph",
    "Kind",
    "Node",
    "Shape",
    "TensorType",
    "kind_of",
    "ops",
    "traits",
]
