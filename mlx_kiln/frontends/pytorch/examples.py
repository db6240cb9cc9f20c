"""Reads the example values of Dynamo's nodes: fake tensors, as the whole trace has left them."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from mlx_kiln.frontends.pytorch.tensors import storage_of


def example_of(node: Any) -> Any:
    """What is not a node stands for itself."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def examples_of(nodes: Any) -> list[torch.Tensor]:
    """Return the dense tensors among the examples of some nodes, in any nesting."""
    examples = tree_leaves(list(map(example_of, tree_leaves(nodes))))
    return [x for x in examples if torch.is_tensor(x) and x.layout is torch.strided]


def storages_of(*tensors: Any) -> set[int]:
    return set(map(storage_of, tree_leaves(tensors)))


def version_of(example: torch.Tensor) -> int:
    """Return how many of the trace's writes to it autograd has counted."""
    return 0 if example.is_inference() else example._version
