"""Quantised weights stay packed, in memory and in saved files, and give onnxruntime's values."""

import gc
import logging

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

import mlx_kiln as kiln
from mlx_kiln.ir.types import to_numpy
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import Sketch, assert_same, onnxruntime_outputs

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
INTEGERS = [np.int8, np.uint8, INT4, UINT4]
LIMIT = 1.15

logging.getLogger(nbits.__name__).setLevel(logging.ERROR)


def file_bytes(model):
    return sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in model.graph.initializer)


def outputs_of(model, feeds):
    return [to_numpy(y) for y in model.run(feeds).values()]


def checked(source, feeds, tolerance=2e-5, expected=None, **options):
    """The plan, once its values and its weights' bytes are known to be right."""
    model = kiln.compile(source, **options)
    assert_same(outputs_of(model, feeds), expected or onnxruntime_outputs(source, feeds), tolerance)
    plan = model.plan({name: x.shape for name, x in feeds.items()})
    assert plan.weight_bytes <= LIMIT * file_bytes(source)
    return plan


def ops(plan):
    return [step.op for step in plan.steps if step.launches]


def codes(d, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return d.integers(limits.min, limits.max, shape).astype(dtype)


def weight(d, s, shape, dtype=np.int8, axis=None, block=0, zeros=True, real=np.float32):
    """A `DequantizeLinear` of the whole tensor, along an axis, or in blocks along it."""
    counts = () if axis is None else (shape[axis],)
    if block:
        counts = list(shape)
        counts[axis] = -(-shape[axis] // block)
    scales = (d.uniform(0.5, 1, *counts) / 2 ** ml_dtypes.iinfo(dtype).bits).astype(real)
    zero = codes(d, dtype, *counts) if zeros else None
    attrs = {} if axis is None else {"axis": axis, "block_size": block}
    return s.op("DequantizeLinear", codes(d, dtype, *shape), scales, zero, **attrs)


def nbits_layer(d, s, x, depth, bits=4, block=32, zeros=None, real=np.float32, groups=None):
    """With 24 outputs, and a bias."""
    count = -(-depth // block)
    zero = {
        None: None,
        "packed": d.bytes(np.uint8, 24, -(-count * bits // 8)),
        "float": d.uniform(0, 2**bits - 1, 24, count).astype(real),
    }[zeros]
    data = d.bytes(np.uint8, 24, count, block * bits // 8)
    scales, bias = (d.uniform(0.5, 1, 24 * count) / 2**bits).astype(real), d.normal(24).astype(real)
    attrs = {"K": depth, "N": 24, "bits": bits, "block_size": block}
    return s.op("com.microsoft.MatMulNBits", x, data, scales, zero, groups, bias, **attrs)


@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(
    ("bits", "zeros"),
    [*((bits, zeros) for bits in (2, 4, 8) for zeros in (None, "packed")), (4, "float")],
)
def test_matmul_nbits(bits, zeros, block):
    d, s = Draw(block + bits), Sketch()
    depth = d.pick(512, 500)
    nbits_layer(
        d, s, s.input(d.normal(*d.pick((), (1,), (2, 3)), depth)), depth, bits, block, zeros
    )
    plan = checked(s.model(), s.feeds)
    assert ("unpack" if block == 16 else "quantised_matmul") in ops(plan)


@pytest.mark.parametrize("precision", ["source", "mixed", "float16", "bfloat16"])
@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize("kernels", ["auto", "generated", "stock"])
def test_every_precision_and_choice_of_kernels(kernels, real, precision):
    d, s = Draw(0), Sketch()
    x, image = s.input(d.normal(3, 256).astype(real)), s.input(d.normal(1, 16, 5, 5).astype(real))
    products = [nbits_layer(d, s, x, 256, 4, block, "packed", real) for block in (16, 32, 64)]
    conv = s.op("Conv", image, weight(d, s, (8, 16, 3, 3), axis=0, real=real))
    rows = s.op("Gather", weight(d, s, (40, 64), INT4, 1, 32, real=real), s.input([[3, -1]]))
    is_wide = real is np.float32 and precision == "source"
    tolerance = 2e-5 if is_wide else 2e-2 if precision == "bfloat16" else 3e-3
    model = s.model(*products, conv, rows)
    plan = checked(model, s.feeds, tolerance, precision=precision, kernels=kernels)
    assert ops(plan).count("quantised_matmul") == 2


def test_layers_that_read_one_value_are_one_product():
    d, s = Draw(0), Sketch()
    x = s.input(d.normal(3, 256))
    layers = [nbits_layer(d, s, x, 256, bits, 128, "packed") for bits in (4, 4, 8, 4)]
    assert ops(checked(s.model(*layers), s.feeds)).count("quantised_matmul") == 2


def test_weights_that_are_inputs():
    d, s = Draw(0), Sketch()
    operands = d.normal(3, 50), d.bytes(np.uint8, 5, 2, 16), d.uniform(0.5, 1, 10)
    s.op("com.microsoft.MatMulNBits", *map(s.input, operands), K=50, N=5, block_size=32)
    actual = outputs_of(kiln.compile(s.model()), s.feeds)
    assert_same(actual, onnxruntime_outputs(s.model(), s.feeds))


@pytest.mark.parametrize("order", ["plain", "shuffled", "uneven"])
@pytest.mark.parametrize("zeros", [None, "float"])
def test_g_idx(order, zeros):
    d, s = Draw(1), Sketch()
    plain = np.arange(2048, dtype=np.int32) // 32
    groups = {"shuffled": d.rng.permutation(plain), "uneven": d.rng.choice(plain, 2048)}
    x = s.input(d.normal(3, 2048))
    nbits_layer(d, s, x, 2048, zeros=zeros, groups=groups.get(order, plain))
    assert ("quantised_matmul" in ops(checked(s.model(), s.feeds))) == (order != "uneven")


def test_packed_zero_points_follow_g_idx():
    """Onnxruntime's CPU kernel ignores them then, so it is given the same ones as floats."""
    d, models = Draw(1), []
    x, data, scales = d.normal(3, 512), d.bytes(np.uint8, 8, 16, 16), d.uniform(0.5, 1, 8, 16)
    zeros, groups = d.integers(0, 15, (8, 16), np.uint8), d.integers(0, 15, 512, np.int32)
    for form in (zeros[:, ::2] | zeros[:, 1::2] << 4, zeros.astype(np.float32)):
        s = Sketch()
        operands = s.input(x), data, scales, form, groups
        s.op("com.microsoft.MatMulNBits", *operands, K=512, N=8, block_size=32)
        models.append(s.model())
    checked(models[0], s.feeds, expected=onnxruntime_outputs(models[1], s.feeds))


GRAINS = {"tensor": {}, "columns": {"axis": 1}, "blocks": {"axis": 0, "block": 32}}


@pytest.mark.parametrize("grain", GRAINS)
@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("depth", [256, 250])
def test_dequantize_before_matmul(depth, dtype, grain):
    d, s = Draw(depth), Sketch()
    w = weight(d, s, (depth, 24), dtype, zeros=d.flag(), **GRAINS[grain])
    s.op("MatMul", s.input(d.normal(2, 3, depth)), w)
    assert "quantised_matmul" in ops(checked(s.model(), s.feeds))


def by_gemm(d, s, x):
    s.op("Gemm", x, weight(d, s, (24, 128), axis=0), d.normal(24), transB=1, alpha=0.5)


def through_transpose(d, s, x):
    s.op("MatMul", x, s.op("Transpose", weight(d, s, (24, 128), UINT4, 1, 64)))


def through_reshape(d, s, x):
    matrix = s.op("Reshape", weight(d, s, (24, 2, 64), INT4, 2, 32), [24, 128])
    s.op("Gemm", x, matrix, transB=1)


def from_a_vector(d, s, x):
    s.op("MatMul", x, s.op("Reshape", weight(d, s, (128 * 160,)), [128, 160]))


def through_cast(d, s, x):
    half = s.op("Cast", weight(d, s, (128, 24), axis=1), to=onnx.TensorProto.FLOAT16)
    s.op("MatMul", s.op("Cast", x, to=onnx.TensorProto.FLOAT16), half)


def by_einsum(d, s, x):
    s.op("Einsum", x, weight(d, s, (24, 128), axis=0), equation="bi,oi->bo")


@pytest.mark.parametrize(
    "spelling",
    [by_gemm, through_transpose, through_reshape, from_a_vector, through_cast, by_einsum],
)
def test_spellings_of_a_product(spelling):
    d, s = Draw(2), Sketch()
    spelling(d, s, s.input(d.normal(3, 128)))
    plan = checked(s.model(), s.feeds, 2e-3 if spelling is through_cast else 2e-5)
    assert "quantised_matmul" in ops(plan) and "unpack" not in ops(plan)


def any_reader(d, s):
    """A weight of any grain, with any reader, after any moves."""
    shape = d.pick((36, 30), (7, 160), (12, 10, 9), (6, 20, 3, 3), (33, 35, 1, 1))
    axis = d.pick(None, d.axis(len(shape)), d.axis(len(shape)))
    block = 0 if axis is None or shape[axis] < 16 else d.pick(0, 16, 20)
    if axis is not None and not block and shape[axis] * 40 > np.prod(shape):
        axis = None  # its scales would be most of the file
    w = weight(d, s, shape, d.pick(*INTEGERS), axis, block, d.flag())
    for _ in range(d.int(0, 2)):
        if d.flag():
            perm = d.rng.permutation(len(shape)).tolist()
            w, shape = s.op("Transpose", w, perm=perm), tuple(shape[i] for i in perm)
        else:
            size = int(np.prod(shape))
            first = d.pick(*(n for n in range(2, 200) if size % n == 0))
            shape = (first, size // first)
            w = s.op("Reshape", w, shape)
    match d.pick("product", "left", "gather", "gather", "add"):
        case "product":
            s.op("MatMul", s.input(d.normal(2, shape[-2])), w)
        case "left":
            s.op("MatMul", w, s.input(d.normal(shape[-1], 2)))
        case "gather":
            axis = d.axis(len(shape))
            indices = d.integers(-shape[axis], shape[axis] - 1, d.pick((), (3,), (2, 2)))
            s.op("Gather", w, s.input(indices), axis=axis)
        case "add":
            s.op("Add", s.input(d.normal(*shape)), w)


@pytest.mark.parametrize("seed", range(40))
def test_any_reader(seed):
    s = Sketch()
    any_reader(Draw(seed), s)
    checked(s.model(), s.feeds, kernels="stock" if seed % 3 else "auto")


@pytest.mark.parametrize("dtype", [np.int8, UINT4])
@pytest.mark.parametrize(
    ("op", "shape", "axis", "attrs"),
    [
        ("Conv", (32, 32, 3, 3), 0, {"pads": [1, 1, 1, 1]}),
        ("Conv", (32, 1, 7, 7), 0, {"group": 32}),
        ("Conv", (48, 32, 1, 1), None, {}),
        ("ConvTranspose", (32, 8, 4, 4), 1, {"strides": [2, 2]}),
    ],
)
def test_convolutions(op, shape, axis, attrs, dtype):
    d, s = Draw(3), Sketch()
    y = s.op(op, s.input(d.normal(1, 32, 8, 8)), weight(d, s, shape, dtype, axis), **attrs)
    s.op("Mul", y, np.float32(0.5))
    assert ops(checked(s.model(), s.feeds)).count("unpack") == 1


def convolutions(weight_of):
    d, s = Draw(3), Sketch()
    x = s.input(d.normal(1, 64, 8, 8))
    for _ in range(6):
        x = s.op("Tanh", s.op("Conv", x, weight_of(d, s, (64, 64, 3, 3)), pads=[1, 1, 1, 1]))
    return s.model(), s.feeds


@pytest.mark.parametrize("target", ["host", "metal"])
def test_few_weights_are_expanded_at_once(target):
    packed, _ = convolutions(lambda d, s, shape: weight(d, s, shape, axis=0))
    original, _ = convolutions(lambda d, s, shape: d.normal(*shape))
    plan = kiln.compile(packed, target).plan()
    assert plan.peak_bytes < kiln.compile(original, target).plan().peak_bytes
    assert [op for op in ops(plan) if op in ("unpack", "conv")] == ["unpack", "conv"] * 6


def test_the_kernel_passes_its_first_use(untried):
    d, s = Draw(3), Sketch()
    rows = s.op("Gather", weight(d, s, (40, 64), INT4, 1, 16), s.input(d.integers(0, 39, 50)))
    s.op("MatMul", rows, weight(d, s, (64, 32), INT4, 0, 16))
    checked(s.model(), s.feeds)
    assert list(untried.values()) == [b""] * 2


def test_a_quantised_lstm():
    d, s = Draw(3), Sketch()
    w, r = (d.integers(-64, 64, (2, 128, 512), np.int8) for _ in range(2))
    terms = d.uniform(1e-3, 2e-3, 2, 512), np.zeros((2, 512), np.int8)
    x, attrs = d.normal(3, 1, 128), {"hidden_size": 128, "direction": "bidirectional"}
    s.op("com.microsoft.DynamicQuantizeLSTM", s.input(x), w, r, *[None] * 5, *terms * 2, **attrs)
    plain = Sketch()
    plain.op("LSTM", plain.input(x), *((y * terms[0][:, None]).mT for y in (w, r)), **attrs)
    checked(s.model(), s.feeds, expected=onnxruntime_outputs(plain.model(), s.feeds))


def test_a_tied_embedding_is_held_once_and_never_expanded_whole():
    d, s = Draw(4), Sketch()
    table = weight(d, s, (4096, 128), INT4, 1, 64)
    s.op("MatMul", s.op("Gather", table, s.input([[5, 4095, -2]])), s.op("Transpose", table))
    plan = checked(s.model(), s.feeds)
    assert max(step.memory_bytes for step in plan.steps) < 2 * plan.weight_bytes


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_block_quantized_of_bytes(bits, zeros):
    d, s = Draw(bits), Sketch()
    data, scales = d.bytes(np.uint8, 50, 96 * bits // 8), d.uniform(0.1, 1, 50, 3)
    zero = d.bytes(np.uint8, 50, -(-3 * bits // 8)) if zeros else None
    operands = data, s.input([[0, 49], [-3, 7]]), scales, zero
    s.op("com.microsoft.GatherBlockQuantized", *operands, bits=bits, block_size=32)
    checked(s.model(), s.feeds, tolerance=0)


def network(width=128, tokens=4):
    """An embedding and three residual blocks, in float32."""
    d, s = Draw(5), Sketch()
    x = s.op("Gather", d.normal(200, width), s.input(d.integers(0, 199, (1, tokens))))
    for _ in range(3):
        hidden = s.op("Gelu", s.op("MatMul", x, d.normal(width, 2 * width) / width**0.5))
        x = s.op("Add", x, s.op("MatMul", hidden, d.normal(2 * width, width) / width**0.5))
    model = s.model()
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
    return model, s.feeds


def in_blocks(model, block_size=32, **config):
    ways = {"op_types_to_quantize": ("MatMul", "Gather"), **config}
    ways = nbits.DefaultWeightOnlyQuantConfig(block_size, **ways)
    quantiser = nbits.MatMulNBitsQuantizer(
        onnx.ModelProto.FromString(model.SerializeToString()), algo_config=ways
    )
    quantiser.process()
    return quantiser.model.model


@pytest.mark.parametrize(
    "config",
    [
        {"is_symmetric": True},
        {"is_symmetric": False},
        {"block_size": 16},
        {"block_size": 128, "bits": 8, "op_types_to_quantize": ("MatMul",)},
        {"quant_format": quantization.QuantFormat.QDQ, "op_types_to_quantize": ("MatMul",)},
    ],
)
def test_onnxruntimes_block_quantiser(config):
    original, feeds = network()
    source = in_blocks(original, **config)
    checked(source, feeds)
    for target in ("host", "metal"):
        peaks = (kiln.compile(x, target).plan().peak_bytes for x in (source, original))
        assert next(peaks) < next(peaks)


def test_onnxruntimes_dynamic_quantiser(tmp_path):
    original, feeds = network()
    quantization.quantize_dynamic(original, tmp_path / "int8.onnx", per_channel=True)
    source = onnx.load(tmp_path / "int8.onnx")
    # ONNX Runtime's own int8 products saturate on x86 processors that lack VNNI.
    checked(source, feeds, expected=ReferenceEvaluator(source).run(None, feeds))


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"block_size": 16},
        {"quant_format": quantization.QuantFormat.QDQ, "op_types_to_quantize": ("MatMul",)},
    ],
)
def test_the_peak_is_a_bound(config, kernels):
    original, feeds = network(width=256)
    model = kiln.compile(in_blocks(original, **config), kernels=kernels)
    plan = model.plan()
    gc.collect()
    mx.synchronize()
    mx.clear_cache()  # or a weight may be given a larger buffer that another test has freed
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(model.run(feeds))
    mx.synchronize()
    assert mx.get_peak_memory() - before <= plan.peak_bytes
    assert mx.get_active_memory() - before <= 1.05 * plan.weight_bytes


def test_biases_are_made_at_each_call_only_where_they_do_not_fit():
    def launches(block, **thresholds):
        d, s = Draw(6), Sketch()
        nbits_layer(d, s, s.input(d.normal(1, 256)), 256, block=block)
        return sum(x.launches for x in kiln.compile(s.model(), thresholds=thresholds).plan().steps)

    assert launches(32) - 1 == launches(64) == launches(32, **{"packed.resident_percent": 125})


def test_the_cost_model_expands_for_many_rows_unless_memory_is_short():
    d, s = Draw(7), Sketch()
    x = s.input(d.normal(1, 1024))
    for _ in range(6):
        x = s.op("MatMul", x, weight(d, s, (1024, 1024), INT4, 0, 64))
    source = s.model()
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"

    def products(rows, **options):
        plan = kiln.compile(source, "metal", **options).plan({"x0": (rows, 1024)})
        return [step for step in plan.steps if step.op == "quantised_matmul"]

    assert {step.variant for step in products(1)} == {"stock"}
    steps = products(4096)
    assert {step.variant for step in steps} == {"expanded"}
    assert "faster than stock" in steps[0].reason
    assert {step.variant for step in products(4096, memory_limit="54MiB")} == {"stock"}


def test_an_expanded_product_and_strips_of_one_give_the_same_values():
    original, feeds = network(tokens=512)
    source = in_blocks(original, 64)
    plan = checked(source, feeds, thresholds={"packed.expanded_bytes": 2**30})
    assert "expanded" in {step.variant for step in plan.steps}
    whole = kiln.compile(source).plan()
    plan = checked(source, feeds, memory_limit=int(0.8 * whole.peak_bytes))
    assert ops(plan).count("quantised_matmul") > ops(whole).count("quantised_matmul")


def test_a_later_stage_reads_its_weights_packed():
    d, s = Draw(8), Sketch()
    x = s.input(d.normal(6, 128))
    chosen = s.op("Compress", x, s.input([True, False, True, True, False, True]), axis=0)
    s.op("MatMul", chosen, s.op("Transpose", weight(d, s, (2048, 128), axis=0)))
    model = kiln.compile(s.model())
    assert_same(outputs_of(model, s.feeds), onnxruntime_outputs(s.model(), s.feeds))
    assert model.plan().peak_bytes < 2048 * 128


@pytest.mark.parametrize("block", [16, 32])
def test_the_gradient_is_that_of_the_weight_that_onnxruntime_sees(block):
    d, s = Draw(9), Sketch()
    nbits_layer(d, s, s.input(np.eye(65, 64, dtype=np.float32)), 64, block=block, zeros="packed")
    (rows,), cotangent = onnxruntime_outputs(s.model(), s.feeds), d.normal(65, 24)
    model = kiln.compile(s.model())
    gradient = mx.grad(lambda x: (model(x) * mx.array(cotangent)).sum())(mx.ones((65, 64)))
    assert_same([np.array(gradient)], [cotangent @ (rows[:64] - rows[64]).T])


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_scales_that_float16_cannot_hold_stay_in_float32(size):
    d, s = Draw(10), Sketch()
    w = s.op("DequantizeLinear", codes(d, np.int8, 128, 24), np.float32(size))
    s.op("MatMul", s.input(d.normal(3, 128)), w)
    checked(s.model(), s.feeds, precision="float16")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", [INT4, UINT4])
def test_a_saved_model_keeps_four_bits(dtype, external, tmp_path):
    d, s = Draw(11), Sketch()
    s.op("MatMul", s.input(d.normal(2, 255)), weight(d, s, (255, 257), dtype, 0, 64))
    size = file_bytes(s.model())
    onnx.save(s.model(), tmp_path / "model.onnx", save_as_external_data=external)
    model = kiln.compile(tmp_path / "model.onnx")
    model.save(tmp_path / "first.kiln")
    kiln.compile(tmp_path / "first.kiln").save(tmp_path / "second.kiln")
    assert (tmp_path / "second.kiln").stat().st_size < size + 1024
    loaded = kiln.compile(tmp_path / "second.kiln")
    assert_same(outputs_of(loaded, s.feeds), outputs_of(model, s.feeds), tolerance=0)
    assert loaded.plan().weight_bytes == model.plan().weight_bytes <= LIMIT * size


@pytest.mark.parametrize(
    ("operand", "value", "problem"),
    [
        (1, np.zeros((24, 2, 15), np.uint8), "does not hold 24 rows of 64 codes of 4 bits"),
        (2, np.ones(47, np.float32), r"does not hold \[24, 2\] scales"),
        (3, np.zeros(48, np.uint8), r"does not hold \[24, 2\] zero points"),
        (4, np.full(64, 2, np.int32), "index 2 is out of range"),
    ],
)
def test_operands_that_do_not_fit_are_named(operand, value, problem):
    s = Sketch()
    x, data = s.input(np.ones((1, 64), np.float32)), np.zeros((24, 2, 16), np.uint8)
    operands = [x, data, np.ones(48, np.float32), None, None]
    operands[operand] = value
    s.op("com.microsoft.MatMulNBits", *operands, K=64, N=24, block_size=32)
    with pytest.raises(kiln.ModelError, match=f"MatMulNBits.*{problem}"):
        kiln.compile(s.model()).plan()
