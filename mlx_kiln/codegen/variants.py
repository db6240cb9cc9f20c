"""How each variant that the passes can choose is lowered. A new one is a line in a table here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlx_kiln.codegen.attention import lower_attention
from mlx_kiln.codegen.cells import lower_cells
from mlx_kiln.codegen.conv import ConvLowering
from mlx_kiln.codegen.elementwise import lower_elementwise
from mlx_kiln.codegen.exact_conv import lower_exact_conv
from mlx_kiln.codegen.exact_norm import ExactNormLowering
from mlx_kiln.codegen.grouped_conv import lower_grouped_conv
from mlx_kiln.codegen.norms import PARTIALS, NormLowering, lower_merge_moments
from mlx_kiln.codegen.resample import ResampleLowering
from mlx_kiln.codegen.row_pools import lower_row_pool
from mlx_kiln.codegen.winograd import lower_by_planes
from mlx_kiln.ir import Graph, Node, Settings
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import beneath_reshapes, result_node
from mlx_kiln.ir.ops.fused import anchor_of, normalised_operand


@dataclass(frozen=True)
class _Fused:
    body: Graph
    operands: tuple[Node, ...]
    settings: Settings
    gathered: Mapping[Node, Node]
    """The partial moments of each value whose kernel gathered them."""
    moments: int = 0

    @property
    def stored(self) -> dict[Node, Node]:
        return dict(zip(self.body.inputs, self.operands, strict=True))

    @property
    def anchored(self) -> tuple[Graph, Node, dict[Node, Node], Settings]:
        """What every anchor's lowering takes."""
        anchor = anchor_of(self.body)
        assert anchor is not None
        return self.body, anchor, self.stored, self.settings

    @property
    def partials(self) -> Node:
        index = normalised_operand(self.body)
        assert index is not None
        return self.gathered[beneath_reshapes(self.operands[index])]


def _one_kernel(step: _Fused) -> dict[Node | str, Node]:
    anchor = anchor_of(step.body)
    if anchor is None:
        return lower_elementwise(step.body, step.stored, step.settings)
    lowering = ResampleLowering if anchor.op == "resample" else NormLowering
    return lowering(*step.anchored).one_kernel()


def _softmax(settings: Settings, body: Graph, operands: tuple[Node, ...]) -> Node:
    if settings.kernels == "stock":
        return inline(body, operands)[0]
    return _one_kernel(_Fused(body, operands, settings, {}))[body.outputs[0]]


def _by_products(node: Node, settings: Settings) -> list[Node]:
    return [lower_attention(node, settings, partial(_softmax, settings))]


def _winograd(node: Node, settings: Settings) -> list[Node]:
    """MLX has it for two spatial axes only."""
    return [lower_by_planes(node, settings) if node.rank == 5 else node]


_OF_FUSED_NODES: dict[str, Callable[[_Fused], dict[Node | str, Node]]] = {
    "fused": _one_kernel,
    "implicit_gemm": lambda step: ConvLowering(*step.anchored).lower(step.moments),
    "direct": lambda step: lower_grouped_conv(*step.anchored),
    "two_pass": lambda step: NormLowering(*step.anchored).two_passes(None),
    "given_moments": lambda step: NormLowering(*step.anchored).two_passes(step.partials),
    "separable": lambda step: ResampleLowering(*step.anchored).separable(),
    "gather_reduce": lambda step: lower_row_pool(*step.anchored),
    "torch_order": lambda step: lower_exact_conv(*step.anchored),
    "torch_vector": lambda step: ExactNormLowering(*step.anchored).lower(vectorised=True),
    "torch_scalar": lambda step: ExactNormLowering(*step.anchored).lower(vectorised=False),
}
_OF_SINGLE_OPS: dict[str, Callable[[Node, Settings], Sequence[Node]]] = {
    "whole": _by_products,
    "chunked": _by_products,
    "winograd": _winograd,
    "sorted_keys": lower_cells,
    "merged_moments": lower_merge_moments,
}
"""With any other variant, the op runs as stock MLX."""


def lower_node(
    node: Node, operands: tuple[Node, ...], settings: Settings, gathered: dict[Node, Node]
) -> Sequence[Node]:
    """What holds each result, and then any partial moments, which `gathered` also gains."""
    variant = node.choice.variant if node.choice else "stock"
    if node.op != "fused":
        node = replace(node, inputs=operands)
        if variant in _OF_SINGLE_OPS:
            return _OF_SINGLE_OPS[variant](node, settings)
        return [result_node(node, index) for index in range(len(node.types))]
    body = node.attrs["body"]
    if variant == "stock":
        return inline(body, operands)
    step = _Fused(body, operands, settings, gathered, node.attrs.get("moments", 0))
    held = _OF_FUSED_NODES[variant](step)
    results = [held[output] for output in body.outputs]
    if PARTIALS in held:
        results.append(held[PARTIALS])
        gathered[results[0]] = held[PARTIALS]
    return results
