import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import ROUNDING, Sketch, as_float64, assert_close

erf = np.vectorize(math.erf)
UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": support.silu,
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "is_nan": np.isnan,
}
BINARY = {
    "sub": np.subtract,
    "div": np.divide,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
}
AWKWARD = [0, 0.5, 1.5, 2.5, 1e-6, 0.49, 2, 3, 20, 60, 80, np.inf, np.nan]


@pytest.mark.parametrize("op", [*UNARY, *BINARY])
def test_formula_element_by_element(op):
    g = Sketch()
    values = np.concatenate([AWKWARD, np.negative(AWKWARD), g.draw(38, deviation=2)]).astype("f4")
    if op in UNARY:
        operands = [g.given(values)]
    else:
        operands = [g.given(values[:, None].clip(-8, 8)), g.given(values.clip(-8, 8))]
    (y,), steps = g.run(g.emit(op, *(node for node, _ in operands)))
    with np.errstate(all="ignore"):
        expected = (UNARY | BINARY)[op](*(value for _, value in operands)).astype("f4")
    np.testing.assert_allclose(y, expected, rtol=3e-6, atol=4e-7 if "gelu" in op else 1e-8)
    assert [step.kind for step in steps] == ["generated"]


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.bf16], ids=str)
def test_chain_with_broadcasts_small_operands_and_a_choice(dtype):
    g = Sketch(dtype)
    (x, x64), (row, row64) = g.input(3, 5, 24), g.input(5, 1)
    (one, one64), (column, column64) = g.input(), g.input(3, 1, 24)
    y = g.emit("where", g.emit("less", x, column), g.emit("mul", x, row), g.emit("add", x, one))
    (y,), steps = g.run(y)
    assert_close(y, np.where(x64 < column64, x64 * row64, x64 + one64), ROUNDING[dtype])
    assert len(steps) == 1


def test_a_comparison_sees_rounded_values():
    g = Sketch(DType.f16)
    x, _ = g.given(np.full(8, 2048, np.float16))
    (y,), _ = g.run(g.emit("equal", g.emit("add", x, g.scalar(0.5, x)), x))
    assert y.all()


@pytest.mark.parametrize(("bends", "expected"), [(True, -0.25), (False, 1)])
def test_only_a_choice_that_can_jump_rounds_every_op(bends, expected):
    g = Sketch(DType.f16)
    x, _ = g.given(np.full(8, 2048, np.float16))
    lost = g.emit("sub", x, g.emit("add", x, g.scalar(0.5, x)))  # zero, if the sum is rounded
    below = g.emit("mul", lost, g.scalar(0.5, x))
    y = g.emit(
        "where", g.emit("less", lost, g.scalar(0, x)), below, lost if bends else g.scalar(1, x)
    )
    (y,), _ = g.run(y)
    assert (y == expected).all()


def test_an_upsample_of_a_reversed_strided_view_is_one_kernel():
    g = Sketch()
    x, x64 = g.input(2, 7, 6, 8)
    view = g.transpose(g.slice(g.slice(x, 1, 6, 3, -2), 3, 4, 4), (0, 2, 1, 3))
    (y,), steps = g.run(g.emit("upsample", view, factors=(1, 2, 3, 1)), kernels="auto")
    expected = x64[:, 6:1:-2, :, 4:].transpose(0, 2, 1, 3).repeat(2, 1).repeat(3, 2)
    np.testing.assert_array_equal(y, expected)
    assert [step.launches for step in steps] == [1]


def test_rotary_embedding_is_one_kernel():
    g = Sketch(DType.bf16)
    (packed, packed64), (cos, cos64), (sin, sin64) = (
        g.input(6, 3, 2, 72),
        g.input(6, 1, 72),
        g.input(6, 1, 72),
    )
    q, q64 = g.cast(g.reshape(g.slice(packed, 1, 1, 1), (6, 2, 72)), DType.f32), packed64[:, 1]
    turned = g.emit("concat", g.emit("neg", g.slice(q, 2, 36, 36)), g.slice(q, 2, 0, 36), axis=2)
    terms = (g.emit("mul", x, g.cast(by, DType.f32)) for x, by in ((q, cos), (turned, sin)))
    (y,), steps = g.run(g.cast(g.emit("add", *terms), DType.bf16))
    expected = q64 * cos64 + np.concatenate([-q64[..., 36:], q64[..., :36]], -1) * sin64
    assert_close(y, expected, ROUNDING[DType.bf16])
    assert len(steps) == 1


@pytest.mark.parametrize(("is_returned", "launches"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("dtype", [DType.f32, DType.f16])
def test_one_plus_a_scale_is_computed_where_it_is_broadcast(dtype, is_returned, launches):
    g = Sketch(dtype)
    (x, x64), (table, table64) = g.input(2, 7, 24), g.input(2, 48)
    scale, shift = (g.slice(table, 1, start, 24) for start in (0, 24))
    gain = g.emit("add", scale, g.scalar(1, scale))
    y = g.emit("mul", x, g.reshape(gain, (2, 1, 24)))
    y = g.emit("add", y, g.reshape(shift, (2, 1, 24)))
    (y, *_), steps = g.run(y, *[gain][:is_returned])
    assert_close(y, x64 * (1 + table64[:, None, :24]) + table64[:, None, 24:], ROUNDING[dtype])
    assert sum(step.launches for step in steps) == launches


def test_more_operands_than_metal_has_buffers():
    g = Sketch()
    total, expected = g.input(16)
    for _ in range(40):
        x, x64 = g.input(16)
        total, expected = g.emit("add", total, x), expected + x64
    (y,), steps = g.run(total)
    assert_close(y, expected, 1e-5)
    assert len(steps) == 2


def test_an_input_that_starts_off_a_vector_boundary():
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(1, 4, 4, 8), g.weight(8, 1, 1, 8)
    model = kiln.compile(g.graph(g.emit("silu", x), g.conv(x, w)), kernels="generated")
    view = mx.array(np.insert(g.arrays["x0"].ravel(), 0, 0))[1:].reshape(x.shape)
    first, second = map(as_float64, model(view))
    assert_close(first, support.silu(x64), 1e-3)
    assert_close(second, support.conv(x64, w64), 1e-3)


@pytest.mark.parametrize("reader", ["exp", "softmax", "conv", "two"])
def test_chains_store_straight_into_their_concat(reader):
    g = Sketch()
    (a, a64), (b, b64), (w, w64) = g.input(1, 5, 6, 8), g.input(1, 5, 6, 16), g.weight(8, 3, 3, 24)
    joined = g.emit("concat", g.emit("tanh", g.emit("neg", a)), g.emit("abs", b), axis=3)
    value = np.concatenate([np.tanh(-a64), np.abs(b64)], 3)
    shares = np.exp(value) / np.exp(value).sum(-1, keepdims=True)
    outputs, expected, launches = {
        "exp": lambda: ([g.emit("exp", joined)], np.exp(value), 1),
        "softmax": lambda: ([g.emit("softmax", joined)], shares, 1),
        "conv": lambda: ([g.conv(joined, w)], support.conv(value, w64), 2),
        "two": lambda: ([g.emit("exp", joined), joined], np.exp(value), 1),
    }[reader]()
    results, steps = g.run(*outputs, prefer={"conv": "implicit_gemm"})
    assert_close(results[0], expected, 1e-5)
    assert len(steps) == launches
