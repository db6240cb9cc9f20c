"""An MLX module keeps no widened or joined copy of its weights, and counts what it keeps."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlx_kiln as kiln
from tests.frontends.mlx.modules import assert_same, held_bytes, normal, seeded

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
