import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests.runtime.networks import measured
from tests.support import EVERYTHING, ROUNDING, Sketch, assert_close, gradient_of_squares


def reference(q, k, v, mask, scale):
    k, v = (x.repeat(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * scale + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("masked_rows", ["nan", "zero"])
@pytest.mark.parametrize(
    ("head", "limit", "variant", "dtype"),
    [
        (160, EVERYTHING, "whole", DType.f32),
        (160, 2000, "chunked", DType.f32),
        (160, 0, "chunked", DType.f16),
        (64, EVERYTHING, "fused", DType.f16),
        (36, EVERYTHING, "fused", DType.f32),
    ],
)
def test_grouped_heads_and_a_fully_masked_row(head, limit, variant, dtype, masked_rows):
    g = Sketch(dtype)
    (q, q64), (k, k64), (v, v64) = g.input(2, 11, 4, head), *(g.input(2, 16, 2, head) for _ in "kv")
    added = g.draw((2, 1, 11, 16))
    added[0, 0, 3] = added[1, 0, :, 10:] = -np.inf
    mask, mask64 = g.given(added)
    attrs = {"scale": head**-0.5, "scores": dtype, "masked_rows": masked_rows}
    y = g.emit("attention", q, k, v, mask, **attrs)
    prefer = {"attention": "fused"} if variant == "fused" else {}  # it may not pay at this size
    (y,), steps = g.run(y, thresholds={"attention.score_bytes": limit}, prefer=prefer)
    expected = reference(q64, k64, v64, mask64, attrs["scale"])
    assert_close(
        y, np.nan_to_num(expected) if masked_rows == "zero" else expected, 4 * ROUNDING[dtype]
    )
    assert [step.variant for step in steps if step.op == "attention"] == [variant]


@pytest.mark.parametrize("head", [64, 160])
def test_mixed_precision_scores_may_exceed_half(head):
    g = Sketch()
    operands = [
        g.given(g.draw((1, 16, 1, head), deviation=200).astype("f2").astype("f4")) for _ in "qkv"
    ]
    attrs = {"scale": 1.0, "scores": DType.f32, "masked_rows": "nan"}
    (y,), _ = g.run(g.emit("attention", *(x for x, _ in operands), **attrs), precision="mixed")
    assert_close(y, reference(*(x for _, x in operands), 0, 1), 1e-3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "dtype", "masked_rows"),
    [
        (49, 49, 32, 32, DType.f16, "nan"),
        (97, 35, 16, 16, DType.bf16, "zero"),
        (17, 70, 6, 10, DType.f32, "zero"),
        (530, 5, 5, 3, DType.f32, "nan"),
        (37, 45, 160, 160, DType.f16, "zero"),
        (16, 21, 256, 256, DType.bf16, "nan"),
        (70, 9, 136, 64, DType.f32, "zero"),
    ],
)
def test_small_windows(queries, keys, depth, width, dtype, masked_rows):
    g = Sketch(dtype)
    (q, q64), (k, k64) = g.input(2, queries, 4, depth), g.input(2, keys, 2, depth)
    values, added = g.draw((2, keys, 2, width)), g.draw((2, 1, queries, keys))
    values[0, -1, 1, 0], g.arrays["x0"][1, 5, 2, 1], q64[1, 5, 2, 1] = np.inf, np.nan, np.nan
    added[1, 0, 3] = added[1, 0, :, :4] = -np.inf
    (v, v64), (mask, mask64) = g.given(values), g.given(added)
    y = g.emit("attention", q, k, v, mask, scale=0.3, scores=dtype, masked_rows=masked_rows)
    (result,), (step,) = g.run(y, prefer={"attention": "windows"} if depth > 32 else {})
    expected = reference(q64, k64, v64, mask64, 0.3)
    expected[1, 3] = 0 if masked_rows == "zero" else np.nan
    assert_close(result, expected, ROUNDING[dtype])
    assert step.variant == "windows"


def shifted_windows(dtype):
    """Two images of three windows, with a bias for each head and a mask for each window."""
    g = Sketch(dtype)
    qkv, qkv64 = g.input(6, 49, 3, 2, 16)
    (bias, bias64), (shift, shift64) = g.weight(1, 2, 49, 49), g.input(3, 1, 49, 49)
    q, k, v = (g.reshape(g.slice(qkv, 2, i, 1), (6, 49, 2, 16)) for i in range(3))
    tiled = g.reshape(g.emit("broadcast", shift, shape=(2, 3, 2, 49, 49)), (6, 2, 49, 49))
    attrs = {"scale": 0.25, "scores": dtype, "masked_rows": "nan"}
    y = g.reshape(g.emit("attention", q, k, v, g.emit("add", bias, tiled), **attrs), (6, 49, 32))
    mask64 = bias64 + np.tile(shift64, (2, 1, 1, 1))
    return g, y, reference(*np.moveaxis(qkv64, 2, 0), mask64, 0.25).reshape(y.shape)


def test_a_bias_and_a_shift_mask_are_read_where_they_lie(untried):
    g, y, expected = shifted_windows(DType.f16)
    (result,), (step,) = g.run(y, kernels="auto")
    assert_close(result, expected, ROUNDING[DType.f16])
    assert (step.variant, list(untried.values())) == ("windows", [b""])
    assert step.launches == 2  # the shift mask is an input, so it is transposed at each call


@pytest.mark.parametrize(("kinds", "is_shared"), [(3, True), (80, False)])
def test_windows_with_equal_masks_share_one(untried, kinds, is_shared):
    g = Sketch()
    x, x64 = g.input(128, 96, 1, 4)
    order = g.random.permutation(128) % kinds
    masks = np.where(g.draw((kinds, 1, 96, 96)) > 0.5, -100.0, 0.0)[order]
    bias, bias64 = g.weight(1, 1, 96, 96)
    mask = g.emit("add", g.emit("broadcast", bias, shape=masks.shape), g.constant(masks, g.dtype))
    y = g.emit("attention", x, x, x, mask, scale=0.5, scores=g.dtype, masked_rows="nan")
    model = kiln.compile(g.graph(y))
    assert_close(model(**g.arrays), reference(x64, x64, x64, bias64 + masks, 0.5), 1e-5)
    assert (model.plan().weight_bytes < masks.size) == is_shared
    assert list(untried.values()) == [b""]


def test_the_peak_covers_making_a_mask_that_is_then_shared():
    g = Sketch()
    x, _ = g.input(128, 96, 1, 4)
    regions = g.constant(g.random.integers(3, size=(2, 1, 1, 96))[np.arange(128) % 2], g.dtype)
    mask = g.emit("neg", g.emit("abs", g.emit("sub", regions, g.move_axis(regions, 3, 2))))
    y = g.emit("attention", x, x, x, mask, scale=0.5, scores=g.dtype, masked_rows="nan")
    model = kiln.compile(g.graph(y))
    assert measured(model, g.arrays)[1] <= model.plan().peak_bytes
    assert model.plan().weight_bytes < mask.size


@pytest.mark.parametrize("target", ["metal", "cuda"])
@pytest.mark.parametrize(("first", "is_copied"), [(0, False), (4, True)])
def test_parts_of_one_product_are_charged_for_copies_only_if_misaligned(target, first, is_copied):
    g = Sketch(DType.f16)
    qkv = g.emit("matmul", g.input(2, 1024, 8)[0], g.input(8, first + 3 * 512)[0])
    parts = (g.reshape(g.slice(qkv, 2, first + 512 * i, 512), (2, 1024, 8, 64)) for i in range(3))
    y = g.emit("attention", *parts, scale=0.1, scores=DType.f16, masked_rows="nan")
    graph = g.graph(g.reshape(y, (2, 1024, 512)))
    plan = kiln.compile(graph, target, thresholds={"memory.workspace_bytes": 0}).plan()
    assert (plan.peak_bytes > 1.1 * (qkv.type.nbytes + y.type.nbytes)) == is_copied
    assert sum(step.launches for step in plan.steps) == 2 + is_copied


def test_small_windows_have_a_gradient():
    g, y, _ = shifted_windows(DType.f32)
    graph, (qkv, shift) = g.graph(y), map(mx.array, g.arrays.values())
    model = kiln.compile(graph)
    own = mx.grad(lambda x: mx.square(model(x, shift)).sum())(qkv)
    assert_close(own, gradient_of_squares(graph, qkv, shift), 1e-4)


def test_layers_share_the_work_on_their_mask():
    g = Sketch()
    (x, x64), added = g.input(2, 12, 2, 64, deviation=0.3), g.draw((2, 1, 12, 12))
    added[0, 0, 2], added[1, 0, :, 7:] = np.finfo(np.float32).min, -np.inf
    mask, mask64 = g.given(added)
    for _ in range(3):
        x = g.emit("attention", x, x, x, mask, scale=0.1, scores=DType.f32, masked_rows="nan")
        x64 = reference(x64, x64, x64, mask64, 0.1)
    (y,), steps = g.run(x, prefer={"attention": "fused"})
    assert_close(y, x64, 1e-5)
    assert [step.op for step in steps].count("reduce") == 1


@pytest.mark.parametrize(("dtype", "size"), [(DType.f32, 1), (DType.f16, 1), (DType.f16, 2048)])
def test_a_scale_for_each_head_still_leaves_attention(dtype, size):
    """The largest queries would overflow float16 if they took the whole scale."""
    g = Sketch(dtype)
    (q, q64), (v, v64) = g.input(2, 3, 20, 8, deviation=size), g.input(2, 3, 20, 8)
    (k, k64), (bias, bias64) = g.input(2, 3, 8, 20, deviation=0.02 / size), g.weight(3, 20, 20)
    by_head = np.array([40, -8, 0.5]).reshape(3, 1, 1)
    scores = g.emit("mul", g.emit("matmul", q, k), g.constant(by_head, dtype))
    y = g.emit("matmul", g.emit("softmax", g.emit("add", scores, bias)), v)
    (result,), steps = g.run(y)
    weights = np.exp(q64 @ k64 * by_head + bias64)
    assert_close(result, weights / weights.sum(-1, keepdims=True) @ v64, ROUNDING[dtype])
    assert [step.variant for step in steps if step.op in ("attention", "matmul")] == ["windows"]


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16], ids=str)
@pytest.mark.parametrize(("variant", "head"), [("windows", 16), ("whole", 16), ("fused", 64)])
def test_a_half_mask_swamps_the_scores_of_a_row_that_it_hides(variant, head, dtype):
    """As in PyTorch, where adding a score or a bias to such a mask changes nothing."""
    g = Sketch(dtype)
    (q, q64), (k, k64), (v, v64) = (g.input(2, 20, 2, head) for _ in "qkv")
    hiding = np.zeros((2, 1, 20, 20), dtype.numpy)
    hiding[0, 0, 3] = hiding[1, 0, :, 12:] = -65504 if dtype is DType.f16 else -9984
    (mask, mask64), (bias, bias64) = g.given(hiding), g.weight(1, 2, 20, 20)
    attrs = {"scale": 0.1, "scores": dtype, "masked_rows": "nan"}
    y = g.emit("attention", q, k, v, g.emit("add", bias, mask), **attrs)
    (result,), steps = g.run(y, kernels="auto", prefer={"attention": variant})
    expected = reference(q64, k64, v64, mask64 + bias64, 0.1)
    expected[0, 3] = v64[0].mean(0)
    assert_close(result[0, 3], expected[0, 3], 2 * ROUNDING[dtype])
    assert_close(result, expected, 2 * ROUNDING[dtype])
    assert variant in [step.variant for step in steps if step.op == "attention"]


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_one_query_reads_its_keys_in_half_where_they_lie(target):
    g = Sketch(DType.f16)
    (q, q64), (k, k64), (v, v64) = g.input(1, 1, 4, 64), *(g.input(1, 9, 2, 64) for _ in "kv")
    y = g.emit("attention", q, k, v, scale=0.125, scores=DType.f32, masked_rows="nan")
    (step,) = kiln.compile(g.graph(y), target).plan().steps
    assert (step.ops, step.variant, step.launches) == (("attention",), "fused", 1)
    (result,), _ = g.run(y, kernels="auto")
    assert_close(result, reference(q64, k64, v64, 0, 0.125), ROUNDING[DType.f16])
