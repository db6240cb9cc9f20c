import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import FUSED, ROUNDING, TWO_PASS, Sketch, assert_close

VARIANTS = pytest.mark.parametrize(
    ("thresholds", "variant", "launches"), [(FUSED, "fused", 1), (TWO_PASS, "two_pass", 3)]
)


def add_group_norm(g, x, x64, groups):
    (scale, scale64), (shift, shift64) = g.weight(x.shape[-1], mean=1), g.weight(x.shape[-1])
    y = g.emit("group_norm", x, scale, shift, groups=groups, eps=1e-6)
    return y, support.group_norm(x64, scale64, shift64, groups, 1e-6)


@VARIANTS
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 7, 9, 96), 32, DType.f32),
        ((1, 5, 13, 192), 32, DType.f16),
        ((3, 17, 3, 2, 64), 4, DType.bf16),
        ((1, 2100, 2), 1, DType.f32),
        ((2, 3, 259), 7, DType.f32),
        ((5, 16), 2, DType.f16),
        ((2, 1100, 16), 16, DType.f16),
        ((3, 9, 15, 12), 6, DType.f32),
        ((2, 3, 7, 24), 6, DType.bf16),
        ((2, 301, 6), 6, DType.f16),
    ],
    ids=str,
)
def test_group_norm_silu_cast_is_one_step(shape, groups, dtype, thresholds, variant, launches):
    g = Sketch(dtype)
    y, expected = add_group_norm(g, *g.input(*shape, mean=0.5), groups)
    y = g.cast(g.emit("silu", y), DType.f32)
    (y,), steps = g.run(y, thresholds=thresholds)
    assert_close(y, support.silu(expected), ROUNDING[dtype])
    assert [(step.kind, step.variant, step.launches) for step in steps] == [
        ("generated", variant, launches)
    ]


@VARIANTS
def test_half_values_whose_squares_overflow(thresholds, variant, launches):
    g = Sketch(DType.f16)
    signs = g.random.choice([-512, 512], (1, 40, 40, 32)).astype(np.float16)
    y, expected = add_group_norm(g, *g.given(signs), 4)
    (y,), _ = g.run(y, thresholds=thresholds)
    assert_close(y, expected, 1e-3)


@VARIANTS
def test_mean_far_above_the_deviation(thresholds, variant, launches):
    g = Sketch()
    y, expected = add_group_norm(g, *g.input(1, 160, 160, 32, mean=1000, deviation=0.1), 4)
    (y,), _ = g.run(y, thresholds=thresholds)
    assert_close(y, expected, 1e-3)


@VARIANTS
@pytest.mark.parametrize("groups", [4, 32])
def test_a_nan_spoils_its_own_group_only(groups, thresholds, variant, launches):
    g = Sketch()
    x = g.draw((1, 9, 9, 32))
    x[0, 4, 4, 9] = np.nan
    y, expected = add_group_norm(g, *g.given(x), groups)
    (y,), _ = g.run(y, thresholds=thresholds)
    assert_close(y, expected, 1e-5)


@VARIANTS
def test_prologue_concat_and_whole_tensor_epilogue(thresholds, variant, launches):
    g = Sketch(DType.f16)
    (a, a64), (b, b64) = g.input(2, 6, 7, 16), g.input(2, 6, 7, 8)
    (residual, residual64), (gate, gate64) = g.input(2, 6, 7, 24), g.input(2, 6, 7, 24)
    total = g.emit("add", g.emit("concat", a, b, axis=3), residual)
    total64 = np.concatenate([a64, b64], 3) + residual64
    y, expected = add_group_norm(g, total, total64, 4)
    (first, second), steps = g.run(g.emit("mul", y, gate), total, thresholds=thresholds)
    assert_close(first, expected * gate64, 2e-3)
    assert_close(second, total64, 1e-3)
    assert [step.launches for step in steps] == [launches]


def test_the_threshold_is_inclusive():
    g = Sketch()
    y, _ = add_group_norm(g, *g.input(1, 9, 9, 32), 4)
    for limit, variant in ((648, "fused"), (647, "two_pass")):
        _, (step,) = g.run(y, thresholds={"group_norm.fused_elements": limit})
        assert step.variant == variant
        assert str(limit) in step.reason


def test_wide_indices():
    g = Sketch()
    y, expected = add_group_norm(g, *g.input(2, 5, 6, 16), 4)
    (y,), _ = g.run(y, thresholds={"index.narrow_elements": 0, **TWO_PASS})
    assert_close(y, expected, 1e-5)


@pytest.mark.parametrize(("width", "dtype"), [(5, DType.f32), (96, DType.f16), (1152, DType.bf16)])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "l2_norm"])
def test_residual_and_row_norm_are_one_kernel(op, width, dtype):
    g = Sketch(dtype)
    (a, a64), (b, b64) = g.input(3, 11, width, mean=1), g.input(3, 11, width)
    (scale, scale64), (shift, shift64) = g.weight(width, mean=1), g.weight(width)
    affine, x = (scale, shift)[: 1 + (op == "layer_norm")], a64 + b64
    (y,), steps = g.run(g.emit(op, g.emit("add", a, b), *affine, eps=1e-6))
    expected = {
        "layer_norm": (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6),
        "rms_norm": x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6),
        "l2_norm": x / np.linalg.norm(x, axis=-1, keepdims=True),
    }[op]
    assert_close(y, expected * scale64 + shift64 * (op == "layer_norm"), ROUNDING[dtype])
    assert [step.launches for step in steps] == [1]


@pytest.mark.parametrize(("width", "dtype"), [(1, DType.f32), (77, DType.f32), (4104, DType.f16)])
def test_softmax_with_masked_and_huge_scores(width, dtype):
    g = Sketch(dtype)
    scores = g.draw((5, width), deviation=3)
    scores[0] += 1000
    scores[1, : width // 2] = scores[2] = -np.inf
    x, x64 = g.given(scores)
    (y,), steps = g.run(g.emit("softmax", x))
    with np.errstate(invalid="ignore"):
        weights = np.exp(x64 - x64.max(-1, keepdims=True))
    assert_close(y, weights / weights.sum(-1, keepdims=True), ROUNDING[dtype])
    assert [step.kind for step in steps] == ["generated"]


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_large_groups_of_one_channel_take_two_passes(target):
    def variant(side, groups, **options):
        g = Sketch(DType.f16)
        x, affine = g.input(1, side, side, side, 32)[0], g.weight(32)[0]
        graph = g.graph(g.emit("group_norm", x, affine, affine, groups=groups, eps=1e-5))
        return kiln.compile(graph, target, **options).plan().steps[0].variant

    assert (variant(32, 32), variant(8, 32), variant(8, 1)) == ("two_pass", "fused", "fused")
    assert variant(32, 32, thresholds={"group_norm.fused_elements": 32**3}) == "fused"


def gathered_vector(g, how, size):
    if how == "concat":
        (a, a64), (b, b64) = g.input(3), g.input(size - 3)
        return g.emit("concat", a, b, axis=0), np.concatenate([a64, b64])
    whole, whole64 = g.input(2 * size)
    start, step = (size, -1) if how == "reversed" else (1, 2)
    return g.slice(whole, 0, start, size, step), whole64[start::step][:size]


@pytest.mark.parametrize("how", ["concat", "reversed", "strided"])
@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (8, {"thresholds": FUSED}),
        (1, {"thresholds": FUSED}),
        (2, {"thresholds": TWO_PASS}),
        (2, {"numerics": "torch-arm64", "thresholds": {"group_norm.vector_positions": 0}}),
    ],
    ids=["narrow", "wide", "two passes", "bit-exact"],
)
def test_an_affine_that_is_gathered_from_inputs(how, groups, options):
    g = Sketch(DType.f16)
    (x, x64), (scale, scale64) = g.input(2, 16, 8), gathered_vector(g, how, 8)
    shift, shift64 = gathered_vector(g, how, 8)
    by_groups = g.emit("group_norm", x, scale, shift, groups=groups, eps=1e-5)
    results, _ = g.run(by_groups, g.emit("layer_norm", x, scale, shift, eps=1e-5), **options)
    assert_close(results[0], support.group_norm(x64, scale64, shift64, groups, 1e-5), 2e-3)
    by_rows = support.group_norm(x64.reshape(32, 8), scale64, shift64, 1, 1e-5)
    assert_close(results[1], by_rows.reshape(x.shape), 2e-3)
