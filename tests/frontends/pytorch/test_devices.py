"""Tensors of each type and layout pass to MLX and back, on each device that this machine has."""

import pytest
import torch
from torch import nn

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import Applying, assert_same, noise, stock

DEVICES = ["cpu", *(name for name in ("cuda", "mps") if getattr(torch, name).is_available())]
DTYPES = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float32)

pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_every_type_and_layout(device):
    def layouts(x):
        return x, x.T, x[1:, ::2], x[:1].expand(3, -1), x[0, 0], x[:0]

    inputs = [y for dtype in DTYPES for y in layouts((4 * noise(3, 4)).abs().to(device, dtype))]
    module = Applying(lambda _, *inputs: [x + x for x in inputs])
    assert_same(stock(module)(*inputs), module(*inputs), 0)


def test_results_outlive_later_calls_and_a_write_to_a_weight_is_followed(device):
    module = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)).to(device)
    model, got, expected = kiln.compile(module), [], []
    for seed in range(4):
        got.append(model(x := noise(64, 256, seed=seed).to(device)))
        expected.append(module(x))
        module[0].weight.data[seed] += 1
    assert_same(got, expected, 1e-4)
    assert_same(
        *(torch.autograd.grad(f(x).square()[0, 0], module[0].bias) for f in (model, module)), 1e-3
    )
    assert abs(model(x.cpu().numpy()).sum().item() - module(x).sum().item()) < 1e-2
