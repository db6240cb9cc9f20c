"""What MLX allocates while it runs a stock op, besides the results. Each figure is a bound."""

from __future__ import annotations

import math

from mlx_kiln.ir import DType, Kind, Node, Settings, kind_of
from mlx_kiln.ir.ops.attention import score_bytes
from mlx_kiln.ir.ops.linear import reaches_winograd
from mlx_kiln.ir.types import ceil_div

_WINOGRAD_GROWTH = (8 / 6) ** 2
_WINOGRAD_WEIGHT_GROWTH = (8 / 3) ** 2
_METAL_CHANNELS = 16
_METAL_UNFOLDS_BELOW = 256
_CUDNN_CHANNELS = 8

_TEMPORARIES = {
    **dict.fromkeys(("launch", "concat", "softmax", "all_gather"), 0),
    **dict.fromkeys(("take", "upsample", "pad", "silu", "cumulative", "arg_reduce"), 1),
    **dict.fromkeys(("interleave", "rms_norm", "l2_norm", "moments"), 3),
    **dict.fromkeys(("gelu", "fmod", "shift_left"), 4),
    **dict.fromkeys(("layer_norm", "shift_right"), 6),
    "group_norm": 5,
    "gelu_tanh": 8,
}
"""In tensors as large as the op's largest. None is taken to be written over: MLX declines to,
when its cache has handed out a buffer that is too large."""
_INTEGER_TEMPORARIES = {"mod": 4, "fmod": 11, "div": 16}
_USUAL_TEMPORARIES = 4
_WIDENING = ("silu", "gelu", "gelu_tanh", "moments", "cumulative")
"""Besides the norms, these make a float32 copy of a half operand, and a float32 result."""


def scratch_bytes(node: Node, settings: Settings) -> int:
    """Copies of strided operands are not included."""
    match node.op:
        case "conv":
            return _conv(node, settings)
        case "matmul":
            return _matmul(node, settings)
        case "attention":
            return _attention(node, settings)
        case "resample":
            taps = sum(indices.shape[0] for indices in node.inputs[1::2])
            elements = math.prod(map(max, node.shape, node.inputs[0].shape))
            return (2 + taps) * elements * max(4, node.dtype.itemsize)
        case "pool":
            return _wide(node) * (1 + node.dtype.is_half) * math.prod(node.attrs["window"])
        case "reduce":
            return 2 * _wide(node) + node.dtype.is_half * _wide(node.inputs[0])
    count = _TEMPORARIES.get(node.op, (kind_of(node) is not Kind.ELEMENTWISE) * _USUAL_TEMPORARIES)
    if node.op in _INTEGER_TEMPORARIES and not node.dtype.is_float:
        count = _INTEGER_TEMPORARIES[node.op]
    largest = max((node, *node.inputs), key=lambda x: x.type.nbytes)
    if largest.dtype.is_half and (node.op in _WIDENING or node.op.endswith("_norm")):
        return (count + 2) * _wide(largest)
    return count * largest.type.nbytes


def _wide(x: Node) -> int:
    return x.size * max(4, x.dtype.itemsize)


def _matmul(node: Node, settings: Settings) -> int:
    if not node.dtype.is_float:
        return (node.inputs[0].shape[-1] + 2) * node.size * DType.i64.itemsize
    return settings.threshold("memory.workspace_bytes") + node.type.nbytes * (len(node.inputs) > 2)


def _attention(node: Node, settings: Settings) -> int:
    wide = node.attrs["scores"].itemsize
    copies = sum(x.size * wide for x in (node, *node.inputs[:3]))
    copies += sum(4 * _wide(mask) for mask in node.inputs[3:])
    is_fused = node.choice is not None and node.choice.variant == "fused"
    if is_fused and node.dtype.name in settings.machine.streaming_attention:
        return copies + settings.threshold("memory.workspace_bytes")
    return 2 * (copies + score_bytes(node))


def _conv(node: Node, settings: Settings) -> int:
    x, weight = node.inputs
    itemsize, channels, outputs = node.dtype.itemsize, x.shape[-1], node.shape[-1]
    positions = node.size // max(outputs, 1)
    windows = positions * math.prod(weight.shape[1:-1]) * channels
    sides = zip(x.shape[1:-1], node.attrs["low"], node.attrs["high"], strict=True)
    padded = x.shape[0] * math.prod(map(sum, sides)) * channels

    def with_channels_in(multiple: int) -> int:
        """Copies of the operands and the result, if their channels must be padded."""
        tensors = (x, weight, node) if outputs % multiple else (x, weight)
        widths = (
            ceil_div(t.shape[-1], multiple) * multiple * math.prod(t.shape[:-1]) for t in tensors
        )
        return itemsize * sum(widths) if channels % multiple or outputs % multiple else 0

    if settings.machine.name == "host":
        return max(4, itemsize) * (windows + padded + x.size + 2 * weight.size + 2 * node.size)
    by_group = node.attrs["groups"] > 1 and x.rank == 5  # each is then a convolution of its own
    extra = by_group * (x.type.nbytes + weight.type.nbytes + node.type.nbytes)
    if settings.machine.stock_conv == "cudnn":
        workspace = settings.threshold("memory.workspace_bytes") + weight.type.nbytes
        return extra + workspace + with_channels_in(_CUDNN_CHANNELS)
    pads_depth = x.rank == 5 and (node.attrs["low"][0] or node.attrs["high"][0])
    if reaches_winograd(node, settings) and not pads_depth:
        depth = weight.shape[1] if x.rank == 5 else 1  # one 2-D convolution for each, and their sum
        transformed = padded + _WINOGRAD_GROWTH * (padded + node.size) + (depth > 1) * node.size
        return int(itemsize * (depth * transformed + _WINOGRAD_WEIGHT_GROWTH * weight.size))
    is_depthwise = node.attrs["groups"] == channels == outputs and x.rank < 5
    is_odd = weight.shape[-1] % _METAL_CHANNELS > 0 and not is_depthwise
    if is_odd and (node.attrs["groups"] > 1 or positions < _METAL_UNFOLDS_BELOW):
        return extra + itemsize * (windows + weight.size)
    return extra + with_channels_in(_METAL_CHANNELS)
