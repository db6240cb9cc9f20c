"""Random graphs of image ops, with branches that join again and several outputs."""

import numpy as np

from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import Sketch


def _activation(d, s, x, shape):
    op = d.pick(
        "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Gelu", "HardSwish", "Softplus", "Elu", "Neg"
    )
    return s.op(op, x), shape


def _affine(d, s, x, shape):
    operand = d.uniform(0.5, 2, *(d.pick(1, size) for size in shape[d.int(0, 4) :]))
    return s.op(d.pick("Add", "Sub", "Mul", "Div"), x, operand), shape


def _conv(d, s, x, shape):
    taps, stride, channels = d.pick(1, 3), d.int(1, 2), d.int(1, 6)
    weight = d.normal(channels, shape[1], taps, taps) / taps
    y = s.op("Conv", x, weight, d.normal(channels), pads=[taps // 2] * 4, strides=[stride] * 2)
    return y, (shape[0], channels, *(-(-size // stride) for size in shape[2:]))


def _conv_transpose(d, s, x, shape):
    taps, channels = d.pick(2, 4), d.int(1, 4)
    weight = d.normal(shape[1], channels, taps, taps) / taps
    y = s.op("ConvTranspose", x, weight, pads=[taps // 2 - 1] * 4, strides=[2, 2])
    return y, (shape[0], channels, 2 * shape[2], 2 * shape[3])


def _norm(d, s, x, shape):
    op, size = d.pick(("InstanceNormalization", shape[1]), ("LayerNormalization", shape[3]))
    return s.op(op, x, *d.normal(2, size), epsilon=0.1), shape


def _softmax(d, s, x, shape):
    return s.op("Softmax", x, axis=d.axis(4)), shape


def _pool(d, s, x, shape):
    return s.op(d.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4), shape


def _resize(d, s, x, shape):
    factors, mode = [1, 1, d.int(1, 2), d.int(2, 3)], d.pick("nearest", "linear")
    return s.op("Resize", x, None, np.float32(factors), mode=mode), np.multiply(shape, factors)


def _pad(d, s, x, shape):
    low, high = [0, 0, *d.ints(0, 2, 2)], [0, 0, *d.ints(0, 2, 2)]
    return s.op("Pad", x, low + high, mode=d.pick("constant", "edge")), np.sum(
        [shape, low, high], 0
    )


def _slice(d, s, x, shape):
    axis, step = d.int(1, 3), d.pick(2, -1)
    y = s.op("Slice", x, *(([0], [99]) if step > 0 else ([99], [-99])), [axis], [step])
    return y, [-(-size // abs(step)) if i == axis else size for i, size in enumerate(shape)]


def _transpose(d, s, x, shape):
    perm = d.rng.permutation(4).tolist()
    return s.op("Transpose", x, perm=perm), [shape[axis] for axis in perm]


def _reshape(d, s, x, shape):
    target = d.rng.permutation(shape)
    return s.op("Reshape", x, target), target


def _centre(d, s, x, shape):
    return s.op("Add", x, s.op(d.pick("ReduceMean", "ReduceMax"), x, d.axes(4))), shape


def _matmul(d, s, x, shape):
    width = d.int(1, 6)
    return s.op("MatMul", x, d.normal(shape[3], width) / 2), (*shape[:3], width)


_STEPS = [_activation, _affine] * 3 + [_conv, _norm] * 2
_STEPS += [_conv_transpose, _softmax, _pool, _resize, _pad, _slice, _transpose, _reshape]
_STEPS += [_centre, _matmul]


def random_graph(seed):
    """A model and its inputs."""
    d, s = Draw(seed), Sketch()
    shape = (d.int(1, 2), *d.ints(2, 6, 3))
    values = [(s.input(d.normal(*shape)), shape) for _ in range(2)]
    for _ in range(d.int(4, 12)):
        x, shape = d.pick(*[value for value in values if np.prod(value[1]) < 2000][-3:])
        other = d.pick(*[name for name, its in values if its == shape])
        if d.int(0, 3):
            y, shape = d.pick(*_STEPS)(d, s, x, shape)
        elif d.flag():
            y = s.op(d.pick("Add", "Mul", "Max"), x, other)
        else:
            y, shape = s.op("Concat", x, other, axis=1), (shape[0], 2 * shape[1], *shape[2:])
        values.append((y, tuple(map(int, shape))))
    outputs = dict.fromkeys(
        name for name, _ in (values[-1], *(d.pick(*values[2:]) for _ in range(2)))
    )
    return s.model(*outputs), s.feeds
