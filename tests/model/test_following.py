"""Wherever an app keeps its weights and settings, a change reaches the compiled function."""

import enum
import threading
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import onnx.parser
import pytest

import mlx_kiln as kiln
from mlx_kiln.runtime import digests
from tests.frontends.mlx.modules import assert_same, checked, normal
from tests.model import elsewhere
from tests.model.elsewhere import run
from tests.support import assert_close, without_a_gpu

X = normal(2, 4)
LORA = {"layers.0.lora_A.weight": normal(2, 4), "layers.0.lora_B.weight": normal(4, 2)}


def assert_follows(function, *changes):
    compiled, last = checked(function, X, kernels="stock"), function(X)
    for change in changes:
        change()
        assert_same(compiled(X), function(X))
        assert not mx.allclose(last, last := function(X))


def overwrite(array, how):
    view = np.asarray(array)
    view[...] = how(view)


@pytest.mark.parametrize("precision", ["source", "bfloat16"])
def test_writes_through_numpy_views(precision):
    mx.random.seed(0)
    conv, norm, linear = nn.Conv1d(4, 8, 3, padding=1), nn.LayerNorm(8), nn.Linear(8, 16)
    conv.bias, linear.weight, strided = normal(8), normal(8, 16).T, normal(12, 16).T
    mx.eval(conv, norm, linear, strided)

    def function(x):
        return linear(norm(conv(x[None]))) @ strided

    model, early_view = kiln.compile(function, precision=precision), np.asarray(linear.bias)
    writes = [lambda: early_view.fill(3), lambda: overwrite(norm.weight, lambda x: -x)]
    for array in (conv.weight, conv.bias, linear.weight, strided):
        writes.append(partial(overwrite, array, lambda x: x[::-1].copy()))
    for write in writes:
        mx.eval(before := model(X))
        write()
        assert_close(model(X), function(X), 1e-5 if precision == "source" else 5e-2)
        assert not mx.allclose(before, function(X), atol=0.5)


def test_writes_through_numpy_views_within_the_call():
    layer, staging = nn.Linear(256, 128), mx.zeros((2, 256))

    def function(x, values):
        np.asarray(x)[...] = values
        np.asarray(layer.weight)[0] = values[0]
        return layer(x)

    model = kiln.compile(function, kernels="stock")
    for seed in range(5):
        values = np.array(normal(2, 256, seed=seed))
        assert_close(model(staging, values), layer(mx.array(values)), 1e-5)


@without_a_gpu
def test_a_matrix_that_is_read_in_place_is_not_hashed(monkeypatch):
    layer, x, hashed = nn.Linear(256, 128), normal(2, 256), []
    model = checked(layer, x, kernels="stock")
    model(x)
    monkeypatch.setattr(digests, "_by_cpu", lambda x, f=digests._by_cpu: hashed.append(x) or f(x))
    overwrite(layer.weight, lambda x: -x)
    assert_same(model(x), layer(x))
    assert [x.shape for x in hashed] == [(128,)]


def test_weights_that_trade_places_or_stand_in_for_each_other():
    first, second = layers = nn.Linear(4, 4), nn.Linear(4, 4)

    def trade():
        first.weight, second.weight = second.weight, first.weight

    assert_follows(nn.Sequential(*layers), trade, lambda: setattr(second, "bias", first.bias))


def shift(layer):
    layer.bias += 1


@pytest.mark.parametrize("function", [lambda x: run(x), lambda x: elsewhere.run(x)])
def test_the_globals_of_another_file(function, monkeypatch):
    assert_follows(
        function,
        lambda: shift(elsewhere.network),
        lambda: monkeypatch.setattr(elsewhere, "gain", 3.0),
        lambda: monkeypatch.setattr(elsewhere, "network", nn.Linear(4, 4)),
    )


def test_class_attributes_and_a_python_modules(monkeypatch):
    class Base(nn.Module):
        shared = nn.Linear(4, 4)

    class Layer(Base):
        def __call__(self, x):
            return self.shared(x) * elsewhere.gain

    assert_follows(
        nn.Sequential(Layer()),
        lambda: shift(Base.shared),
        lambda: setattr(Base, "shared", nn.Linear(4, 4)),
        lambda: monkeypatch.setattr(elsewhere, "gain", 3.0),
    )


def test_slots_and_other_containers():
    @dataclass(slots=True)
    class Pipeline:
        layer: nn.Module
        gain: float
        sigmas: list
        recent: deque
        skipped: set

        def step(self, x):
            y = self.gain * self.layer(x) * self.sigmas[5] + self.recent[0]
            return y if self.skipped else -y

    app = Pipeline(nn.Linear(4, 4), 2.0, [0.5] * 1000, deque([normal(4)], 1), {1})
    assert_follows(
        app.step,
        lambda: shift(app.layer),
        lambda: setattr(app, "gain", 3.0),
        lambda: app.sigmas.__setitem__(5, 0.25),
        lambda: app.recent.append(mx.ones(4)),
        app.skipped.clear,
    )


def test_a_module_however_deep_it_lies():
    app = layer = nn.Linear(4, 4)
    for _ in range(6):
        app = SimpleNamespace(a=app)
    assert_follows(lambda x: app.a.a.a.a.a.a(x), lambda: shift(layer))


def test_a_compiled_part_that_gains_an_adapter_or_is_a_file():
    inner = kiln.compile(nn.Sequential(nn.Linear(4, 4)))
    assert_follows(lambda x: 2 * inner(x), lambda: inner.apply_lora(LORA), inner.remove_lora)
    text = "g (float[2,4] x) => (float[2,4] y) <float[4] w = {1,2,3,4}> {y = Mul(x, w)}"
    file = kiln.compile(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'))
    assert_follows(lambda x: 2 * file(x), lambda: file.update({"w": mx.ones(4)}))


def test_compiling_again_keeps_the_adapters():
    first = kiln.compile(module := nn.Sequential(nn.Linear(4, 4)))
    before, (down, up) = module(X), LORA.values()
    first.apply_lora(LORA)
    second = kiln.compile(first, kernels="stock")
    assert_same(second(X), before + X @ (up @ down).T)
    second.remove_lora()
    assert_same(first(X), before)


def test_an_update_from_a_thread_that_has_ended():
    compiled = checked(layer := nn.Linear(4, 4), X)
    thread = threading.Thread(target=lambda: compiled.update({"bias": 2 * mx.ones(4)}))
    thread.start(), thread.join()
    assert_same(compiled(X), X @ layer.weight.T + 2)


Size = enum.Enum("Size", "small large")


def test_static_values_are_those_of_the_call_also_in_a_file(tmp_path):
    layer, count = nn.Linear(4, 4), np.array([2])
    compiled = kiln.compile(lambda x, count, size: layer(x) * int(count[0]) + size.value)
    compiled(X, count, Size.large)
    count[0] = 5
    shift(layer)
    compiled.save(path := tmp_path / "model.kiln")
    for model in (compiled, kiln.compile(path)):
        assert_same(model(X, np.array([2]), Size.large), layer(X) * 2 + 2)
    assert f"{id(Size.large):#x}".encode() not in path.read_bytes()


def test_a_numpy_argument_reaches_the_function_as_it_is():
    def function(x, times):
        times -= times[0]
        return x * mx.array(times)

    assert_same(kiln.compile(function)(X, times := 2e9 + np.arange(4)), X * mx.arange(4))
    assert times.tolist() == [0, 1, 2, 3]


def test_results_that_are_other_objects():
    def function(x, is_cyclic):
        result = SimpleNamespace(y=2 * x)
        result.whole = result if is_cyclic else None
        return result

    assert_same(kiln.compile(function)(X, False).y, 2 * X)
    assert_same(kiln.compile(function)(X, True).y, 2 * X)
