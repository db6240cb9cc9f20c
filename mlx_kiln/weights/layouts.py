"""Tells from the products that read a matrix of weights which of its axes is the inputs'."""

from __future__ import annotations

from collections.abc import Iterator

from mlx_kiln.ir import Constant, Graph, Node

_PRODUCTS: dict[str, tuple[bool | None, ...]] = {
    **dict.fromkeys(("onnx.MatMul", "onnx.Gemm", "mlx.Matmul", "mlx.AddMM"), (False, True)),
    **dict.fromkeys(("aten.matmul", "aten.mm"), (False, True)),
    **{f"com.microsoft.{op}": (False, True) for op in ("FusedMatMul", "FusedGemm", "GemmFastGelu")},
    "aten.addmm": (None, False, True),
    "aten.linear": (False, False),
}
"""By operand, whether it is taken as [inputs, outputs]. None for one that is only added."""
_KEEPING_AXES = (
    *(f"onnx.{op}" for op in ("Cast", "Identity", "Add", "Sub", "Mul", "Div", "Concat", "Slice")),
    *(f"mlx.{op}" for op in ("AsType", "Broadcast", "Add", "Multiply", "Divide")),
    *(f"mlx.{op}" for op in ("Subtract", "Concatenate", "Slice")),
    *(f"aten.{op}" for op in ("_to_copy", "clone", "add.Tensor", "mul.Tensor", "div.Tensor")),
    *(f"aten.{op}" for op in ("sub.Tensor", "cat", "slice.Tensor", "detach")),
)
_TRANSPOSED = {0: "transA", 1: "transB"}


def weight_holders(graph: Graph) -> Iterator[tuple[Constant, tuple[Graph, Node]]]:
    """Each weight's node, and the graph or the body that it lies in."""
    for node in graph.nodes:
        if node.is_constant:
            yield node.constant, (graph, node)
        for body in node.bodies:
            yield from weight_holders(body)


def takes_by_inputs(reader: Node, position: int) -> bool | None:
    """Whether a product takes that operand as [inputs, outputs]. None if it is no factor of one."""
    by_inputs = dict(enumerate(_PRODUCTS.get(reader.op, ()))).get(position)
    is_transposed = reader.attrs.get(_TRANSPOSED.get(position, ""))
    return None if by_inputs is None else by_inputs != bool(is_transposed)


def readings_by_inputs(graph: Graph, matrix: Node) -> Iterator[bool]:
    """For each product that can be found to read it, whether it takes it as [inputs, outputs]."""
    for reader in graph.users[matrix]:
        position = reader.inputs.index(matrix)
        if (by_inputs := takes_by_inputs(reader, position)) is not None:
            yield by_inputs
        elif reader.op == "onnx.Einsum":
            operands, _, result = reader.attrs["equation"].replace(" ", "").partition("->")
            is_summed = [axis not in result for axis in operands.split(",")[position]]
            yield from is_summed[:1] if sorted(is_summed) == [False, True] else ()
        elif reader.op in _KEEPING_AXES or (reader.op == "onnx.CastLike" and position == 0):
            yield from readings_by_inputs(graph, reader)
        elif (swaps := _swaps_axes(reader)) is not None:
            yield from (each != swaps for each in readings_by_inputs(graph, reader))
        for body in reader.bodies:  # what it captures comes last, in its operands and its inputs
            for outer, inner in zip(reader.inputs[::-1], body.inputs[::-1], strict=False):
                yield from readings_by_inputs(body, inner) if outer is matrix else ()


def _swaps_axes(node: Node) -> bool | None:
    """None, unless it is a transpose of two axes."""
    if node.op in ("aten.t", "aten.transpose.int"):
        return len({axis % 2 for axis in node.attrs["arguments"][1:]}) != 1
    if node.op not in ("onnx.Transpose", "mlx.Transpose", "aten.permute"):
        return None
    order = node.attrs["arguments"][-1] if "arguments" in node.attrs else node.attrs.get("perm")
    first, *others = order or (1, 0)
    return bool(first % 2) if len(others) == 1 else None
