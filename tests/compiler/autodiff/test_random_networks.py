"""Random networks, whose gradients for inputs and weights are compared with float64 PyTorch."""

import copy
import io
import random
import warnings

import mlx.core as mx
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from tests.support import assert_close, without_a_gpu


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(channels), nn.Linear(channels, 3 * channels)

    def forward(self, x):
        tokens = self.layer(self.norm(x.flatten(2).transpose(1, 2))).unflatten(-1, (3, 2, -1))
        mixed = functional.scaled_dot_product_attention(*tokens.permute(2, 0, 3, 1, 4))
        return x + mixed.transpose(2, 3).reshape(x.shape)


def network(seed):
    """A network, and an input for it."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    rank, channels = draw.choice([1, 2, 2, 3]), draw.choice([4, 8, 12])

    def layer(name, *arguments, **named):
        return getattr(nn, f"{name}{rank}d")(*arguments, **named)

    def window():
        groups, taps = draw.choice([1, 1, 2, channels]), draw.choice([1, 2, 3, 4])
        return channels, channels, taps, draw.choice([1, 2]), draw.randrange(taps), groups

    def convolution(name):
        *sizes, padding, groups = window()
        padding = padding if "Transpose" not in name else 0
        return layer(name, *sizes, padding, groups=groups, dilation=draw.choice([1, 1, 2]))

    def same():
        return layer("Conv", channels, channels, 3, padding=1)

    linear = {1: "linear", 2: "bilinear", 3: "trilinear"}[rank]
    makers = [
        lambda: convolution("Conv"),
        lambda: convolution("ConvTranspose"),
        lambda: Residual(nn.GroupNorm(2, channels), nn.SiLU(), same()),
        lambda: nn.Sequential(same(), layer("InstanceNorm", channels, affine=True), nn.LeakyReLU()),
        lambda: nn.Sequential(nn.Upsample(scale_factor=draw.choice([2, 3])), same()),
        lambda: nn.Upsample(scale_factor=1.5, mode=linear),
        lambda: layer(draw.choice(["MaxPool", "AvgPool"]), 2, draw.choice([1, 2])),
        lambda: draw.choice([nn.GELU, nn.Tanh, nn.Softplus, lambda: nn.Softmax(1)])(),
        lambda: Attention(channels),
    ]
    x = y = torch.randn(draw.choice([1, 2]), channels, *draw.sample(range(3, 8), rank))
    model = nn.Sequential()
    while len(model) < 4:
        try:
            result = (part := draw.choice(makers)())(y)
        except (RuntimeError, ValueError):  # the image is too small for it
            continue
        if 8 <= result[0, 0].numel() <= 600:
            model, y = model.append(part), result
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model, x, torch.randn_like(y)


def gradients(model, x, cotangent):
    leaves = [x.clone().requires_grad_(), *model.parameters()]
    return torch.autograd.grad(model(leaves[0]), leaves, cotangent)


def assert_all_close(found, expected, tolerance):
    """Against the largest of all, since a bias before a norm has no gradient of its own."""
    assert_close(*(torch.cat([x.flatten() for x in each]) for each in (found, expected)), tolerance)


SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(60)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_module_has_pytorchs_gradients(seed):
    model, x, cotangent = network(seed)
    expected = gradients(copy.deepcopy(model).double(), x.double(), cotangent.double())
    compiled = kiln.compile(model, kernels="stock" if seed % 3 else "auto")
    for _ in range(2):  # the second call keeps what its backward pass reads
        assert_all_close(gradients(compiled, x, cotangent), expected, 1e-4)
    assert not compiled.left_to_pytorch


@pytest.mark.parametrize("seed", SEEDS)
def test_a_file_has_them_too(seed):
    model, x, cotangent = network(100 + seed)
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, dynamo=False)
        source = onnx.load_from_string(file.getvalue())
    expected = gradients(model.double(), x.double(), cotangent.double())[0]
    compiled = kiln.compile(source, kernels="stock" if seed % 3 else "auto")
    for _ in range(2):
        _, (found,) = mx.vjp(compiled, [mx.array(x.numpy())], [mx.array(cotangent.numpy())])
        assert_close(found, expected, 1e-4)


def deep_stack(channels, blocks):
    torch.manual_seed(0)
    layers = (
        Residual(nn.GroupNorm(2, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1))
        for _ in range(blocks)
    )
    return nn.Sequential(*layers)


@without_a_gpu
def test_a_limit_is_met_by_computing_the_forward_pass_again():
    model, x = deep_stack(8, 16).requires_grad_(False), torch.randn(1, 8, 32, 32)
    expected, peaks = gradients_of_input(copy.deepcopy(model).double(), x.double()), []
    for _ in range(2):
        limit = int(0.7 * peaks[0]) if peaks else None
        compiled = kiln.compile(model, memory_limit=limit, kernels="generated")
        for _ in range(2):
            assert_close(gradients_of_input(compiled, x), expected, 1e-4)
        peaks.append(compiled.plan().peak_bytes)
    convolutions = sum(step.op == "conv" for step in compiled.plan().steps)
    assert limit >= peaks[1] >= 5 * x.nbytes and convolutions > 3 * 16


def gradients_of_input(model, x, scale=1.0):
    return torch.autograd.grad(scale * model(x.requires_grad_()).square().sum(), x)[0]


def test_a_small_gradient_keeps_its_digits_in_float16():
    model, x = deep_stack(8, 2), torch.randn(1, 8, 8, 8)
    found = gradients_of_input(kiln.compile(model, precision="float16", kernels="stock"), x, 1e-9)
    assert_close(found, gradients_of_input(model, x, 1e-9), 1e-2)
