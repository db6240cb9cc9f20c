"""Rewrites keep what NaN, infinity and zero do, and gradients at singular points are PyTorch's."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

import mlx_kiln as kiln
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir.types import to_mlx
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from tests.models.test_spellings import Formula, checked_steps
from tests.passes.test_precision import exported
from tests.passes.test_random_graphs import RandomGraph, examples
from tests.support import as_float64, assert_close, interpreted

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


@examples(300)
def test_normalising_keeps_which_results_are_finite(data):
    g = RandomGraph(data, 4)
    graph, (first, *others) = g.graph(*g.outputs), g.arrays.values()
    where = g.pick((0,) * first.ndim, (-1,) * first.ndim, 0)
    first[where] = g.pick(np.nan, np.inf, -np.inf, 0.0)
    inputs = [to_mlx(array) for array in (first, *others)]
    normalised = run_passes(NORMALISING, graph, Options().settings)
    pairs = zip(interpreted(normalised, inputs), interpreted(graph, inputs), strict=True)
    for result, expected in ([as_float64(x) for x in pair] for pair in pairs):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(result), finite)
        assert_close(np.append(result[finite], 1), np.append(expected[finite], 1), 1e-3)


@pytest.mark.parametrize("head", [8, 64])
@pytest.mark.parametrize("key", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
@pytest.mark.parametrize(
    "hidden", [torch.arange(12) > 8, torch.ones(12, 12).triu(1) > 0], ids=["padding", "causal"]
)
def test_a_hidden_key_has_no_effect(hidden, fill, key, head):
    def attend(q, k, v):
        return (q @ k.transpose(-1, -2)).masked_fill(hidden, fill).softmax(-1) @ v

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 12, head)
    k[0, 1, 10] = key
    assert "attention" in [step.op for step in checked_steps(Formula(attend), q.abs(), k, v)]


SINGULAR = {
    "normalize": lambda x: functional.normalize(x, dim=1, eps=0.01),
    "norm": lambda x: x.norm(dim=1, keepdim=True) * 3,
    "norm of cubes": lambda x: x.norm(3, dim=1),
    "deviation": lambda x: x.std(1),
    "fmod": lambda x: torch.fmod(x, 2),
    "abs and relu": lambda x: x.abs() + x.relu(),
    "square and leaky relu": lambda x: x**2 + functional.leaky_relu(x),
    "selu": functional.selu,
    "max": lambda x: torch.maximum(x, 3 * x.flip(1)),
    "min": lambda x: torch.minimum(torch.zeros(2), x),
    "max pool": lambda x: functional.max_pool1d(x[None], 2),
    "root of relu": lambda x: x.relu().sqrt(),
    "root of a choice": lambda x: torch.where(x > 1, x, 0).sqrt(),
    "polynomial": lambda x: x[..., None] ** torch.arange(3.0),
}


@pytest.mark.parametrize("formula", SINGULAR.values(), ids=SINGULAR)
def test_gradients_at_zero(formula):
    x = torch.tensor([[0.0, 0.0], [3.0, -4.5]], requires_grad=True)
    formula(x).sum().backward()
    model = kiln.compile(exported(Formula(formula), x.detach()))
    assert_close(mx.grad(lambda x: model(x).sum())(mx.array(x.detach().numpy())), x.grad, 1e-5)
