"""Finds the parts that a model's author cast to float32 and back.

In a float32 file both casts do nothing, and specialising drops them. So they are found before that.
"""

from __future__ import annotations

from collections.abc import Iterator

from mlx_kiln.ir import DType, Graph, Node

_LARGEST = 64
_PRODUCTS = (
    *("onnx.MatMul", "onnx.Gemm", "onnx.Conv", "onnx.ConvTranspose", "onnx.Einsum"),
    *("mlx.Matmul", "mlx.AddMM", "mlx.Convolution", "mlx.QuantizedMatmul"),
    "mlx.ScaledDotProductAttention",
    *(f"aten.{op}" for op in ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "convolution")),
    "aten.scaled_dot_product_attention",
)


def islands(graph: Graph) -> Iterator[tuple[list[Node], bool]]:
    """The nodes of each, and whether it has products, as only one that ends in a half type may."""
    closing: set[Node] = set()
    for cast in (x for x in graph.nodes if _cast_to(x) is DType.f32 and x not in closing):
        nodes = [cast]
        ends: list[Node] = []
        for node in nodes:
            if len(nodes) > _LARGEST or node in graph.outputs:
                break
            users = (x for x in graph.users[node] if x not in nodes and x.op != "onnx.Shape")
            for user in users:
                (ends if _cast_to(user) else nodes).append(user)
        else:
            has_products = any(node.op in _PRODUCTS for node in nodes)
            # Casts of the model's own input or output are its interface, and no island.
            is_inner = cast.inputs[0] not in graph.inputs and not {*ends} & {*graph.outputs}
            is_narrowed = all((_cast_to(end) or DType.f32).is_half for end in ends)
            # MLX casts by itself where a half value meets a float32 weight.
            is_meant = is_inner and is_narrowed and cast.op != "mlx.AsType"
            if not has_products or is_meant:
                closing.update(ends)
                yield nodes[1:], has_products


def _cast_to(node: Node) -> DType | None:
    """The float type that a node casts to, if it does."""
    dtype: DType | None = node.attrs.get("to") if node.op == "onnx.Cast" else None
    if node.op == "mlx.AsType" and node.inputs[0].op != "constant":
        dtype = DType.__members__.get(node.attrs["gives"][0])
    if node.op in ("aten._to_copy", "aten.view.dtype") and node.inputs[0].op != "constant":
        dtype = node.attrs["gives"][0]
    return dtype if dtype and dtype.is_float else None
