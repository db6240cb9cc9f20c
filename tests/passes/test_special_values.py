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
from tests.support import Sketch, as_float64, assert_close, interpreted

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


MASKS = {
    "padding": torch.arange(20) > 14,
    "causal": torch.ones(20, 20).triu(1) > 0,
    "queries": torch.arange(20)[:, None] > 14,
}


@pytest.mark.parametrize("head", [8, 64])
@pytest.mark.parametrize(
    ("fill", "score"), [(-1e4, -1e4), (-1e4, -2e4), (-1e9, -1e10), (-1e30, -1e32)]
)
@pytest.mark.parametrize("mask", MASKS)
def test_a_finite_fill_competes_with_scores_as_low_as_itself(mask, fill, score, head):
    def attend(q, k, v):
        return (q @ k.transpose(-1, -2)).masked_fill(MASKS[mask], fill).softmax(-1) @ v

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 20, head).round()
    q[:, 0, :, 0], k[:, 0, :, 0] = 1, score
    steps = checked_steps(Formula(attend), q, k, v, tolerance=2e-3)
    assert "attention" in [step.op for step in steps]


@pytest.mark.parametrize("variant", ["fused", "stock", "whole"])
@pytest.mark.parametrize("score", [1, 1e5])
def test_only_small_scores_are_lost_in_a_row_to_which_a_mask_is_added(score, variant):
    g, added = Sketch(), np.full((1, 1, 12, 12), -1e9, np.float32)
    (q, q64), (k, k64), (v, v64) = (g.input(1, 12, 1, 64, deviation=x) for x in (score, 1, 1))
    attrs = {"scale": 0.125, "scores": g.dtype, "masked_rows": "nan"}
    y = g.emit("attention", q, k, v, g.given(added)[0], **attrs)
    (result,), _ = g.run(y, kernels="auto", prefer={"attention": variant})
    scores = torch.tensor(q64[0, :, 0] @ k64[0, :, 0].T / 8).float() + torch.tensor(added[0, 0])
    assert_close(result[0, :, 0], scores.softmax(-1).numpy() @ v64[0, :, 0], 1e-5)


@pytest.mark.parametrize("fill", [-np.inf, -65504])
@pytest.mark.parametrize("mask", ["padding", "causal"])
def test_in_float16_no_score_outweighs_a_mask(mask, fill):
    def attend(q, k, v):
        return (q @ k.transpose(-1, -2)).masked_fill(MASKS[mask], fill).softmax(-1) @ v

    torch.manual_seed(0)
    q, k, v = torch.zeros(3, 1, 2, 20, 64).half()
    q[..., 0], k[..., 0] = 200, torch.linspace(-300, -200, 20)
    k[:, :, -1, 0] = 300
    steps = checked_steps(Formula(attend), q, k, v.normal_(), tolerance=2e-3)
    assert "attention" in [step.op for step in steps]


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
