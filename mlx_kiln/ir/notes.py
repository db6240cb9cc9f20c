"""What a model file says of its graph besides the nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from mlx_kiln.ir.types import TensorType

COMPUTED, UNPROVED = "computed", "unproved"


@dataclass(frozen=True)
class Notes:
    overridable: Mapping[str, TensorType] = field(default_factory=dict)
    """The weights that are inputs too, so that a call may give other values."""
    output_types: Mapping[str, TensorType] = field(default_factory=dict)
    """As declared. Nothing relies on them."""
    torch_names: Mapping[str, str] = field(default_factory=dict)
    """By a node's name: the path of its module, or for a copy of a weight that weight's name."""
    folded: Mapping[str, str] = field(default_factory=dict)
    """By a weight that kept PyTorch's name but not its values: the norm that is folded into it."""
    doubtful: Mapping[str, str] = field(default_factory=dict)
    """By a node's name: whether an exporter `COMPUTED` the weights that it renamed, or may have."""


def module_in(name: str) -> str:
    """Return the module's path in a node's name: `mlp.0` in "mlp.0/Add" or "/mlp/mlp.0/Gemm"."""
    scopes = pairwise(name.strip("/").split("/"))
    return ".".join(outer for outer, inner in scopes if not inner.startswith(f"{outer}."))
