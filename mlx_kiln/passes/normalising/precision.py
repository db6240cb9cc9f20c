"""Chooses element types.

Convolutions, linear layers and attention get half operands. Their results, and all that follows
from them, take the stream's type: float32 for "mixed", else the half type. What comes before the
first of them, such as a timestep's sinusoids, keeps the source's types.
"""

from __future__ import annotations

from mlx_kiln.ir import Builder, DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.ops.movement import copies_behind, fill_of
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.merge_products import is_linear_layer
from mlx_kiln.passes.normalising.simplify import TIDYING

_ADJUSTABLE = (DType.f32, DType.f16, DType.bf16)


class _Retyper(Builder):
    def __init__(self, half: DType, stream: DType) -> None:
        super().__init__()
        self._half, self._stream = half, stream

    def retype(self, node: Node, operands: list[Node]) -> Node:
        if node.dtype in _ADJUSTABLE:
            if node.op == "conv":
                return self.rebuild(node, self._halved(operands), dtype=self._stream)
            if node.op == "matmul":
                return self._product(node, operands)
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

    def _product(self, node: Node, operands: list[Node]) -> Node:
        if self._stream is self._half or not is_linear_layer(node) or not node.inputs[0].size:
            return self.rebuild(node, [self.cast(x, self._stream) for x in operands])
        # Only a convolution, here one with no spatial axes, has results wider than its operands.
        x, weight = self._halved(operands[:2])
        rows = self.reshape(x, (x.size // x.shape[-1], x.shape[-1]))
        window = dict.fromkeys(("strides", "dilations", "low", "high"), ())
        with self.standing_for(node.sources):
            weight = self.transpose(weight, (1, 0))
            y = self.emit("conv", rows, weight, **window, groups=1, dtype=self._stream)
            for bias in operands[2:]:
                y = self.emit("add", y, self.cast(bias, self._stream))
        return self.reshape(y, node.shape)


@rule(Op("cast", Value("x")))
def cast_before_copying(build: Rewriter, node: Node, x: Node) -> Node | None:
    """The cast can then join the kernel before it, and the copy the kernel after it."""
    if node.dtype not in _ADJUSTABLE or x.dtype not in _ADJUSTABLE or fill_of(x):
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
    wanted = context.settings.precision
    if wanted != "source":
        source_is_bf16 = any(node.dtype is DType.bf16 for node in graph.nodes)
        wide_range = wanted == "bfloat16" or (wanted == "mixed" and source_is_bf16)
        half = DType.bf16 if wide_range else DType.f16
        build = _Retyper(half, DType.f32 if wanted == "mixed" else half)
        retyped = graph.mapped(lambda node, operands: build.retype(node, list(operands)))
        pairs = zip(retyped.outputs, graph.outputs, strict=True)
        graph = graph.with_outputs(build.cast(new, old.dtype) for new, old in pairs)
    return _tidy(graph, context)
