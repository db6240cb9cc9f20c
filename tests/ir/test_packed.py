"""The ops in MLX's own quantised layout, against float64 products of the weights they stand for."""

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from mlx_kiln.ir.types import TypeMismatchError, to_mlx, to_numpy
from tests.support import ROUNDING, Sketch, as_float64, assert_close

LAYOUTS = [
    *(("affine", bits, group) for bits, group in [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64)]),
    ("affine", 8, 64),
    ("mxfp4", 4, 32),
    ("mxfp8", 8, 32),
    ("nvfp4", 4, 16),
]


def packed(g, shape, mode="affine", bits=4, group_size=64, constant=True):
    """The operands, the attributes, and the weight that they stand for."""
    layout = {"mode": mode, "bits": bits, "group_size": group_size}
    parts = mx.quantize(to_mlx(g.draw(shape, deviation=0.1)), **layout)
    wide = [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in parts]
    weight = as_float64(mx.dequantize(*wide, **layout, dtype=mx.float32))
    arrays = map(to_numpy, parts)
    operands = [g.constant(x, DType.of(x)) if constant else g.given(x)[0] for x in arrays]
    return operands, layout, weight


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("mode", "bits", "group_size"), LAYOUTS)
def test_every_layout(mode, bits, group_size, transpose):
    g = Sketch()
    x, values = g.input(2, 3, 128)
    operands, layout, weight = packed(g, (128, 128), mode, bits, group_size, constant=transpose)
    y = g.emit("quantised_matmul", x, *operands, **layout, transpose=transpose)
    whole = g.emit("dequantise", *operands, **layout, dtype=DType.f32)
    assert not whole.is_constant
    (product, expanded), _ = g.run(y, whole, kernels="auto")
    assert_close(product, values @ (weight.T if transpose else weight), 1e-5)
    assert_close(expanded, weight, 1e-6)


@pytest.mark.parametrize("source", [DType.f32, DType.f16, DType.bf16])
@pytest.mark.parametrize("precision", ["source", "mixed", "float16", "bfloat16"])
def test_no_precision_makes_a_weight_larger(source, precision):
    g = Sketch(source)
    x, values = g.input(5, 128)
    operands, layout, weight = packed(g, (64, 128))
    y = g.emit("quantised_matmul", x, *operands, **layout, transpose=True)
    model = kiln.compile(g.graph(y), precision=precision)
    narrowest = {"float16": DType.f16, "bfloat16": DType.bf16}.get(precision, source)
    assert_close(model(**g.arrays), values @ weight.T, 2 * (ROUNDING[source] + ROUNDING[narrowest]))
    assert model.plan().to_dict()["weight_bytes"] <= sum(x.type.nbytes for x in operands)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16])
@pytest.mark.parametrize(("mode", "bits", "group_size"), LAYOUTS)
def test_the_peak_bounds_an_expansion(mode, bits, group_size, dtype):
    g = Sketch(dtype)
    operands, layout, _ = packed(g, (256, 512), mode, bits, group_size)
    model = kiln.compile(g.graph(g.emit("dequantise", *operands, **layout, dtype=dtype)))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(model())
    assert mx.get_peak_memory() - before <= model.plan().peak_bytes


def test_a_layout_that_mlx_lacks_is_refused():
    g = Sketch()
    operands, layout, _ = packed(g, (8, 128))
    with pytest.raises(TypeMismatchError, match="no affine layout of 4 bits in groups of 16"):
        g.emit("dequantise", *operands, **{**layout, "group_size": 16}, dtype=DType.f32)
    with pytest.raises(TypeMismatchError, match="takes scales and biases"):
        g.emit("dequantise", *operands[:2], **layout, dtype=DType.f32)
    with pytest.raises(TypeMismatchError, match=r"cannot multiply f32\[2,64\]"):
        g.emit("quantised_matmul", g.input(2, 64)[0], *operands, **layout, transpose=True)
