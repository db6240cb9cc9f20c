"""Tensors and their gradients pass to MLX and back, on each device that this machine has."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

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


def attention(x, **options):
    return functional.scaled_dot_product_attention(*[x[None]] * 3, **options)


ROUTED_BY_DEVICE = {
    "masked attention": lambda _, x: attention(x, attn_mask=x[0, :, :8] > -1),
    "causal attention": lambda _, x: attention(x, is_causal=True),
    "attention with dropout": lambda _, x: attention(x, dropout_p=0.5),
    "dropout": lambda m, x: functional.dropout(m.linear(x)),
    "bernoulli": lambda _, x: x * torch.bernoulli(x.detach().sigmoid()),
    "LSTM with dropout": lambda m, x: m.lstm(x)[0],
    "batch norm": lambda m, x: m.norm(x),
    "reentrant checkpoint": lambda m, x: checkpoint(m.linear, x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore::mlx_kiln.FallbackWarning")
@pytest.mark.parametrize("function", ROUTED_BY_DEVICE.values(), ids=ROUTED_BY_DEVICE)
def test_gradients_of_layers_that_pytorch_runs_differently_on_each_device(device, function):
    def gradients(compile_):
        torch.manual_seed(0)
        layers = {"linear": nn.Linear(16, 16), "lstm": nn.LSTM(16, 16, 2, dropout=0.5)}
        module = Applying(function, norm=nn.BatchNorm1d(8), **layers).train().to(device)
        y = compile_(module)(x := noise(2, 8, 16).to(device).requires_grad_())
        y.backward(noise(*y.shape, seed=1).to(device))
        return [y.detach(), x.grad, *(w.grad for w in module.parameters() if w.grad is not None)]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same(gradients(kiln.compile), gradients(lambda module: module), 1e-4)


def test_a_process_ends_cleanly_after_a_backward_pass(device):
    if device == "cpu":
        pytest.skip("only a GPU's backward pass has a thread of its own")
    program = f"""
import torch, mlx_kiln
layers = torch.nn.Conv2d(64, 64, 3), torch.nn.SiLU(), torch.nn.Linear(30, 512)
model = mlx_kiln.compile(torch.nn.Sequential(*layers).to({device!r}))
model(torch.randn(2, 64, 32, 32, device={device!r})).sum().backward()
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
