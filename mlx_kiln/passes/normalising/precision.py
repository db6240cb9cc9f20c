"""Chooses element types.

Convolutions, linear layers and attention get half operands. Their results, and all that follows
from them, take the stream's type: float32 for "mixed", else the half type. What comes before the
first of them keeps the source's types, and `wide_values` are float32 wherever they lie.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from mlx_kiln.ir import Builder, DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS
from mlx_kiln.ir.ops.movement import copies_behind, fill_of
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.merge_products import is_linear_layer
from mlx_kiln.passes.normalising.simplify import TIDYING
from mlx_kiln.passes.normalising.wide_values import ADJUSTABLE, wide_values
from mlx_kiln.settings import Precision


class _Retyper(Builder):
    def __init__(self, half: DType, stream: DType) -> None:
        super().__init__()
        self._half, self._stream = half, stream

    def retype(self, node: Node, operands: list[Node]) -> Node:
        if node.dtype in ADJUSTABLE:
            if node.op == "conv":
                return self.rebuild(node, self._halved(operands), dtype=self._stream)
            if node.op == "weight_gradient":
                return self.rebuild(node, self._halved(operands))
            if node.op == "matmul":
                return self._product(node, operands)
            if node.op == "quantised_matmul":
                return self._packed_product(node, operands)
            if node.op == "attention":
                operands[:3] = self._halved(operands[:3])
                return self.cast(self.rebuild(node, operands, scores=self._stream), self._stream)
            if node.op == "cast" and node.dtype.is_half and not operands[0].is_constant:
                return self.rebuild(node, operands, dtype=self._stream)
        if not traits(node).side_operands:
            # Operands that had one type must still have one.
            pairs = list(zip(node.inputs, operands, strict=True))
            changed = {old.dtype: new.dtype for old, new in pairs if old.dtype is not new.dtype}
            operands = [self.cast(new, changed.get(old.dtype, new.dtype)) for old, new in pairs]
        return self.rebuild(node, operands)

    def _halved(self, operands: list[Node]) -> list[Node]:
        return [self.cast(x, self._half) for x in operands]

    def _packed_product(self, node: Node, operands: list[Node]) -> Node:
        """Retype a quantised product. MLX's has no wider result, and scales are never widened."""
        x, *weight = operands
        if self._stream.is_half:
            weight = [self.cast(y, self._stream) if y.dtype.is_float else y for y in weight]
        return self.rebuild(node, [self.cast(x, self._stream), *weight])

    def _product(self, node: Node, operands: list[Node]) -> Node:
        if self._stream is self._half or not is_linear_layer(node) or not node.inputs[0].size:
            return self.rebuild(node, [self.cast(x, self._stream) for x in operands])
        # Only a convolution, here one with no spatial axes, has results wider than its operands.
        x, weight = self._halved(operands[:2])
        rows = self.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
        window = dict.fromkeys(WINDOW_ATTRS, ())
        with self.standing_for(node.sources):
            weight = self.transpose(weight, (1, 0))
            y = self.emit("conv", rows, weight, **window, groups=1, dtype=self._stream)
            for bias in operands[2:]:
                y = self.emit("add", y, self.cast(bias, self._stream))
        return self.reshape(y, node.shape)


@rule(Op("cast", Value("x")))
def cast_before_copying(build: Rewriter, node: Node, x: Node) -> Node | None:
    """Cast before a copy, so that the cast joins the kernel before and the copy the one after."""
    if node.dtype not in ADJUSTABLE or x.dtype not in ADJUSTABLE or fill_of(x):
        return None
    is_in_chain = {*map(kind_of, build.consumers)} == {Kind.ELEMENTWISE}
    if is_in_chain and node.dtype is DType.f32:  # whose kernel gathers, and widens as it reads
        return None
    relays_a_chain = x.op == "transpose" and kind_of(x.inputs[0]) is Kind.ELEMENTWISE
    moves_nothing = relays_a_chain or x.op in ("reshape", "slice")
    if not copies_behind(x) and not (node.dtype.is_half and moves_nothing):
        return None
    return build.rebuild(
        x, [build.cast(y, node.dtype) if y.dtype is x.dtype else y for y in x.inputs]
    )


_tidy = rewriting(*TIDYING, cast_before_copying)


def precision(graph: Graph, context: Context) -> Graph:
    settings = context.settings
    if settings.precision == "source" and not settings.wide_names:
        return _tidy(graph, context)
    half = half_type(graph, settings.precision)
    wide = wide_values(graph, half, settings.wide_names)
    build = _Retyper(half, DType.f32 if settings.precision == "mixed" else half) if half else None
    graph, widened = _retyped(graph, build.retype if build else Builder().rebuild, wide)
    for node in (node for node in widened if node.sources and kind_of(node) is not Kind.INDEX_MAP):
        context.kept_wide.update(dict.fromkeys(node.sources, wide[node]))
    return _tidy(graph, context)


def half_type(graph: Graph, wanted: Precision) -> DType | None:
    if wanted == "mixed":
        return DType.bf16 if any(node.dtype is DType.bf16 for node in graph.nodes) else DType.f16
    return {"float16": DType.f16, "bfloat16": DType.bf16}.get(wanted)


def _retyped(
    graph: Graph, retype: Callable[[Node, list[Node]], Node], wide: Container[Node]
) -> tuple[Graph, list[Node]]:
    """The graph, and those `wide` nodes that would have been in half.

    Each value has its usual form, and one that is unrounded where it is wide, for wide readers.
    """
    build, widened = Builder(), []
    usual = {x: x for x in graph.inputs}
    unrounded = dict(usual)
    for node in graph.nodes:
        operands = [usual[x] for x in node.inputs]
        if node.op == "attention":
            operands[3:] = (unrounded[x] for x in node.inputs[3:])
        usual[node] = unrounded[node] = new = retype(node, operands)
        only_moves = kind_of(node) is Kind.INDEX_MAP and node.inputs and node.op != "concat"
        if node in wide or (only_moves and unrounded[node.inputs[0]] is not operands[0]):
            unrounded[node] = _in_float32(build, node, [unrounded[x] for x in node.inputs])
            usual[node] = build.cast(unrounded[node], new.dtype)
            was_half = new.op != node.op or any(x.dtype.is_half for x in (new, *new.inputs))
            widened += [node] * (node in wide and was_half)
    outputs = (build.cast(unrounded[x], x.dtype) for x in graph.outputs)
    return graph.with_outputs(outputs), widened


def _in_float32(build: Builder, node: Node, operands: list[Node]) -> Node:
    halves = (name for name, x in node.attrs.items() if isinstance(x, DType) and x.is_half)
    wide = [build.cast(x, DType.f32) if x.dtype.is_half else x for x in operands]
    return build.rebuild(node, wide, **dict.fromkeys(halves, DType.f32))
