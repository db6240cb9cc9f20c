"""Respells the ops to which PyTorch's ONNX exporter gives another meaning than PyTorch does."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import onnx
import torch
from torch.fx import GraphModule, Node

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.onnx.notes import is_detach
from mlx_kiln.frontends.onnx.registry import OWN_DOMAIN
from mlx_kiln.frontends.onnx.structure import reads_of, subgraphs

aten = torch.ops.aten


def correct(program: torch.export.ExportedProgram) -> None:
    """In place. A node stays as the last op of its respelling, so its readers need no change."""
    for module in (x for x in program.graph_module.modules() if isinstance(x, GraphModule)):
        for node in list(module.graph.nodes):
            if respell := _RESPELLINGS.get(node.target):
                with module.graph.inserting_before(node):
                    respell(node)
        module.recompile()


def restore_detaches(graph: onnx.GraphProto, weights: Container[str]) -> None:
    """In place. The exporter writes `Identity`, through which a gradient would pass."""
    _restore_detaches(graph, {value.name for value in graph.input if value.name not in weights})


def _restore_detaches(graph: onnx.GraphProto, varying: set[str]) -> None:
    for node in graph.node:
        if varying.intersection(reads_of(node)):
            varying.update(node.output)
            for body in subgraphs(node):
                _restore_detaches(body, varying | {value.name for value in body.input})
            if node.op_type == "Identity" and is_detach(node):
                node.domain, node.op_type = OWN_DOMAIN, "Detach"


def _argument(node: Node, name: str) -> Any:
    schema = node.target._schema  # type: ignore[union-attr]
    given = dict(zip((x.name for x in schema.arguments), node.args, strict=False))
    return (given | dict(node.kwargs)).get(name)


def _before(node: Node, op: Any, *arguments: Any) -> Node:
    new = node.graph.call_function(op, arguments)
    new.meta = {key: value for key, value in node.meta.items() if key != "val"}
    return new


def _become(node: Node, op: Any, *arguments: Any) -> None:
    node.target, node.args, node.kwargs = op, arguments, {}


def _squeeze(node: Node) -> None:
    """ONNX's refuses an axis that is longer than 1, which PyTorch's passes over."""
    _become(node, aten.reshape.default, node.args[0], list(node.meta["val"].shape))


def _log_sigmoid(node: Node) -> None:
    """It would be the log of a sigmoid, which is -inf from -104, or in float16 from -17."""
    negated = _before(node, aten.neg.default, node.args[0])
    _become(node, aten.neg.default, _before(node, aten.softplus.default, negated))


def _attention(node: Node) -> None:
    """A query whose every key is masked gives zeros, and would give NaN or the values' mean."""
    if (mask := _argument(node, "attn_mask")) is None:
        return
    hiding = False if mask.meta["val"].dtype is torch.bool else -math.inf
    is_dead = _before(node, aten.all.dim, _before(node, aten.eq.Scalar, mask, hiding), -1, True)
    _become(node, aten.masked_fill.Scalar, node.graph.node_copy(node), is_dead, 0)


def _detach_in_place(node: Node) -> None:
    """It would be dropped."""
    _become(node, aten.detach.default, node.args[0])


def _detach(node: Node) -> None:
    """After a write through it, its operand's readers would read it, and lose their gradient."""
    (operand,) = node.all_input_nodes
    if any(reader > write for write in _writes_through(node) for reader in operand.users):
        _become(node, aten.alias.default, operand)


def _writes_through(node: Node) -> Iterator[Node]:
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        if schema and user.args[:1] == (node,) and (alias := schema.arguments[0].alias_info):
            yield from [user] if alias.is_write else _writes_through(user)


def _average_pool(node: Node) -> None:
    if _argument(node, "divisor_override") is not None:
        raise UnsupportedError("its exporter drops an average pool's divisor_override")


_RESPELLINGS: dict[Any, Callable[[Node], None]] = {
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.scaled_dot_product_attention.default: _attention,
    aten.detach.default: _detach,
    aten.detach_.default: _detach_in_place,
    aten.avg_pool2d.default: _average_pool,
    aten.avg_pool3d.default: _average_pool,
}
