"""The segments of one call share its memory limit."""

import pickle
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch

import mlx_kiln as kiln
from tests.frontends.mlx.modules import assert_same, checked, normal, seeded
from tests.frontends.pytorch.modules import Applying
from tests.support import assert_close, without_a_gpu


def blocks_in_mlx(width):
    layers = [seeded(nn.Conv2d(width, width, 3, padding=1), seed) for seed in range(3)]

    def function(x):
        for layer in layers:
            mx.eval(x := mx.tanh(layer(nn.silu(layer(x)))))
        return x

    return function, normal(1, 48, 32, width)


def blocks_in_pytorch(width):
    layers = torch.nn.ModuleList(torch.nn.Conv2d(width, width, 3, padding=1) for _ in range(3))

    def function(own, x):
        for layer in own.layers:
            x = (layer(layer(x).sigmoid()).abs() + 1).lgamma()  # which PyTorch runs
        return x

    return Applying(function, layers=layers.requires_grad_(False)), torch.randn(1, width, 48, 32)


@without_a_gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("blocks", [blocks_in_mlx, blocks_in_pytorch])
@pytest.mark.parametrize("is_planned_first", [True, False])
def test_a_limit_counts_the_weights_of_every_segment(blocks, is_planned_first):
    source, x = blocks(32)
    free = kiln.compile(source, memory_limit="1GiB").plan(x)
    assert free.weight_bytes >= 3 * 32 * 32 * 9 * 4
    limited = kiln.compile(source, memory_limit=(limit := free.peak_bytes - 1))
    assert not is_planned_first or limited.plan(x).peak_bytes <= limit
    assert_close(limited(x), source(x), 1e-4)
    assert limited.plan().stages == 3 and limited.plan().peak_bytes <= limit


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_smallest_limit_that_plan_names_has_room_for_every_segments_weights():
    function, x = blocks_in_mlx(32)
    with pytest.raises(kiln.InputError) as refusal:
        kiln.compile(function, memory_limit=1).plan(x)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert kiln.compile(function, memory_limit=least).plan(x).peak_bytes <= least
    with pytest.raises(kiln.InputError, match="too small"):
        kiln.compile(function, memory_limit=least - 2 * 32 * 32 * 9 * 4)(x)


@without_a_gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_segments_share_the_limit_after_an_update():
    class Blocks(nn.Sequential):
        def __call__(self, x):
            for layer in self.layers:
                mx.eval(x := mx.tanh(layer(nn.silu(layer(x)))))
            return x

    module = seeded(Blocks(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))))
    x = normal(1, 48, 32, 32)
    limit = kiln.compile(module, memory_limit="1GiB").plan(x).peak_bytes - 1
    (model := kiln.compile(module, memory_limit=limit))(x)
    model.update({f"layers.{n}.weight": -layer.weight for n, layer in enumerate(module.layers)})
    assert_close(model(x), module(x), 1e-4)
    assert model.plan().peak_bytes <= limit


def test_under_a_limit_a_loop_over_held_arrays_needs_no_plan_for_each(counts):
    layer, shifts = seeded(nn.Linear(64, 64)), [normal(64, 64, seed=n) for n in range(6)]

    def loop(x):
        for shift in shifts:
            mx.eval(x := mx.tanh(layer(x + shift)))
        return x

    checked(loop, normal(64, 64), memory_limit="1GiB", kernels="stock")
    assert len(counts.plans) == 2


def test_plan_names_the_smallest_limit_for_all_segments():
    def growing(x):
        mx.eval(x := mx.tanh(x @ x.T))
        return mx.tanh(x @ mx.tile(x, (1, 8)))

    x = normal(128, 128) / 12
    with pytest.raises(kiln.InputError) as refusal:
        kiln.compile(growing, memory_limit=1).plan(x)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert_same(kiln.compile(growing, memory_limit=least)(x), growing(x))
    with pytest.raises(kiln.InputError):
        kiln.compile(growing, memory_limit=least - 1)(x)
