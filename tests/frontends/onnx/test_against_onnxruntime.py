"""Standard ops with seeded random shapes and attributes, in every opset that changed them."""

import numpy as np
import pytest

from tests.frontends.onnx.support import assert_family_matches_onnxruntime

SEEDS = 25
INT64_MAX = 2**63 - 1


def conv(d, s):
    rank, group = d.int(1, 3), d.int(1, 3)
    kernel, inputs, outputs = d.ints(1, 3, rank), d.int(1, 3), group * d.int(1, 3)
    x = s.input(d.normal(d.int(1, 2), group * inputs, *d.ints(5, 8, rank)))
    bias = d.pick(None, d.normal(outputs))
    s.op("Conv", x, d.normal(outputs, inputs, *kernel), bias, group=group, **d.window(kernel))


def conv_transpose(d, s):
    rank, group = d.int(1, 3), d.int(1, 3)
    kernel, inputs, outputs = d.ints(1, 4, rank), group * d.int(1, 3), d.int(1, 3)
    attrs = d.window(kernel)
    if "pads" in attrs:
        attrs["output_padding"] = [d.int(0, stride - 1) for stride in attrs["strides"]]
    else:
        attrs["strides"] = np.minimum(attrs["strides"], kernel).tolist()
    x = s.input(d.normal(d.int(1, 2), inputs, *d.ints(4, 6, rank)))
    weight, bias = d.normal(inputs, outputs, *kernel), d.normal(outputs * group)
    s.op("ConvTranspose", x, weight, bias, group=group, **attrs)


def pool(d, s):
    kernel, op = d.ints(1, 3, d.int(1, 3)), d.pick("MaxPool", "AveragePool", "LpPool")
    attrs = d.window(kernel, dilated=op != "AveragePool")
    if "pads" in attrs:
        attrs["ceil_mode"] = d.flag()
    else:  # onnxruntime lets SAME padding go negative
        attrs["strides"] = np.minimum(attrs["strides"], kernel).tolist()
    attrs |= {
        "MaxPool": {"storage_order": d.flag(), "outputs": d.int(1, 2)},
        "AveragePool": {"count_include_pad": d.flag()},
        "LpPool": {"p": d.int(1, 3)},
    }[op]
    s.op(op, s.input(d.normal(2, 3, *d.ints(5, 8, len(kernel)))), kernel_shape=kernel, **attrs)


def resize(d, s):
    sizes, mode = d.ints(3, 9, 2), d.pick("nearest", "linear", "cubic")
    coordinates = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attrs = {
        "nearest": {
            "nearest_mode": d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        },
        "linear": {},
        "cubic": {"cubic_coeff_a": d.pick(-0.5, -0.75), "exclude_outside": d.flag()},
    }[mode] | {"mode": mode, "coordinate_transformation_mode": d.pick(*coordinates)}
    x = s.input(d.normal(2, 3, *sizes))
    if mode == "nearest" or d.flag():  # with other ratios, onnxruntime's rounding decides ties
        scales = [1, 1, *(d.pick(0.5, 0.75, 1.5, 2, 3, 4) for _ in sizes)]
        s.op("Resize", x, None, np.float32(scales), **attrs)
    else:
        s.op(
            "Resize",
            x,
            None,
            None,
            [2, 3, *(size + d.pick(-2, -1, 1, 5) for size in sizes)],
            **attrs,
        )


def old_resize(d, s):
    s.opset, mode = d.pick(7, 9, 10), d.pick("nearest", "linear")
    x, scales = s.input(d.normal(1, 2, 6, 8)), [1.0, 1.0, d.pick(1.5, 2.0), d.pick(1.25, 3.0)]
    if s.opset == 7:
        s.op("Upsample", x, scales=scales, mode=mode)
    elif s.opset == 9:
        s.op("Upsample", x, np.float32(scales), mode=mode)
    else:
        s.op("Resize", x, np.float32([*scales[:3], d.pick(0.75, 2.5)]), mode=mode)


def pad(d, s):
    s.opset, shape = d.pick(10, 11, 19), d.ints(4, 6, d.int(1, 3))
    mode = d.pick("constant", "reflect", "edge", *["wrap"] * (s.opset >= 19))
    x, pads = s.input(d.normal(*shape)), d.ints(-1 if mode == "constant" else 0, 3, 2 * len(shape))
    if s.opset < 11:
        s.op("Pad", x, pads=pads, mode=mode, value=1.5)
    else:
        s.op("Pad", x, pads, d.pick(s.input(d.normal()), d.normal(), None), mode=mode)


def slice_(d, s):
    shape = d.shape()
    axes = d.axes(len(shape))
    steps = [d.pick(1, 1, 2, -1, -3) for _ in axes]
    starts = [d.pick(d.int(-7, 7), INT64_MAX) for _ in axes]
    ends = [d.pick(d.int(-7, 7), INT64_MAX * np.sign(step)) for step in steps]
    s.op("Slice", s.input(d.normal(*shape)), starts, ends, axes, steps)


def softmax(d, s):
    s.opset, shape = d.pick(7, 11, 13), d.shape(2)
    attrs = d.pick({}, {"axis": d.int(0, len(shape) - 1)})
    s.op(d.pick("Softmax", "LogSoftmax", "Hardmax"), s.input(d.normal(*shape)), **attrs)


def clip(d, s):
    s.opset, x = d.pick(7, 13), s.input(d.normal(*d.shape(0)))
    bounds = {name: float(d.normal()) for name in ("min", "max") if d.flag()}
    if s.opset == 7:
        s.op("Clip", x, **dict(zip(bounds, sorted(bounds.values()), strict=True)))
    else:
        s.op("Clip", x, *(np.float32(bounds[k]) if k in bounds else None for k in ("min", "max")))


def reduce(d, s):
    s.opset, shape = d.pick(11, 18), d.shape()
    how = d.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    real = how == "LogSumExp" or d.flag()
    x = s.input(d.normal(*shape) if real else d.integers(-2, 1, shape, np.int32))
    axes = d.axes(len(shape))
    operands, attrs = ([x, axes], {}) if s.opset == 18 else ([x], {"axes": axes})
    s.op(f"Reduce{how}", *operands, keepdims=d.flag(), **attrs)


def ranking(d, s):
    shape = d.shape()
    x, axis = s.input(d.integers(0, 3, shape, np.float32)), d.axis(len(shape))
    if d.flag():
        s.op("TopK", x, [d.int(1, shape[axis])], axis=axis, largest=d.flag(), outputs=2)
    else:
        s.op(
            d.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=d.flag(), select_last_index=d.flag()
        )


def integer_arithmetic(d, s):
    dtype, bound = d.pick((np.int32, 100), (np.int64, 2**40))
    x, y = d.integers(-bound, bound, (3, 4), dtype), d.integers(1, 9, (4,), dtype) * d.pick(1, -1)
    op, attrs = d.pick(("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1}), ("Mul", {}), ("Less", {}))
    s.op(op, s.input(x), s.input(y), **attrs)


def gather(d, s):
    shape = d.shape()
    axis, op = d.axis(len(shape)), d.pick("Gather", "GatherElements", "GatherND")
    x, attrs = s.input(d.normal(*shape)), {"axis": axis}
    if op == "GatherND":
        batch, spare = d.int(0, len(shape) - 1), d.shape(1, 2)
        sizes = shape[batch : d.int(batch + 1, len(shape))]
        indices = np.stack([d.integers(-n, n - 1, shape[:batch] + spare) for n in sizes], -1)
        attrs = {"batch_dims": batch}
    else:
        picked = d.shape(0, 2) if op == "Gather" else [d.int(1, size) for size in shape]
        indices = d.integers(-shape[axis], shape[axis] - 1, picked)
    s.op(op, x, s.input(indices) if d.flag() else indices, **attrs)


def scatter(d, s):
    shape, how = d.shape(), d.pick("add", "mul", "max", "min")
    x, axis = s.input(d.normal(*shape)), d.axis(len(shape))
    if d.flag():
        indices = d.integers(-shape[axis], shape[axis] - 1, [d.int(1, size) for size in shape])
        updates = d.normal(*indices.shape)
        s.op("ScatterElements", x, s.input(indices), updates, axis=axis, reduction=how)
    else:
        depth = d.int(1, len(shape))
        indices = np.stack([d.integers(-n, n - 1, (2, 3)) for n in shape[:depth]], -1)
        s.op("ScatterND", x, s.input(indices), d.normal(2, 3, *shape[depth:]), reduction=how)


def einsum(d, s):
    sizes = dict(zip("abcd", d.ints(2, 4, 4), strict=True))
    terms = ["".join(d.rng.permutation(list(sizes))[: d.int(1, 3)]) for _ in range(d.int(1, 3))]
    if d.flag():
        terms[0] += terms[0][0]
    labels = sorted(set("".join(terms)))
    output = d.pick("", "->" + "".join(d.rng.permutation(labels)[: d.int(0, len(labels))]))
    operands = [s.input(d.normal(*(sizes[label] for label in term))) for term in terms]
    s.op("Einsum", *operands, equation=",".join(terms) + output)


def products(d, s):
    m, k, n = d.ints(1, 5, 3)
    if d.flag():
        x, y = d.pick((k,), (m, k), (2, 1, m, k)), d.pick((k,), (k, n), (3, k, n))
        s.op("MatMul", s.input(d.normal(*x)), s.input(d.normal(*y)))
    else:
        flip_x, flip_y = d.flag(), d.flag()
        x, y = d.normal(*((k, m) if flip_x else (m, k))), d.normal(*((n, k) if flip_y else (k, n)))
        bias = d.normal(*d.pick((), (n,), (m, 1), (m, n)))
        s.op("Gemm", s.input(x), y, bias, transA=flip_x, transB=flip_y, alpha=0.5, beta=-2.0)


def norms(d, s):
    s.opset, shape = 23, [2, 6, *d.ints(3, 5, d.int(1, 3))]
    x, axis, vectors = s.input(d.normal(*shape)), d.axis(len(shape)), d.uniform(0.5, 2, 4, 6)
    affine = d.normal(2, *shape[axis:])
    op, operands, attrs = d.pick(
        ("LayerNormalization", affine, {"axis": axis, "outputs": d.int(1, 3)}),
        ("RMSNormalization", affine[:1], {"axis": axis}),
        ("GroupNormalization", vectors[:2], {"num_groups": d.pick(1, 2, 3)}),
        ("InstanceNormalization", vectors[:2], {}),
        ("BatchNormalization", vectors, {}),
    )
    s.op(op, x, *operands, epsilon=0.01, **attrs)


def recurrent(d, s):
    op, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.pick("forward", "reverse", "bidirectional")
    count, steps = 1 + (direction == "bidirectional"), d.int(1, 4)
    weights = [0.5 * d.normal(count, gates * 3, size) for size in (2, 3)]
    lengths = d.pick(None, s.input(d.integers(1, steps, (2,), np.int32)))
    optional = [
        d.pick(None, d.normal(count, gates * 6)),
        lengths,
        d.pick(None, d.normal(count, 2, 3)),
    ]
    attrs = {"linear_before_reset": d.flag()} if op == "GRU" else {}
    if op == "LSTM":
        optional += [d.normal(count, 2, 3), d.pick(None, d.normal(count, 9))]
        attrs = {"input_forget": d.flag()}
    attrs |= d.pick({}, {"clip": 0.7}) | {"direction": direction, "outputs": 2 + (op == "LSTM")}
    s.op(op, s.input(d.normal(steps, 2, 2)), *weights, *optional, hidden_size=3, **attrs)


def grid_sample(d, s):
    mode = d.pick("nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else d.int(2, 3)
    reach = 1 if mode == "cubic" else 1.8  # further out, onnxruntime and PyTorch disagree
    x, grid = d.normal(2, 3, *d.ints(2, 5, rank)), d.uniform(-reach, reach, 2, *[3] * rank, rank)
    attrs = {"padding_mode": d.pick("zeros", "border", "reflection"), "align_corners": d.flag()}
    s.op("GridSample", s.input(x), s.input(grid), mode=mode, **attrs)


def roi_align(d, s):
    s.opset, corner = d.pick(10, 16), d.uniform(-2, 8, 3, 2)
    rois = s.input(np.concatenate([corner, corner + d.uniform(0.2, 9, 3, 2)], 1))
    attrs = {"output_height": d.int(1, 3), "output_width": 2, "sampling_ratio": d.int(0, 2)}
    x = s.input(d.normal(2, 3, 9, 7))
    s.op("RoiAlign", x, rois, [1, 0, 1], mode=d.pick("avg", "max"), spatial_scale=0.8, **attrs)


def data_dependent(d, s):
    shape = d.shape()
    x, axis = s.input(d.integers(0, d.int(0, 2), shape, np.float32)), d.axis(len(shape))
    match d.int(0, 2):
        case 0:
            s.op("NonZero", x)
        case 1:
            s.op("Compress", x, s.input(d.integers(0, 1, (shape[axis],), bool)), axis=axis)
        case 2:
            s.op("Unique", x, sorted=d.flag(), outputs=4, **d.pick({}, {"axis": axis}))


def suppression(d, s):
    boxes, scores = s.input(d.uniform(0, 1, 2, 12, 4)), s.input(d.uniform(0, 1, 2, 3, 12))
    thresholds = d.uniform(0, 0.6, 2, 1)
    s.op("NonMaxSuppression", boxes, scores, [d.int(1, 8)], *thresholds, center_point_box=d.flag())


def quantise(d, s):
    dtype, axis = d.pick(np.uint8, np.int8), d.axis(2)
    blocked = [4, 6]
    blocked[axis] = 2
    shape, attrs = d.pick(((), {}), (((4, 6)[axis],), {}), (blocked, {"block_size": 3}))
    scale, zero = d.uniform(0.005, 0.05, *shape), d.bytes(dtype, *shape)
    steps = s.op("QuantizeLinear", s.input(d.normal(4, 6)), scale, zero, axis=axis, **attrs)
    s.op("DequantizeLinear", steps, scale, zero, axis=axis, **attrs)


def integer_products(d, s):
    zeros = d.bytes(np.uint8), d.bytes(np.uint8)
    if d.flag():
        depth = d.pick(5, 3000)  # deep enough for float32 to lose digits
        x, y = d.bytes(np.uint8, 2, 3, depth), d.bytes(np.uint8, depth, 4)
        s.op("MatMulInteger", s.input(x), y, *zeros)
    else:
        kernel, group = d.ints(1, 3, 2), d.int(1, 2)
        x, weight = d.bytes(np.uint8, 2, 3 * group, 6, 7), d.bytes(np.uint8, 4, 3, *kernel)
        s.op("ConvInteger", s.input(x), weight, *zeros, group=group, **d.window(kernel))


def fourier(d, s):
    x = s.input(d.normal(2, d.int(3, 9), d.int(3, 9), d.int(1, 2)))
    s.op("DFT", x, d.pick(None, np.int64(d.int(2, 11))), np.int64(d.int(1, 2)), inverse=d.flag())


def attention(d, s):
    s.opset, heads, queries, keys = 23, d.int(1, 2), d.int(1, 4), d.int(4, 6)
    q, (k, v) = d.normal(2, 2 * heads, queries, 8), d.normal(2, 2, heads, keys, 8)
    seen = d.integers(0, 1, (queries, keys), bool) | (np.arange(keys) == 0)
    mask = d.pick(None, seen, d.normal(2, 1, queries, keys))
    attrs = d.pick({}, {"scale": 0.2}, {"softcap": 1.5}) | {"is_causal": d.flag()}
    s.op("Attention", *map(s.input, (q, k, v)), mask, **attrs)


FAMILIES = [
    attention,
    clip,
    conv,
    conv_transpose,
    data_dependent,
    einsum,
    fourier,
    gather,
    grid_sample,
    integer_arithmetic,
    integer_products,
    norms,
    old_resize,
    pad,
    pool,
    products,
    quantise,
    ranking,
    recurrent,
    reduce,
    resize,
    roi_align,
    scatter,
    slice_,
    softmax,
    suppression,
]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_op_matches_onnxruntime(family, seed):
    assert_family_matches_onnxruntime(family, seed)
