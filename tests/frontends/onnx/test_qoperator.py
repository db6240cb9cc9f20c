"""What ONNX Runtime's quantiser writes in its QOperator format, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import mlx_kiln as kiln
from tests.frontends.onnx.support import Sketch, assert_same, interpret, onnxruntime_outputs

f32 = np.float32


def noise(*shape, scale=1.0):
    return f32(scale * np.random.default_rng(shape).standard_normal(shape))


def steps(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def single_ops(dtype):
    """Operands after the first, and attributes."""
    zero, other = dtype(7), dtype(100)
    given, wanted = (f32(0.03), zero), (f32(0.04), other)
    fine = (f32(1 / 256), dtype(np.iinfo(dtype).min))
    y = steps(dtype, 2, 3, 5, 6)[::-1]
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    return [
        ("QLinearLeakyRelu", [..., *given, *wanted], {"alpha": 0.2}),
        ("QLinearLeakyRelu", [..., f32(0.03), None, *wanted], {}),
        ("QLinearSigmoid", [..., *given, *fine], {}),
        ("QLinearSoftmax", [..., *given, *fine], {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", [..., *given, *fine], {"axis": 2, "opset": 11}),
        ("QLinearSoftmax", [..., *given, *fine], {"opset": 13}),
        ("QLinearAveragePool", [..., *given, *wanted], pool),
        ("QLinearAveragePool", [..., *given, *wanted], {**pool, "count_include_pad": 1}),
        (
            "QLinearAveragePool",
            [..., *given, *wanted],
            {**pool, "ceil_mode": 1, "channels_last": 1},
        ),
        ("QLinearConcat", [*wanted, ..., *given, y, *wanted], {"axis": -2}),
        ("QLinearWhere", [noise(2, 3, 5, 6) > 0, ..., *given, y, *wanted, *wanted], {}),
    ]


def assert_within_a_step(sketch):
    model = sketch.model()
    (actual,), (expected,) = (run(model, sketch.feeds) for run in (interpret, onnxruntime_outputs))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= 1
    assert errors.mean() < 0.1


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("index", range(len(single_ops(np.int8))))
def test_one_op(index, dtype):
    op, operands, attrs = single_ops(dtype)[index]
    sketch = Sketch()
    x = sketch.input(steps(dtype, 2, 3, 5, 6))
    sketch.op(f"com.microsoft.{op}", *(x if z is ... else z for z in operands), **attrs)
    assert_within_a_step(sketch)


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("output", [(), (f32(0.05), np.uint8(120))])
def test_qgemm_with_a_scale_for_each_column(turn, output):
    sketch, (x, w) = Sketch(), (steps(np.uint8, 5, 7), steps(np.uint8, 7, 3))
    x, w = (z.T.copy() if turn else z for z in (x, w))
    left = sketch.input(x), f32(0.02), np.uint8(130)
    right = w, f32([0.01, 0.02, 0.005]), np.uint8([128, 120, 131])
    bias = np.int32([900, -2000, 50])
    sketch.op(
        "com.microsoft.QGemm", *left, *right, bias, *output, alpha=0.5, transA=turn, transB=turn
    )
    if output:
        assert_within_a_step(sketch)
    else:
        model = sketch.model()
        assert_same(interpret(model, sketch.feeds), onnxruntime_outputs(model, sketch.feeds))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._left = [feeds]

    def get_next(self):
        return self._left.pop() if self._left else None


def typed(model):
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return onnx.shape_inference.infer_shapes(model)


def run_saved(path, feeds):
    kiln.compile(path, kernels="stock").save(path.with_suffix(".kiln"))
    return [np.array(y) for y in kiln.compile(path.with_suffix(".kiln")).run(feeds).values()]


def ops_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("kind", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_a_statically_quantised_network(kind, tmp_path):
    s, path = Sketch(17), tmp_path / "quantised.onnx"
    x = s.op("Conv", s.input(noise(2, 3, 8, 8)), noise(4, 3, 3, 3, scale=0.3), noise(4))
    x = s.op("LeakyRelu", x, alpha=0.1)
    gated = s.op("Mul", x, s.op("Sigmoid", x))
    chosen = s.op("Where", noise(2, 4, 6, 6) > 0, x, s.op("Add", gated, x))
    x = s.op("AveragePool", s.op("Concat", gated, chosen, axis=1), kernel_shape=[2, 2])
    x = s.op("Flatten", s.op("GlobalAveragePool", x))
    s.op("Softmax", s.op("Gemm", x, noise(5, 8, scale=0.5), noise(5), transB=1))
    quantization.quantize_static(
        typed(s.model()),
        path,
        Samples(s.feeds),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=kind,
        weight_type=kind,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    written = ("LeakyRelu", "Sigmoid", "Where", "Concat", "AveragePool", "Softmax")
    assert {"QGemm", *(f"QLinear{op}" for op in written)} <= ops_of(path)
    expected = onnxruntime_outputs(path, s.feeds)[0]
    np.testing.assert_allclose(run_saved(path, s.feeds)[0], expected, rtol=0, atol=1.01 / 256)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_encoder(per_channel, tmp_path):
    s, path = Sketch(17), tmp_path / "quantised.onnx"
    ids, segments = s.input(np.int32([[3, 1, 4, 1], [5, 9, 2, 6]])), np.int32([[0, 0, 1, 1]] * 2)
    tables = noise(10, 8), noise(6, 8), noise(2, 8), 1 + noise(8, scale=0.1), noise(8)
    mask = s.input(np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]))
    x, lengths = s.op(
        "com.microsoft.EmbedLayerNormalization", ids, s.input(segments), *tables, mask, outputs=2
    )
    s.op("com.microsoft.Attention", x, noise(8, 24, scale=0.3), noise(24), lengths, num_heads=2)
    quantization.quantize_dynamic(
        typed(s.model()),
        path,
        per_channel=per_channel,
        reduce_range=True,  # or ONNX Runtime's own sums saturate on some processors
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    assert {"QAttention", "QEmbedLayerNormalization"} <= ops_of(path)
    assert_same(run_saved(path, s.feeds), onnxruntime_outputs(path, s.feeds))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(per_channel, tmp_path):
    """ONNX Runtime also rounds the activations, to 1 part in 255 of their range."""
    s, path = Sketch(17), tmp_path / "quantised.onnx"
    weights = noise(2, 20, 6, scale=0.3), noise(2, 20, 5, scale=0.3), noise(2, 40)
    x = s.input(noise(4, 2, 6))
    s.op("LSTM", x, *weights, outputs=3, hidden_size=5, direction="bidirectional")
    quantization.quantize_dynamic(
        typed(s.model()), path, per_channel=per_channel, reduce_range=True
    )
    assert "DynamicQuantizeLSTM" in ops_of(path)
    assert_same(run_saved(path, s.feeds), onnxruntime_outputs(path, s.feeds), tolerance=1e-2)
