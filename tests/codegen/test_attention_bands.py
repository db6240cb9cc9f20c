"""Causal and sliding-window attention, which does no work on the keys that it hides."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests.codegen.test_attention import reference
from tests.support import EVERYTHING, ROUNDING, Sketch, assert_close

ATTRS = {"scale": 0.2, "masked_rows": "nan"}


def seen(queries, keys, causal=False, window=0):
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))


def flops(plan):
    return sum(step.flops for step in plan.steps)


@pytest.mark.parametrize("band", [{"causal": True}, {"window": 5}, {"causal": True, "window": 9}])
@pytest.mark.parametrize(
    ("variant", "limit", "dtype"),
    [
        ("fused", EVERYTHING, DType.f16),
        ("whole", EVERYTHING, DType.f32),
        ("chunked", 9000, DType.f32),
    ],
)
def test_each_variant_sees_the_band(variant, limit, dtype, band):
    g = Sketch(dtype)
    (q, q64), (k, k64), (v, v64) = g.input(2, 23, 4, 64), *(g.input(2, 31, 2, 64) for _ in "kv")
    y = g.emit("attention", q, k, v, scores=dtype, **ATTRS, **band)
    options = {"thresholds": {"attention.score_bytes": limit}, "prefer": {"attention": variant}}
    (y,), steps = g.run(y, **options)
    mask = np.where(seen(23, 31, **band), 0, -np.inf)
    assert_close(y, reference(q64, k64, v64, mask, 0.2), 4 * ROUNDING[dtype])
    assert [step.variant for step in steps if step.op == "attention"] == [variant]


@pytest.mark.parametrize("head", [128, 256])
@pytest.mark.parametrize(("band", "share"), [({"causal": True}, 0.6), ({"window": 512}, 0.05)])
def test_hidden_keys_cost_nothing_at_32768_tokens(head, band, share):
    def planned(**band):
        g = Sketch(DType.f16)
        x, _ = g.given(np.broadcast_to(np.float16(0), (1, 32768, 1, head)))
        y = g.emit("attention", x, x, x, scores=DType.f16, **ATTRS, **band)
        return kiln.compile(g.graph(y), "metal").plan()

    plan = planned(**band)
    assert flops(plan) <= share * flops(planned())
    assert plan.peak_bytes < 2**30


def with_one_hole(allowed):
    allowed[7, 2] = False
    return allowed


@pytest.mark.parametrize(
    ("allowed", "fill", "is_band"),
    [
        (seen(20, 24, causal=True), -np.inf, True),
        (seen(24, 24, causal=True, window=6), -np.inf, True),
        (seen(24, 24, window=6), np.finfo(np.float32).min, True),
        (seen(24, 24, causal=True), -1e9, False),
        (np.tri(20, 24, dtype=bool), -np.inf, False),
        (seen(24, 24, causal=True).T, -np.inf, False),
        (with_one_hole(seen(24, 24, causal=True)), -np.inf, False),
    ],
)
def test_a_constant_mask_is_a_band_only_if_it_is_exactly_one(allowed, fill, is_band):
    g, (queries, keys) = Sketch(), allowed.shape
    (q, q64), (k, k64), (v, v64) = (g.input(1, n, 2, 64) for n in (queries, keys, keys))
    mask = np.where(allowed, 0, fill)[None, None]
    y = g.emit("attention", q, k, v, g.constant(mask, DType.f32), scores=DType.f32, **ATTRS)
    model = kiln.compile(g.graph(y))
    assert_close(model(**g.arrays), reference(q64, k64, v64, mask, 0.2), 1e-5)
    whole = 2 * 2 * queries * keys * 128
    assert (flops(kiln.compile(g.graph(y), "metal").plan()) < whole) == is_band


@pytest.mark.parametrize("band", [{"mask": "causal"}, {"mask": "causal", "window_size": 40}])
def test_an_mlx_call_keeps_its_band(band):
    def attend(q, k, v, **band):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, **band)

    operands = list(mx.random.normal((3, 1, 2, 128, 64), key=mx.random.key(0)))
    assert_close(kiln.compile(attend)(*operands, **band), attend(*operands, **band), 1e-5)
    banded, whole = (kiln.compile(attend, "metal").plan(*operands, **x) for x in (band, {}))
    assert flops(banded) < 0.55 * flops(whole)


@pytest.mark.parametrize(
    ("allows", "share"),
    [
        (lambda query, key: query >= key, 0.5),
        (lambda query, key: (query >= key) & (query < key + 512), 1 / 64),
        (lambda query, key: mx.abs(query - key) < 256, 1 / 64),
        (lambda query, key: query <= key, 1),
        (lambda query, key: query > key, 1),
        (lambda query, key: (query >= key) & ((query - key) % 7 != 3), 1),
        (lambda query, key: (query >= key) & ((query != 900) | (key != 5)), 1),
        (lambda query, key: query // 2 * 2 + query // 32767 >= key, 1),
    ],
)
def test_a_mask_that_is_too_large_to_fold_is_known_by_its_formula(allows, share):
    def attend(x):
        positions = mx.arange(32768)
        mask = allows(positions[:, None], positions[None])
        return mx.fast.scaled_dot_product_attention(x, x, x, scale=0.1, mask=mask)

    plan = kiln.compile(attend, "metal").plan(mx.zeros((1, 1, 32768, 64), mx.float16))
    work = sum(step.flops for step in plan.steps if step.op == "attention")
    assert work == pytest.approx(share * 4 * 64 * 32768**2, rel=0.02)


@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (9, 16), (16, 9), (1, 5)])
def test_pytorch_aligns_the_first_query_with_the_first_key(queries, keys):
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    class Attend(torch.nn.Module):
        forward = staticmethod(attend)

    torch.manual_seed(0)
    operands = [torch.randn(1, 2, n, 64) for n in (queries, keys, keys)]
    assert_close(kiln.compile(Attend())(*operands).numpy(), attend(*operands).numpy(), 1e-5)
