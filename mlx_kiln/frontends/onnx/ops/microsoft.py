"""The fused ops that ONNX Runtime's optimisers write. They are taken apart, and fuse as usual."""

from __future__ import annotations

from typing import Literal

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.attention import additive, attend, swap
from mlx_kiln.frontends.building.basics import (
    along,
    apply,
    chunks,
    clamp,
    combine,
    concat,
    iota,
    plus,
    reduced,
    scaled,
    select,
    stack,
    unsqueeze,
)
from mlx_kiln.frontends.building.norms import inverse_root
from mlx_kiln.frontends.onnx.ops import elementwise, norms
from mlx_kiln.frontends.onnx.ops.attention import merge_heads, split_heads
from mlx_kiln.frontends.onnx.ops.conv import conv
from mlx_kiln.frontends.onnx.ops.indexing import gather
from mlx_kiln.frontends.onnx.ops.linear import gemm, matmul
from mlx_kiln.frontends.onnx.ops.windows import AutoPad
from mlx_kiln.frontends.onnx.registry import MICROSOFT, Floats, Ints, converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require

Activation = Literal["Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"]


@converter("Gelu", "BiasGelu", domain=MICROSOFT, op="gelu")
@converter("FastGelu", domain=MICROSOFT, op="gelu_tanh")
def bias_gelu(b: Builder, x: Node, bias: Node | None = None, *, op: str) -> Node:
    return b.emit(op, plus(b, x, bias))


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(b: Builder, x: Node, *, alpha: float = 1.702) -> Node:
    return elementwise.swish(b, x, alpha=alpha)


@converter("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(b: Builder, x: Node, bias: Node) -> Node:
    value, gate = chunks(b, plus(b, x, bias), x.rank - 1, [x.shape[-1] // 2] * 2)
    return b.emit("mul", value, b.emit("gelu", gate))


@converter("BiasAdd", domain=MICROSOFT)
def bias_add(b: Builder, x: Node, bias: Node, skip: Node) -> Node:
    return combine(b, "add", (x, bias, skip))


@converter("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(b: Builder, x: Node, weight: Node, bias: Node | None = None) -> Node:
    return bias_gelu(b, matmul(b, x, weight), bias, op="gelu_tanh")


def _activated(b: Builder, x: Node, activation: Activation | None, parameters: Floats) -> Node:
    match activation:
        case None:
            return x
        case "Relu":
            return elementwise.relu(b, x)
        case "LeakyRelu":
            return elementwise.leaky_relu(b, x, alpha=parameters[0])
        case "HardSigmoid":
            return elementwise.hard_sigmoid(b, x, alpha=parameters[0], beta=parameters[1])
        case "Clip":
            return clamp(b, x, parameters[0], parameters[1])
    return b.emit(activation.lower(), x)


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: Activation | None = None,
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    y = conv(
        b,
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(b, plus(b, y, residual), activation, activation_params)


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    b: Builder,
    x: Node,
    y: Node,
    bias: Node | None = None,
    *,
    activation: Activation | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    product = gemm(b, x, y, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = tuple(value for value in (activation_alpha, activation_beta) if value is not None)
    return _activated(b, product, activation, parameters)


@converter("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    b: Builder,
    x: Node,
    y: Node,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Node:
    def arranged(z: Node, batch_second: bool, transposed: bool) -> Node:
        z = b.move_axis(z, 0, -2) if batch_second else z
        return b.move_axis(z, -1, -2) if transposed else z

    product = matmul(b, arranged(x, transBatchA, transA), arranged(y, transBatchB, transB))
    return scaled(b, product, alpha)


@converter("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    b: Builder,
    x: Node,
    scale: Node,
    shift: Node,
    skip: Node | None = None,
    bias: Node | None = None,
    *,
    groups: int,
    activation: bool,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> list[Node]:
    require(x.rank == 4, f"{x.type} is not an image")
    if skip is not None and skip.rank == 2:
        skip = b.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    elif skip is not None and not channels_last:
        skip = b.channels_last(skip)
    total = plus(b, plus(b, x if channels_last else b.channels_last(x), bias), skip)
    y = b.emit("group_norm", total, scale, shift, groups=groups, eps=epsilon)
    results = [b.emit("silu", y) if activation else y, total]
    return results if channels_last else [b.channels_first(result) for result in results]


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    b: Builder,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = plus(b, plus(b, x, bias), skip)
    return [*norms.layer_norm(b, total, scale, shift, epsilon=epsilon, outputs=3), total]


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    b: Builder,
    x: Node,
    skip: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = plus(b, plus(b, x, bias), skip)
    wide = b.cast(total, DType.f32)
    power = reduced(b, b.emit("mul", wide, wide), "mean", total.rank - 1)
    y = b.emit("rms_norm", total, scale, eps=epsilon)
    return [y, b.full(power.shape, 0, DType.f32), inverse_root(b, power, epsilon), total]


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    b: Builder,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Node]:
    batch, tokens = ids.shape
    total = plus(b, gather(b, words, ids), gather(b, places, position_ids or iota(b, tokens)))
    if segments and segment_ids:
        total = plus(b, total, gather(b, segments, segment_ids))
    lengths = b.full((batch,), 0, DType.i32)
    if mask is not None:
        real = b.cast(apply(b, "equal", mask, 1), DType.i32)
        lengths = b.reshape(reduced(b, real, "sum", 1), (batch,))
    return [b.emit("layer_norm", total, scale, shift, eps=epsilon), lengths, total]


def _allowed(b: Builder, mask: Node, batch: int, keys: int) -> Node:
    """Any spelling of a padding mask, as booleans of [batch, 1, 1 or queries, keys]."""
    if mask.rank in (2, 3):
        kept = apply(b, "less", 0, mask)
        return unsqueeze(b, kept if mask.rank == 3 else unsqueeze(b, kept, 1), 1)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of {mask.type}")
    ends, *starts = (along(b, x, 0, 4) for x in chunks(b, mask, 0, [batch] * (mask.size // batch)))
    at = iota(b, keys, mask.dtype)
    return combine(
        b, "and", [b.emit("less", at, ends), *(b.emit("less_equal", s, at) for s in starts)]
    )


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    b: Builder,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    padding: Node | None = None,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Node]:
    if key is None:
        q, k, v = (select(b, query, 3, index) for index in range(3))
    elif value is None:
        q, k, v = split_heads(b, query, num_heads), select(b, key, 3, 0), select(b, key, 3, 1)
    else:
        q, k, v = (
            swap(b, x) if x.rank == 4 else split_heads(b, x, num_heads) for x in (query, key, value)
        )
    if bias is not None:
        biases = chunks(b, bias, 0, [x.shape[2] * x.shape[3] for x in (q, k, v)])
        biased = [
            plus(b, x, b.reshape(y, x.shape[2:])) for x, y in zip((q, k, v), biases, strict=True)
        ]
        # Keys and values that come split into heads have been projected already.
        q, k, v = (biased[0], k, v) if key and key.rank == 4 else biased
    if past_key and past_value:
        k, v = concat(b, [swap(b, past_key), k], 1), concat(b, [swap(b, past_value), v], 1)
    batch, keys = k.shape[:2]
    if padding is not None:
        mask = plus(
            b, additive(b, _allowed(b, padding, batch, keys), q.dtype, mask_filter_value), mask
        )
    past = past_key.shape[2] if past_key else 0
    y = attend(b, q, k, v, mask, scale or None, q.dtype, past if unidirectional else None)
    return [merge_heads(b, y), swap(b, k), swap(b, v)]


@converter("Attention", domain=MICROSOFT)
def projected_attention(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    padding: Node | None = None,
    past: Node | None = None,
    mask: Node | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> list[Node]:
    return attention_of_projection(
        b,
        plus(b, matmul(b, x, weight), bias),
        padding,
        past,
        mask,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )


def attention_of_projection(
    b: Builder,
    projected: Node,
    padding: Node | None,
    past: Node | None,
    mask: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float,
    qkv_hidden_sizes: Ints = (),
    scale: float,
    unidirectional: bool,
    outputs: int,
) -> list[Node]:
    """Attention on queries, keys and values that lie side by side."""
    q, k, v = chunks(b, projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    y, *present = multi_head_attention(
        b,
        q,
        k,
        v,
        None,
        padding,
        mask,
        past and select(b, past, 0, 0),
        past and select(b, past, 0, 1),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return [y] if outputs == 1 else [y, stack(b, present, 0)]
