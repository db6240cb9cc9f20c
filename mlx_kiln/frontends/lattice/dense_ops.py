"""The format's weights, and its ops on dense tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mlx_kiln.frontends.lattice.schema import lattice_op, one_of, word
from mlx_kiln.frontends.lattice.scope import Scope, Tensor, Weight
from mlx_kiln.frontends.lattice.syntax import Named
from mlx_kiln.ir import Constant, DType, Node
from mlx_kiln.ir.graph import constant_node
from mlx_kiln.ir.types import DYNAMIC, require

_ACTIVATIONS = ("relu", "sigmoid", "silu", "tanh", "leaky_relu", "softplus", "gelu")
_CHANNEL, _BIAS = "channel weight", "bias weight"


def expect_features(x: Tensor) -> None:
    x.expect("the features", None, DYNAMIC, DYNAMIC)
    require(x.channels, "the features have no channels")


def bias_for(weight: Weight, bias: Weight | None = None) -> Node | None:
    if bias:
        bias.expect(weight.node.shape[0])
    return bias.node if bias else None


@lattice_op("weight")
def weight(scope: Scope, *, sym_name: str, storage_key: str, layout: str, packing: Named) -> Weight:
    family = layout.partition("_")[0]
    array, group = scope.weights.read(storage_key, packing, scope.dtype)
    require(family in ("conv3d", "linear") or not group, f"a {family} weight cannot be packed")
    require(array.size and array.ndim, f"the weight {storage_key!r} is empty or a scalar")
    if group and family == "linear" and array.shape[1] == 1:
        array = array[:, 0]
    return Weight(constant_node(Constant.of(array, storage_key)), family, group)


@lattice_op("linear", "tensor", "linear weight", f"{_BIAS}?")
def linear(scope: Scope, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    expect_features(x)
    weight.expect(DYNAMIC, x.channels)
    operands = (x.node, weight.node, bias_for(weight, bias))
    return scope.features(weight.node.shape[0], "linear", *operands, group=weight.group)


@lattice_op("embedding_lookup", "tensor", "embedding weight")
def embedding_lookup(scope: Scope, indices: Tensor, table: Weight) -> Tensor:
    indices.expect("the indices", DType.i32, DYNAMIC)
    table.expect(DYNAMIC, DYNAMIC)
    return scope.features(table.node.shape[1], "embedding", indices.node, table.node)


def _by_row(op: str, scope: Scope, x: Tensor, *vectors: Weight, **attrs: object) -> Tensor:
    expect_features(x)
    for vector in vectors:
        vector.expect(x.channels)
        x = replace(x, type=replace(x.type, shape=(DYNAMIC, vector.node.size)))
    return scope.features(x.channels, op, x.node, *(vector.node for vector in vectors), **attrs)


for _name, _vectors in {
    "batch_norm": (_CHANNEL, _BIAS, _CHANNEL, _CHANNEL),
    "layer_norm": (_CHANNEL, _BIAS),
    "rms_norm": (_CHANNEL,),
}.items():
    lattice_op(_name, "tensor", *_vectors, attributes=("eps",))(partial(_by_row, _name))

lattice_op(
    "activation",
    "tensor",
    attributes=("kind", "approximate", "alpha", "beta", "threshold"),
    kind=word("activation", *_ACTIVATIONS),
)(partial(_by_row, "activation"))


@lattice_op("elementwise", "tensor", kind=one_of("exp", "round"))
def elementwise(scope: Scope, x: Tensor, *, kind: str) -> Tensor:
    return _by_row("unary", scope, x, kind=kind)


@lattice_op("softmax", "tensor")
def softmax(scope: Scope, x: Tensor, *, axis: int) -> Tensor:
    return _by_row("unary", scope, x, kind="softmax")
