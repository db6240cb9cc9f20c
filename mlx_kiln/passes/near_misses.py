"""Says why two neighbouring steps of a fused graph are not one."""

from __future__ import annotations

from collections.abc import Iterator

from mlx_kiln.ir import OPS, Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import sources_of
from mlx_kiln.ir.ops.fused import anchor_of, inner_nodes
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.grouping import KERNEL_TYPES

_PRODUCTS = {"conv": "convolution", "matmul": "matrix product", "attention": "attention"}


def unfused(graph: Graph) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Entries for `Context.declined`."""
    for step in graph.nodes:
        for producer in dict.fromkeys(map(_producer, step.inputs)):
            if not producer.inputs:
                continue
            if _anchor(step).op == "conv" and (reason := _not_gathered(producer, step)):
                yield "fold_gather", sources_of((producer, step)), f"not folded: {reason}"
            elif graph.use_count(producer) == 1 and (reason := _no_epilogue(producer, step)):
                yield "fuse_epilogue", step.sources, f"not fused: {reason}"


def _producer(value: Node) -> Node:
    while value.op in ("reshape", "transpose", "result"):
        value = value.inputs[0]
    return value


def _anchor(step: Node) -> Node:
    return (step.op == "fused" and anchor_of(step.attrs["body"])) or step


def _not_gathered(producer: Node, conv: Node) -> str | None:
    if _anchor(producer).op == "resample":
        return "the Resize is linear or cubic, and only a nearest one is a pure gather"
    work = [x for x in inner_nodes(producer) if not is_view(x)]
    if conv.op == "conv" and work and all(kind_of(x) is Kind.INDEX_MAP for x in work):
        return f"MLX's own convolution needs the {work[-1].op} stored{_because(conv)}"
    return None


def _no_epilogue(producer: Node, chain: Node) -> str | None:
    inner = inner_nodes(chain)
    kinds = set(map(kind_of, inner))
    if Kind.ELEMENTWISE not in kinds or Kind.ANCHOR in kinds:
        return None
    if producer.op in _PRODUCTS:
        return f"MLX's own {_PRODUCTS[producer.op]} takes no epilogue{_because(producer)}"
    anchor = _anchor(producer)
    if anchor is producer:
        return None
    if chain.size != producer.size:
        return f"its size differs from that of the {anchor.op} before it"
    moves = (x for x in (*chain.inputs, *inner) if kind_of(x) is Kind.INDEX_MAP)
    if any(x.op not in ("reshape", "broadcast") for x in moves):
        return f"it reads the {anchor.op} before it in another order"
    if any(x.dtype not in KERNEL_TYPES for node in inner for x in (node, *node.inputs)):
        return "kernels are generated for floats of up to 32 bits"
    if not all(OPS[x.op].formula for x in inner if kind_of(x) is Kind.ELEMENTWISE):
        return f"no kernel is generated for {chain.op}"
    return f"the {anchor.op} before it is full, or must run before another operand is ready"


def _because(node: Node) -> str:
    return f" ({node.choice.variant}: {node.choice.reason})" if node.choice else ""
