"""Small modules for the tests of the PyTorch frontend."""

import torch
from torch import nn

import mlx_kiln as kiln


class Applying(nn.Module):
    """`function` gets the module, and then the call's arguments."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.head, self.gain = nn.Linear(8, 8), 2.0
        self.body[1].running_mean.normal_()
        self.eval()

    def forward(self, image, extras=None, flip=False):
        if image.shape[-1] % 2:
            image = nn.functional.pad(image, (0, 1))
        y = self.gain * self.head(self.body(image).movedim(1, -1))
        y = y + extras["shift"] if extras else y
        return {"y": -y if flip else y, "more": (y.mean(), None)}


def stock(source, **options):
    return kiln.compile(source, kernels="stock", **options)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(result, expected, tolerance=1e-5):
    """Also in their nesting, types and strides."""
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, check_stride=True)
