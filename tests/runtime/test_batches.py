"""Replayed batches. Stock products stand in for kernels, which `host` cannot run under a trace."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.runtime import executor, targets
from tests import support
from tests.support import SAME, Sketch, assert_close

LAYERS = 14
HALF_SCORES = {"scores": DType.f16, "masked_rows": "nan"}


@pytest.fixture
def called(monkeypatch):
    """The op of each stock function that Python calls, with replay on."""
    ops = []

    def noting(node):
        return lambda *operands: ops.append(node.op) or stock_function(node)(*operands)

    monkeypatch.setattr(executor, "stock_function", noting)
    monkeypatch.setattr(targets, "replays", lambda target: True)
    return ops


def layers(seed=0, activated=False):
    """A model whose outputs are its third layer and its last, and the same in float64."""
    g = Sketch(seed=seed)
    values, weights = [g.input(1, 5, 4, 4)[0]], []
    for _ in range(LAYERS):
        weight, weight64 = g.weight(4, 3, 3, 4, deviation=0.2)
        y = g.conv(values[-1], weight, **SAME)
        values.append(g.emit("silu", y) if activated else y)
        weights.append(weight64)

    def reference(x):
        for count, weight in enumerate(weights, 1):
            x = support.conv(x, weight, **SAME)
            x = support.silu(x) if activated else x
            if count in (3, LAYERS):
                yield x

    thresholds = {"memory.window_bytes": support.EVERYTHING}
    graph = g.graph(values[3], values[-1])
    return kiln.compile(graph, kernels="stock", thresholds=thresholds), reference


def check(model, reference, seed):
    x = np.random.default_rng(seed).normal(size=(1, 5, 4, 4)).astype(np.float32)
    for result, expected in zip(model(x), reference(x.astype(np.float64)), strict=True):
        assert_close(result, expected, 1e-5)


def test_a_later_call_takes_new_inputs_with_no_python_between_its_ops(called):
    model, reference = layers()
    check(model, reference, seed=1)
    check(model, reference, seed=2)
    assert called == ["conv"] * LAYERS


def test_ops_that_mlx_would_fuse_are_not_replayed(called):
    model, reference = layers(activated=True)
    check(model, reference, seed=1)
    check(model, reference, seed=2)
    assert called.count("silu") == 2 * LAYERS


def test_products_are_replayed_in_a_batch_that_also_has_such_an_op(called):
    g = Sketch()
    y, expected = g.input(3, 4)
    for layer in range(LAYERS):
        weight, weight64 = g.weight(4, 4, deviation=0.5)
        y, expected = g.emit("matmul", y, weight), expected @ weight64
        if layer % 2:
            y, expected = g.emit("tanh", y), np.tanh(expected)
    thresholds = {"memory.window_bytes": support.EVERYTHING}
    model = kiln.compile(g.graph(y), kernels="stock", thresholds=thresholds, disable=["simplify"])
    model(**g.arrays)
    called.clear()
    assert_close(model(**g.arrays), expected, 1e-5)
    assert called.count("tanh") == LAYERS // 2 > called.count("matmul")


@pytest.mark.parametrize(
    ("masked", "variant", "calls"), [(False, "stock", 0), (True, "stock", 2), (True, "fused", 0)]
)
def test_attention_is_replayed_unless_it_tames_its_own_mask(called, masked, variant, calls):
    g = Sketch(DType.f16)
    (y, expected), (mask, mask64) = g.input(1, 40, 2, 64), g.weight(1, 1, 40, 40)
    for _ in range(2):
        y = g.emit("attention", y, y, y, *[mask][:masked], scale=0.1, **HALF_SCORES)
        scores = 0.1 * np.einsum("bqhd,bkhd->bhqk", expected, expected) + masked * mask64
        weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        expected = np.einsum("bhqk,bkhd->bqhd", weights, expected)
    thresholds = {"memory.window_bytes": support.EVERYTHING}
    model = kiln.compile(g.graph(y), kernels="stock", thresholds=thresholds)
    model._runner.setup.experience.pinned["attention"] = variant
    model(**g.arrays)
    called.clear()
    assert_close(model(**g.arrays), expected, 1e-2)
    assert called.count("attention") == calls


def test_a_model_never_replays_one_that_another_thread_has_dropped(called):
    with ThreadPoolExecutor(1) as thread:
        for seed in range(4):
            thread.submit(check, *layers(seed), seed).result()


def test_a_replayed_model_runs_under_the_callers_transforms(called):
    model, reference = layers()
    check(model, reference, seed=1)
    x = np.random.default_rng(3).normal(size=(1, 5, 4, 4))
    _, expected = reference(x)
    x = mx.array(x)
    with targets.running_on(targets.available()[0]):
        assert_close(mx.compile(lambda x: model(x)[1])(x), expected, 1e-5)
    gradient = mx.grad(lambda x: model(x)[1].sum())(x)
    assert_close((gradient * x).sum(), expected.sum(), 1e-3)  # since the model is linear
