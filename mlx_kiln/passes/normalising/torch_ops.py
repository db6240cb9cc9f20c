"""For the bit-exact mode: makes one node of each PyTorch op that an exporter or a frontend split.

Kernels then round after every node. This runs before `simplify`, while an affine that does
nothing is still there to be told apart from a multiplication that follows the norm.
"""

from __future__ import annotations

import warnings

from mlx_kiln.ir import DType, Graph, Node
from mlx_kiln.passes.matching.patterns import ANY, Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.raise_norms import INSTANCE_NORM, group_norm
from mlx_kiln.passes.normalising.simplify import TIDYING, uniform_value

_BIAS = Value("bias")
_STANDARDISED = Op("reshape", INSTANCE_NORM, name="grouped")


@rule(Op("add", Op("conv", name="conv"), _BIAS))
def conv_with_bias(build: Rewriter, node: Node, conv: Node, bias: Node) -> Node | None:
    """Add a layer's bias to its sum in float32. The model's own additions have other sources."""
    if not conv.dtype.is_half or node.sources != conv.sources or bias.shape != conv.shape[-1:]:
        return None
    wide = build.rebuild(conv, dtype=DType.f32)
    return build.cast(build.emit("add", wide, build.cast(bias, DType.f32)), node.dtype)


@rule(Op("add", Op("matmul", ANY, ANY, name="product"), Op("constant", name="bias")))
def linear_with_bias(build: Rewriter, node: Node, product: Node, bias: Node) -> Node | None:
    if bias.shape != product.shape[-1:] or build.is_shared(product):
        return None
    build.absorb(product)
    return build.emit("matmul", *product.inputs, bias)


@rule(Op("add", Op("mul", _STANDARDISED, Value("gain"), name="scaled"), _BIAS))
def group_norm_with_affine(
    build: Rewriter, node: Node, scaled: Node, grouped: Node, gain: Node, bias: Node, **inner: Node
) -> Node | None:
    neutral = [uniform_value(vector) for vector in inner["norm"].inputs[1:]] == [1, 0]
    shapes = [(1,) * (node.rank - vector.rank) + vector.shape for vector in (gain, bias)]
    if not neutral or any(n > 1 for shape in shapes for n in (*shape[:1], *shape[2:])):
        return None
    raised = group_norm.replacement(build, grouped, **inner)
    if not isinstance(raised, Node) or raised.type != node.type:
        return None
    build.absorb(grouped, scaled)
    norm = build.channels_last(raised)
    affine = (
        build.emit("broadcast", build.reshape(vector, (vector.size,)), shape=norm.shape[-1:])
        for vector in (gain, bias)
    )
    return build.channels_first(build.emit("group_norm", norm.inputs[0], *affine, **norm.attrs))


_raise = rewriting(*TIDYING, conv_with_bias, linear_with_bias, group_norm_with_affine)


def raise_torch_ops(graph: Graph, context: Context) -> Graph:
    if not context.settings.is_exact:
        return graph
    anchors = (node for node in graph.nodes if node.op in ("conv", "group_norm"))
    if other := next((node for node in anchors if node.inputs[0].dtype is not DType.f16), None):
        warnings.warn(
            f"numerics={context.settings.numerics!r} gives PyTorch's bits only in float16, but "
            f"the {other.op} of {', '.join(map(repr, other.sources))} is in {other.dtype}",
            RuntimeWarning,
            stacklevel=1,
        )
    return _raise(graph, context)
