"""Reductions over a row, with the ops around them, as one launch."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import ROUNDING, SAME, Sketch, assert_close


def rms(x, eps=1e-5):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def launching(model, *arguments):
    return [step for step in model.plan(*arguments).steps if step.launches]


def by_pairs(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = mx.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(x.shape)
    return (x.astype(mx.float32) * cos + turned.astype(mx.float32) * sin).astype(x.dtype)


def by_halves(x, cos, sin):
    first, second = mx.split(x, 2, -1)
    return (x * cos + mx.concatenate([-second, first], -1) * sin).astype(x.dtype)


def by_matrices(x, cos, sin):
    turns = mx.stack([cos, sin], -1).reshape(*cos.shape[:-1], -1, 2, 2)
    pairs = x.astype(mx.float32).reshape(*x.shape[:-1], -1, 1, 2)
    turned = turns[..., 0] * pairs[..., 0] + turns[..., 1] * pairs[..., 1]
    return turned.reshape(x.shape).astype(x.dtype)


def by_strides(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    turned = mx.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return turned.reshape(x.shape).astype(x.dtype)


@pytest.mark.parametrize("rotate", [by_pairs, by_halves, by_matrices, by_strides])
@pytest.mark.parametrize(("dtype", "heads_first"), [(mx.float16, False), (mx.float32, True)])
def test_norms_a_concat_and_any_rotation_are_one_launch(rotate, dtype, heads_first):
    def joined(text, image, gains, cos, sin):
        parts = [x.swapaxes(1, 2) if heads_first else x for x in (text, image)]
        normal = [mx.fast.rms_norm(x, gains[i], 1e-6) for i, x in enumerate(parts)]
        return rotate(mx.concatenate(normal, 1 + heads_first), cos, sin)

    mx.random.seed(0)
    table = (14, 32) if heads_first else (14, 1, 32)
    arrays = [mx.random.normal(x).astype(dtype) for x in ((2, 5, 3, 32), (2, 9, 3, 32), (2, 32))]
    arrays += [mx.random.normal(table) for _ in range(2)]
    model = kiln.compile(joined)
    expected = joined(*(x.astype(mx.float32) for x in arrays))
    assert_close(model(*arrays), expected, ROUNDING[DType.of(arrays[0])])
    steps = launching(model, *arrays)
    assert [(step.variant, step.launches) for step in steps] == [("whole_rows", 1)]


def test_queries_and_keys_share_their_launch():
    def attend(qkv, cos, sin):
        q, k = (by_pairs(mx.fast.rms_norm(qkv[:, :, i], None, 1e-6), cos, sin) for i in (0, 1))
        heads = (x.swapaxes(1, 2) for x in (q, k, qkv[:, :, 2]))
        return mx.fast.scaled_dot_product_attention(*heads, scale=0.1)

    mx.random.seed(0)
    arrays = [mx.random.normal(x) for x in ((1, 11, 3, 2, 64), (11, 1, 64), (11, 1, 64))]
    model = kiln.compile(attend)
    assert_close(model(*arrays), attend(*arrays), 1e-5)
    assert [step.op for step in launching(model, *arrays)] == ["rows", "attention"]


@pytest.mark.parametrize(
    ("how", "width"),
    [("sum", 24), ("mean", 1), ("max", 7), ("min", 600), ("prod", 6), ("sum", 9000)],
)
def test_any_reduction_shares_a_launch_with_its_neighbours(how, width):
    g = Sketch()
    (x, x64), (y, y64) = g.input(3, 5, width), g.input(3, 5, width)
    total = g.emit("reduce", g.emit("mul", x, y), how=how, axes=(2,))
    (result,), steps = g.run(g.emit("mul", x, total), kernels="auto")
    assert_close(result, x64 * getattr(np, how)(x64 * y64, -1, keepdims=True), 1e-5)
    assert sum(step.launches for step in steps) == 1


def test_rows_too_long_for_a_threadgroup_are_left_to_mlx():
    g = Sketch()
    x, _ = g.input(2, 64)
    y = g.emit("mul", x, g.emit("reduce", g.emit("exp", x), how="sum", axes=(1,)))
    for most, ops in ((64, ["rows"]), (63, ["exp", "reduce", "mul"])):
        model = kiln.compile(g.graph(y), "metal", thresholds={"rows.elements": most})
        assert [step.op for step in launching(model)] == ops


@pytest.mark.parametrize("norm", ["rms_norm", "l2_norm", "layer_norm"])
@pytest.mark.parametrize("variant", ["fused_winograd", "halo"])
def test_a_channel_norm_is_a_convolutions_prologue(monkeypatch, norm, variant):
    monkeypatch.setattr("mlx_kiln.compiler.choice.LARGE", 0)
    g = Sketch(DType.f16)
    (x, x64), (w, w64) = g.input(2, 7, 9, 24, mean=3), g.weight(16, 3, 3, 24)
    affine, values = zip(*(g.weight(24) for _ in range(1 + (norm == "layer_norm"))), strict=True)
    y = g.conv(g.emit("silu", g.emit(norm, x, *affine, eps=1e-5)), w, **SAME)
    (result,), steps = g.run(y, prefer={"conv": variant})
    normal = {
        "rms_norm": lambda: rms(x64) * values[0],
        "l2_norm": lambda: x64 / np.linalg.norm(x64, axis=-1, keepdims=True) * values[0],
        "layer_norm": lambda: rms(x64 - x64.mean(-1, keepdims=True)) * values[0] + values[1],
    }[norm]()
    assert_close(result, support.conv(support.silu(normal), w64, **SAME), 4e-3)
    assert [step.op for step in steps] == ["row_factors", "conv"]


def _norm(g, x, x64, draw):
    gain, gain64 = g.weight(x.shape[-1])
    return g.emit("rms_norm", x, gain, eps=1e-2), rms(x64, 1e-2) * gain64


def _softmax(g, x, x64, draw):
    return g.emit("softmax", x), np.exp(x64) / np.exp(x64).sum(-1, keepdims=True)


def _less_largest(g, x, x64, draw):
    top = g.emit("reduce", x, how="max", axes=(x.rank - 1,))
    return g.emit("sub", x, top), x64 - x64.max(-1, keepdims=True)


def _scaled(g, x, x64, draw):
    other, other64 = g.input(*(n if draw(st.booleans()) else 1 for n in x.shape))
    return g.emit("tanh", g.emit("mul", x, other)), np.tanh(x64 * other64)


def _joined(g, x, x64, draw):
    axis = draw(st.integers(0, x.rank - 1))
    other = _norm(g, *g.input(*x.shape), draw) if draw(st.booleans()) else (g.emit("neg", x), -x64)
    parts, values = zip(*draw(st.permutations([(x, x64), other])), strict=True)
    return g.emit("concat", *parts, axis=axis), np.concatenate(values, axis)


def _cut(g, x, x64, draw):
    axis, step = draw(st.integers(0, x.rank - 1)), draw(st.sampled_from([1, 2, -1]))
    start = x.shape[axis] - 1 if step < 0 else draw(st.integers(0, min(1, x.shape[axis] - 1)))
    places = np.arange(x.shape[axis])[start::step]
    return g.slice(x, axis, start, len(places), step), x64.take(places, axis)


def _transposed(g, x, x64, draw):
    perm = draw(st.permutations(range(x.rank)))
    return g.transpose(x, perm), x64.transpose(perm)


def _regrouped(g, x, x64, draw):
    last = draw(st.sampled_from([n for n in (2, 4, 8, 16) if x.size % n == 0] or [1]))
    shape = draw(st.sampled_from([(x.size // last, last), (1, x.size // last, 1, last)]))
    return g.reshape(x, shape), x64.reshape(shape)


@settings(max_examples=25 * settings().max_examples)
@given(st.data())
def test_whatever_is_merged_is_right(data):
    """Many of these moves mix rows, and must keep their neighbours apart."""
    g, draw = Sketch(), data.draw
    reductions, others = [_norm, _softmax, _less_largest], [_scaled, _joined, _cut]
    x, x64 = draw(st.sampled_from(reductions))(
        g, *g.input(2, 3, draw(st.sampled_from([8, 12]))), draw
    )
    moves = st.sampled_from([*reductions, *others, *others, _transposed, _regrouped])
    for move in (*draw(st.lists(moves, min_size=2, max_size=4)), _scaled):
        x, x64 = move(g, x, x64, draw)
    assert_close(g.run(x)[0][0], x64, 1e-4)
