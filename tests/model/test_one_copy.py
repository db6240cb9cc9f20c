"""An MLX module keeps no widened or joined copy of its weights, and counts what it keeps."""

import pickle
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from mlx.utils import tree_flatten

import mlx_kiln as kiln
from tests.frontends.mlx.modules import assert_same, held_bytes, normal, seeded
from tests.frontends.pytorch.modules import Applying
from tests.support import assert_close, without_a_gpu

WIDTH = 256


class Projections(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.gain, self.combine = mx.ones(WIDTH), combine

    def __call__(self, x):
        return self.combine(self, x)


SPELLINGS = {
    "in turn": lambda m, x: m.b(nn.silu(m.a(x))),
    "side by side": lambda m, x: m.a(x) * m.b(x),
    "scaled": lambda m, x: m.gain * m.a(x) + 0.5 * m.b(x),
    "stored by inputs": lambda m, x: nn.relu(x @ m.a.weight) @ m.b.weight,
    "joined by the module": lambda m, x: x @ mx.concatenate([m.a.weight, m.b.weight]).T,
    "merged by the module": lambda m, x: nn.relu(x @ (m.a.weight + 2 * m.b.weight).T),
}


def size_of(module):
    return sum(x.nbytes for _, x in tree_flatten(module.parameters()))


def added_bytes(module, x, **options):
    """The model, and the memory that it holds after a call which has matched MLX's."""
    mx.eval(expected := module(x), x)
    before, compiled = held_bytes(), kiln.compile(module, **options)
    assert_same(compiled(x), expected, 2e-5 if x.dtype == mx.float32 and not options else 5e-3)
    return compiled, held_bytes() - before


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_linear_layers(name, dtype):
    module = seeded(Projections(SPELLINGS[name]))
    module.set_dtype(dtype)
    compiled, added = added_bytes(module, x := normal(2, WIDTH))
    assert added < size_of(module) / 10
    for target in ("metal", "cuda"):
        for rows in (2, 4096):
            plan = kiln.compile(module, target=target).plan(mx.zeros((rows, WIDTH)))
            assert plan.weight_bytes == pytest.approx(size_of(module), rel=0.02)
    module.a.weight = -module.a.weight
    assert_same(compiled(x), module(x))


def test_a_half_filter_under_a_float32_input():
    module = seeded(nn.Conv2d(64, 64, 3, stride=2))
    module.set_dtype(mx.bfloat16)
    assert added_bytes(module, normal(1, 5, 5, 64))[1] < size_of(module) / 10


def test_a_copy_that_is_kept_counts_with_its_original_in_the_peak_and_the_limit():
    module, x = seeded(Projections(SPELLINGS["in turn"])), normal(2, WIDTH)
    compiled, added = added_bytes(module, x, precision="float16")
    assert compiled.plan().weight_bytes == pytest.approx(size_of(module) + added, rel=0.02)
    assert added == pytest.approx(size_of(module) / 2, rel=0.1)
    with pytest.raises(kiln.InputError, match="too small"):
        kiln.compile(module, precision="float16", memory_limit=size_of(module))(x)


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
