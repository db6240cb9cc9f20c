"""The `com.microsoft` ops that ONNX Runtime's quantiser writes in place of float ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from mlx_kiln.frontends.building.basics import axis_of, concat, plus, scaled
from mlx_kiln.frontends.onnx.ops.elementwise import leaky_relu
from mlx_kiln.frontends.onnx.ops.microsoft import attention_of_projection, embed_layer_norm
from mlx_kiln.frontends.onnx.ops.packed import stays_packed, unpacked
from mlx_kiln.frontends.onnx.ops.pooling import average_pool
from mlx_kiln.frontends.onnx.ops.quantised import (
    dequantize,
    matmul_integer,
    matmul_integer_to_float,
    quantize,
)
from mlx_kiln.frontends.onnx.ops.windows import AutoPad
from mlx_kiln.frontends.onnx.registry import (
    MICROSOFT,
    SIGNATURES,
    Ints,
    check_kinds,
    converter,
    dialect_name,
)
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.table import DIALECT_OPS
from mlx_kiln.ir.types import require


@converter("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    alpha: float = 0.01,
) -> Node:
    real = leaky_relu(b, dequantize(b, x, x_scale, x_zero), alpha=alpha)
    return quantize(b, real, scale, zero, output_dtype=x.dtype)


@converter("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    b: Builder, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None
) -> Node:
    real = b.emit("sigmoid", dequantize(b, x, x_scale, x_zero))
    return quantize(b, real, scale, zero, output_dtype=x.dtype)


@converter("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = -1,
    own_opset: int,
) -> Node:
    """Its attribute `opset` says which version of Softmax it stands for."""
    softmax = Node("onnx.Softmax", attrs={"axis": axis, "opset": own_opset, "outputs": 1})
    (real,) = DIALECT_OPS[softmax.op](b, softmax, [dequantize(b, x, x_scale, x_zero)])
    return quantize(b, real, scale, zero, output_dtype=x.dtype)


@converter("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    real = dequantize(b, x, x_scale, x_zero)
    means = average_pool(
        b,
        b.channels_first(real) if channels_last else real,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    means = b.channels_last(means) if channels_last else means
    return quantize(b, means, scale, zero, output_dtype=x.dtype)


@converter("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(b: Builder, scale: Node, zero: Node, *triples: Node, axis: int) -> Node:
    require(triples and len(triples) % 3 == 0, "each of its tensors needs a scale and a zero point")
    parts = [dequantize(b, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(b, concat(b, parts, axis_of(axis, parts[0].rank)), scale, zero)


@converter("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    b: Builder,
    condition: Node,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    yes, no = dequantize(b, x, x_scale, x_zero), dequantize(b, y, y_scale, y_zero)
    return quantize(b, b.emit("where", condition, yes, no), scale, zero)


@converter("QGemm", domain=MICROSOFT)
def qgemm(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    """Without a `scale`, the result is a float."""
    require(x.rank == y.rank == 2, f"cannot multiply {x.type} by {y.type}")
    left, right = (b.transpose(z, (1, 0)) if turn else z for z, turn in ((x, transA), (y, transB)))
    product = matmul_integer(b, left, right, x_zero, y_zero)
    total = plus(b, product, bias)
    require(total.shape == product.shape, f"its bias does not fit {product.type}")
    factor = scaled(b, b.emit("mul", x_scale, y_scale), alpha)
    real = b.emit("mul", b.cast(total, DType.f32), factor)
    return real if scale is None else quantize(b, real, scale, zero, output_dtype=x.dtype)


@converter("QAttention", domain=MICROSOFT)
def qattention(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    padding: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    outputs: int,
) -> list[Node]:
    return attention_of_projection(
        b,
        matmul_integer_to_float(b, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias),
        padding,
        past,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def qembed_layer_norm(
    b: Builder,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
    gain: Node,
    shift: Node,
    mask: Node | None,
    words_scale: Node,
    places_scale: Node,
    segments_scale: Node | None,
    gain_scale: Node,
    shift_scale: Node,
    words_zero: Node,
    places_zero: Node,
    segments_zero: Node | None,
    gain_zero: Node,
    shift_zero: Node,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    require(segments is None or segments_scale, "its segment embedding has no scale")
    return embed_layer_norm(
        b,
        ids,
        segment_ids,
        dequantize(b, words, words_scale, words_zero),
        dequantize(b, places, places_scale, places_zero),
        segments and segments_scale and dequantize(b, segments, segments_scale, segments_zero),
        dequantize(b, gain, gain_scale, gain_zero),
        dequantize(b, shift, shift_scale, shift_zero),
        mask,
        epsilon=epsilon,
    )[:2]


def _lstm_weight(b: Builder, steps: Node, scale: Node, zero: Node) -> Node:
    """Stored as [directions, inputs, gates], with a scale for each direction or each gate."""
    require(steps.rank == 3, f"{steps.type} is no weight of an LSTM")
    scale, zero = (b.reshape(x, (x.shape[0], 1, x.size // x.shape[0])) for x in (scale, zero))
    if stays_packed(steps, scale, DType.f32):
        blocks = (1, steps.shape[1], 1 if scale.shape[2] > 1 else steps.shape[2])
        return b.transpose(unpacked(b, steps, scale, zero, blocks, DType.f32), (0, 2, 1))
    centred = b.emit("sub", b.cast(steps, DType.f32), b.cast(zero, DType.f32))
    return b.transpose(b.emit("mul", centred, scale), (0, 2, 1))


def dynamic_quantize_lstm(b: Builder, node: Node, operands: Sequence[Node]) -> list[Node]:
    """An LSTM on the expanded weights. Unlike ONNX Runtime's, it does not round its activations."""
    check_kinds(node, operands)
    whole = len(operands) == 12 and all(x.types for x in (*operands[:3], *operands[8:]))
    require(whole, "it needs an input, and two weights with their scales and zero points")
    weight = _lstm_weight(b, operands[1], *operands[8:10])
    recurrence = _lstm_weight(b, operands[2], *operands[10:])
    inputs = (operands[0], weight, recurrence, *operands[3:8])
    lstm = replace(node, op="onnx.LSTM", inputs=inputs, attrs={**node.attrs, "opset": 14})
    return [result_node(lstm, index) for index in range(node.attrs["outputs"])]


_LSTM = dialect_name(MICROSOFT, "DynamicQuantizeLSTM")
DIALECT_OPS[_LSTM] = dynamic_quantize_lstm
SIGNATURES[_LSTM] = lambda _: SIGNATURES["onnx.LSTM"](14)
