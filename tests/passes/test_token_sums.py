"""Sums over tokens that are normalised, in half, against PyTorch in float32."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models.test_spellings import Formula, checked_steps

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)
TOKENS = 1024
MIXING = torch.eye(8) - 0.05


def t(x):
    return x.transpose(-1, -2)


def padded_with_ones(q, k, v):
    sums = functional.pad(t(v), (0, 0, 0, 1), value=1.0) @ k @ t(q)
    return sums[:, :-1] / (sums[:, -1:] + 1e-15)


def by_einsums(q, k, v):
    inverse = 1 / (torch.einsum("btd,bd->bt", q, k.sum(1)) + 1e-6)
    return torch.einsum("btd,bde,bt->bte", q, torch.einsum("btd,bte->bde", k, v), inverse)


def causal(q, k, v):
    states = (k[..., None] * v[..., None, :]).cumsum(1)
    return torch.einsum("btd,btde->bte", q, states) / (q * k.cumsum(1)).sum(-1, keepdim=True)


def by_convolution(q, k, v):
    image, template = (t(x).reshape(8, 1, 32, 32) for x in (k, v))
    return functional.normalize(functional.conv2d(image, template).flatten(1))


NORMALISED_AFTER = {
    "padded with ones": padded_with_ones,
    "einsums": by_einsums,
    "two quotients": lambda q, k, v: q @ (t(k) @ v) / (q @ t(k.sum(1, keepdim=True))).clamp(1e-6),
    "quadratic": lambda q, k, v: (s := q @ t(k)) @ v / s.sum(-1, keepdim=True),
    "divided first": lambda q, k, v: q / (q * k.sum(1, True)).sum(-1, True) @ (t(k) @ v),
    "causal": causal,
    "a layer norm": lambda q, k, v: functional.layer_norm(q @ (t(k) @ v), (8,)),
    "a length": lambda q, k, v: functional.normalize((t(k) @ v).flatten(1)),
    "the count": lambda q, k, v: t(k) @ v / TOKENS,
    "a power": lambda q, k, v: t(k) @ v * t(k.sum(1, keepdim=True)) ** -1,
    "masked pooling": lambda q, k, v: t(k) @ v / t(k.sum(1, keepdim=True)),
    "channel attention": lambda q, k, v: (t(q) @ k / 1e6).softmax(-1) @ t(v),
    "its maximum": lambda q, k, v: ((e := t(q) @ k).amax(-1, True) - e).softmax(-1) @ t(v),
    "a column of ones": lambda q, k, v: t(10 * v) @ torch.ones(TOKENS, 1) / TOKENS,
    "rows of ones": lambda q, k, v: torch.ones(8, TOKENS) @ (10 * v) / TOKENS,
    "small queries": lambda q, k, v: (q / 1e5) @ (t(k) @ v),
    "logarithms": lambda q, k, v: (q @ (t(k) @ v)).log() - (q @ t(k.sum(1, True))).log(),
    "after a projection": lambda q, k, v: functional.layer_norm(q @ (t(k) @ v) @ MIXING, (8,)),
    "a convolution": by_convolution,
    "applied as a filter": lambda q, k, v: (
        t(functional.conv1d(t(q), (t(v) @ k)[0, ..., None])) / (q @ t(k.sum(1, True)))
    ),
}


@pytest.mark.parametrize("precision", ["float16", "mixed"])
@pytest.mark.parametrize("name", NORMALISED_AFTER)
def test_a_sum_over_tokens_does_not_overflow(name, precision):
    def formula(layer, x):
        return NORMALISED_AFTER[name](*(layer(x).abs() * 50 + 1).chunk(3, -1))

    torch.manual_seed(0)
    module, x = Formula(formula, nn.Linear(32, 24)), torch.randn(1, TOKENS, 32)
    checked_steps(module, x, tolerance=5e-3, precision=precision, kernels="stock")


SIDE = 96
AXIS = 3000 + torch.arange(SIDE, dtype=torch.float32)
GRID = torch.cartesian_prod(AXIS, AXIS)
SOFT_ARGMAX = {
    "a product": lambda h: h.flatten(2).softmax(-1) @ GRID,
    "a product from the left": lambda h: t(GRID) @ t(h.flatten(2)).softmax(1),
    "a sum": lambda h: (h.flatten(2).softmax(-1) * GRID[:, 0]).sum(-1),
    "marginals": lambda h: h.flatten(2).softmax(-1).view_as(h).sum(2) @ AXIS,
    "shares": lambda h: ((p := h.flatten(2).abs()) / (p.sum(-1, True) + 1e-6)) @ GRID,
    "a quotient": lambda h: (p := h.flatten(2).abs()) @ GRID / p.sum(-1, True),
    "correlations": lambda h: (t(h[..., 0, :8]) @ h.flatten(2) / 32).softmax(-1) @ GRID,
}


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "mixed"])
@pytest.mark.parametrize("name", SOFT_ARGMAX)
def test_a_soft_argmax_keeps_fractions_of_a_pixel(name, precision):
    """At 3000, float16 holds only even numbers."""
    torch.manual_seed(0)
    module = Formula(lambda f, x: SOFT_ARGMAX[name](f(x)), nn.Conv2d(3, 6, 1))
    x = torch.randn(1, 3, SIDE, SIDE)
    checked_steps(module, x, tolerance=2e-5, precision=precision, kernels="stock")


@pytest.mark.parametrize(
    "formula",
    [
        lambda h: (s := (h @ t(h.flip(1)) / 6).softmax(-1)) @ h + s[..., :32],
        lambda h: h @ t(h.flip(1)) / 6,
        lambda h: functional.layer_norm(h + (h @ t(h.flip(1))).softmax(-1) @ h, (32,)),
    ],
    ids=["attention whose weights are needed", "a correlation volume", "attention and a norm"],
)
def test_a_sum_over_channels_stays_in_half(formula):
    torch.manual_seed(0)
    module, x = Formula(lambda f, x: formula(f(x)), nn.Linear(32, 32)), torch.randn(1, 48, 32)
    steps = checked_steps(module, x, tolerance=2e-2, precision="float16", kernels="stock")
    assert not any("kept in float32" in step.reason for step in steps)
