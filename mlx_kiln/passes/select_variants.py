"""Chooses each fused node's kernel by size, and has convolutions gather the next norm's moments."""

from __future__ import annotations

import math
from dataclasses import replace

from mlx_kiln.ir import Choice, Graph, Node, Settings
from mlx_kiln.ir.graph import beneath_reshapes
from mlx_kiln.ir.ops.cells import CELL_KERNELS
from mlx_kiln.ir.ops.fused import anchor_of, normalised_operand
from mlx_kiln.ir.ops.gathers import ROW_POOLS
from mlx_kiln.ir.ops.linear import reaches_winograd
from mlx_kiln.passes.rewriter import Context
from mlx_kiln.passes.select_conv import is_implicit_gemm
from mlx_kiln.passes.verdicts import TIMED, signature


def select_variants(graph: Graph, context: Context) -> Graph:
    choices = {n: _choose(n, context.settings) for n in graph.nodes if n.op == "fused"}
    for node in (n for n in graph.nodes if n.choice and n.choice.variant == "winograd"):
        if not reaches_winograd(node, context.settings):
            least = context.settings.cite("conv.winograd_positions")
            choices[node] = Choice("stock", f"its strip has fewer positions than {least}")
    moments: dict[Node, int] = {}
    for node, choice in choices.items():
        norm = anchor_of(node.attrs["body"]) if node.op == "fused" else None
        if norm and choice.variant == "two_pass" and (producer := _convolution_before(node, norm)):
            width = norm.inputs[0].shape[-1] // norm.attrs["groups"]
            moments[producer] = math.gcd(moments.get(producer, 0), width)
            reason = f"{choice.reason}; the convolution before it does the first pass"
            choices[node] = Choice("given_moments", reason)
    if context.settings.kernels != "stock":
        by_keys = Choice("sorted_keys", "one kernel, where MLX would store every step in int64")
        choices |= {node: by_keys for node in graph.nodes if node.op in CELL_KERNELS}
        merged = Choice("merged_moments", "the strips' statistics make the whole image's")
        choices |= {node: merged for node in graph.nodes if node.op == "merge_moments"}
    context.fired.update(choice.variant for choice in choices.values())

    def chosen(node: Node, operands: tuple[Node, ...]) -> Node:
        attrs = {**node.attrs, "moments": moments[node]} if node in moments else node.attrs
        return replace(node, inputs=operands, attrs=attrs, choice=choices.get(node, node.choice))

    return graph.mapped(chosen)


def _choose(node: Node, settings: Settings) -> Choice:
    anchor = anchor_of(node.attrs["body"])
    if settings.verdicts and (verdict := settings.verdicts.get(signature(node))):
        return Choice(verdict, TIMED)
    if anchor is None:
        return Choice("fused", "one pass over memory for the whole chain")
    if anchor.choice:
        return anchor.choice
    if anchor.op in ROW_POOLS:
        return Choice("gather_reduce", "rows are pooled as they are read, so none is stored")
    if anchor.op == "resample":
        return _choose_resample(anchor, settings)
    if anchor.op == "moments":
        return Choice("two_pass", "the statistics of one strip")
    if anchor.op != "group_norm":
        return Choice("fused", "a row's statistic and its use share one kernel")
    elements = anchor.size // anchor.shape[0] // anchor.attrs["groups"]
    limit = settings.cite("group_norm.fused_elements")
    if elements <= settings.threshold("group_norm.fused_elements"):
        return Choice("fused", f"{elements} elements a group <= {limit}")
    return Choice("two_pass", f"{elements} elements a group > {limit}")


def _choose_resample(node: Node, settings: Settings) -> Choice:
    elements = max(node.size, node.inputs[0].size)
    limit, most = settings.cite("resize.fused_elements"), settings.cite("resize.fused_taps")
    if elements > settings.threshold("resize.fused_elements"):
        return Choice("separable", f"{elements} elements > {limit}")
    taps = math.prod(indices.shape[0] for indices in node.inputs[1::2])
    if taps > settings.threshold("resize.fused_taps"):
        return Choice("separable", f"{taps} taps a result > {most}")
    return Choice("fused", f"{elements} elements <= {limit}, {taps} taps a result <= {most}")


def _convolution_before(node: Node, norm: Node) -> Node | None:
    """The generated convolution that stores the norm's operand, image for image."""
    index = normalised_operand(node.attrs["body"])
    producer = beneath_reshapes(node.inputs[index]) if index is not None else node
    conv = anchor_of(producer.attrs["body"]) if producer.op == "fused" else None
    if conv is None or not is_implicit_gemm(conv):
        return None
    result = next((n for n in producer.attrs["body"].users[conv] if n.op == "interleave"), conv)
    shape = norm.inputs[0].shape
    same = (result.shape[0], result.shape[-1]) == (shape[0], shape[-1])
    return producer if same else None
