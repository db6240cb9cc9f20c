"""Rows that a mask hides wholly are mended in every layer, but only if it may have any."""

import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests.codegen.test_attention import reference
from tests.frontends.onnx import support as onnx_support
from tests.support import ROUNDING, Sketch, assert_close

TOKENS, LOWEST = 20, np.finfo(np.float32).min
CAUSAL = np.tri(TOKENS, dtype=bool).reshape(1, 1, TOKENS, TOKENS)
LEFT_PADDED = CAUSAL & (np.arange(TOKENS) >= 2)
"""The first two queries see no key."""


def passes_around_attention(g, mask, mask64):
    """Checks the values, and counts the steps as large as the queries."""
    (q, q64), (k, k64), (v, v64) = (g.input(1, TOKENS, 2, 64) for _ in "qkv")
    y = g.emit("attention", q, k, v, mask, scale=0.1, scores=g.dtype, masked_rows="zero")
    (result,), steps = g.run(y, prefer={"attention": "fused"})
    assert_close(result, np.nan_to_num(reference(q64, k64, v64, mask64, 0.1)), ROUNDING[g.dtype])
    return sum(step.op != "attention" and step.bytes_moved >= 2 * q.type.nbytes for step in steps)


def chosen(g, fill, dtype=DType.f32):
    visible, _ = g.given(LEFT_PADDED)
    mask = g.emit("where", visible, g.constant(0, dtype), g.constant(fill, dtype))
    return mask, np.where(LEFT_PADDED, 0, np.float64(fill))


@pytest.mark.filterwarnings("ignore:invalid value")
class TestPasses:
    @pytest.mark.parametrize("fill", [-np.inf, LOWEST])
    @pytest.mark.parametrize(("visible", "passes"), [(CAUSAL, 0), (LEFT_PADDED, 1)])
    def test_a_constant_mask(self, visible, fill, passes):
        g, mask64 = Sketch(DType.f16), np.where(visible, 0, np.float64(fill))
        assert passes_around_attention(g, g.constant(mask64, DType.f32), mask64) == passes

    @pytest.mark.parametrize(("fill", "passes"), [(-100, 0), (-np.inf, 1), (LOWEST, 1)])
    @pytest.mark.parametrize("has_bias", [False, True])
    def test_a_mask_chosen_from_constants(self, fill, has_bias, passes):
        g = Sketch(DType.f16)
        mask, mask64 = chosen(g, fill)
        if has_bias:
            bias, bias64 = g.weight(1, 2, TOKENS, TOKENS)
            mask, mask64 = g.emit("add", mask, g.cast(bias, DType.f32)), mask64 + bias64
        assert passes_around_attention(g, mask, mask64) == passes

    def test_two_finite_masks_may_add_up_to_infinity(self):
        g = Sketch(DType.f16)
        (first, _), (second, _) = chosen(g, LOWEST), chosen(g, LOWEST)
        mask64 = np.where(LEFT_PADDED, 0, -np.inf)
        assert passes_around_attention(g, g.emit("add", first, second), mask64) == 2

    def test_a_cast_may_make_a_mask_infinite(self):
        g = Sketch(DType.f16)
        mask, mask64 = g.cast(chosen(g, -1e6)[0], DType.f16), np.where(LEFT_PADDED, 0, -np.inf)
        assert passes_around_attention(g, mask, mask64) == 2

    def test_so_may_a_cast_that_rounds_up(self):
        g = Sketch(DType.f16)
        mask = g.cast(g.cast(chosen(g, -65504, DType.f16)[0], DType.bf16), DType.f16)
        assert passes_around_attention(g, mask, np.where(LEFT_PADDED, 0, -np.inf)) == 2

    @pytest.mark.parametrize(("dtype", "passes"), [(DType.f16, 2), (DType.f32, 1)])
    def test_nothing_is_known_of_an_input(self, dtype, passes):
        g, added = Sketch(dtype), np.where(LEFT_PADDED, 0, LOWEST).astype(np.float32)
        added[0, 0, 0] = -np.inf
        assert passes_around_attention(g, *g.given(added)) == passes


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_a_new_weight_may_hide_a_row(fill):
    g, random = onnx_support.Sketch(23), np.random.default_rng(0)
    x, bias = (random.normal(size=(1, 2, TOKENS, n)).astype("f4") for n in (64, TOKENS))
    g.op("Attention", *[g.input(x)] * 3, bias, scale=0.1)
    model = kiln.compile(g.model())
    model._runner.setup.experience.pinned["attention"] = "fused"
    model(x)
    bias[0, 1, 3] = fill
    by_token = x.astype(np.float64).swapaxes(1, 2)
    expected = np.nan_to_num(reference(*[by_token] * 3, bias.astype(np.float64), 0.1))
    assert_close(model.update({"w0": bias})(x), expected.swapaxes(1, 2), 1e-5)
