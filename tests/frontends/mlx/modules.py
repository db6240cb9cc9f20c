"""Small MLX modules, seeded, and the comparison of a compiled call with the original's."""

import gc

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

import mlx_kiln as kiln
from tests.support import assert_close


def normal(*shape, seed=0, dtype=mx.float32):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def seeded(module, seed=0, noise=0.1):
    """With no weight left at zero or one."""
    mx.random.seed(seed)

    def moved(x):
        is_float = mx.issubdtype(x.dtype, mx.floating)
        return x + (noise * mx.random.uniform(shape=x.shape)).astype(x.dtype) if is_float else x

    module.update(tree_map(moved, module.parameters()))
    return module.eval()


def assert_same(result, expected, tolerance=2e-5):
    ours, theirs = tree_flatten([result]), tree_flatten([expected])
    assert type(result) is type(expected)
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    for (_, x), (_, y) in zip(ours, theirs, strict=True):
        if isinstance(y, mx.array):
            assert x.dtype == y.dtype
            assert_close(x, y, tolerance)
        else:
            assert x == y


def checked(function, *arrays, tolerance=2e-5, **options):
    """The compiled function, once it has given what MLX gives."""
    compiled = kiln.compile(function, **options)
    assert_same(compiled(*arrays), function(*arrays), tolerance)
    return compiled


def held_bytes():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def ops_of(compiled):
    return [op for step in compiled.plan().steps for op in step.ops]


class Block(nn.Module):
    def __init__(self, width=8, **norm):
        super().__init__()
        self.norm = nn.GroupNorm(2, width, **{"pytorch_compatible": True} | norm)
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.scale = 0.5

    def __call__(self, x):
        return x + self.scale * self.conv(nn.silu(self.norm(x)))


class Decoder(nn.Module):
    latent_channels = 8

    def __init__(self):
        super().__init__()
        self.blocks = [Block(), Block()]
        self.head = nn.Linear(8, 3)

    def decode(self, latent):
        for block in self.blocks:
            latent = block(latent)
        return self.head(latent)


def mlp(width=64):
    return seeded(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)))
