"""The benchmark workloads in `mlx.nn`, as an app would write them, with random weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

nn: Any = mlx.nn  # whose stubs export no layers


def _conv(rank: int, inputs: int, outputs: int, taps: int = 3, stride: int = 1) -> Any:
    return (nn.Conv2d if rank == 2 else nn.Conv3d)(inputs, outputs, taps, stride, taps // 2)


def _norm(channels: int) -> Any:
    return nn.GroupNorm(32, channels, pytorch_compatible=True)


def _norm_silu_conv(rank: int, inputs: int, outputs: int) -> Any:
    return nn.Sequential(_norm(inputs), nn.SiLU(), _conv(rank, inputs, outputs))


def _upsampler(rank: int, channels: int) -> Any:
    return nn.Sequential(nn.Upsample(2, "nearest"), _conv(rank, channels, channels))


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, branch: Sequence[Any], shortcut: Any = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or nn.Identity()

    def __call__(self, x: mx.array) -> Any:
        return self.shortcut(x) + self.branch(x)


def _block(rank: int, inputs: int, outputs: int) -> _Residual:
    halves = [_norm_silu_conv(rank, inputs, outputs), _norm_silu_conv(rank, outputs, outputs)]
    return _Residual(halves, _conv(rank, inputs, outputs, 1) if inputs != outputs else None)


class _Attention(nn.Module):  # type: ignore[misc]
    """Among all the positions of an image, a volume or a list of tokens."""

    def __init__(self, channels: int, head: int, rotates: bool = False) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.head, self.rotate = head, nn.RoPE(head) if rotates else nn.Identity()

    def __call__(self, x: mx.array) -> Any:
        packed = self.qkv(x).reshape(x.shape[0], -1, 3, x.shape[-1] // self.head, self.head)
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        mixed = mx.fast.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, scale=self.head**-0.5
        )
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


def _middle(rank: int, channels: int, head: int) -> list[Any]:
    attention = _Residual([_norm(channels), _Attention(channels, head)])
    return [_block(rank, channels, channels), attention, _block(rank, channels, channels)]


def decoder(widths: Sequence[int] = (512, 512, 256, 128), blocks: int = 3) -> Any:
    """Return a decoder in the shape of Flux's."""
    layers = [_conv(2, 16, widths[0]), *_middle(2, widths[0], widths[0])]
    for level, (inputs, outputs) in enumerate(pairwise((widths[0], *widths))):
        layers += [_upsampler(2, inputs)] * (level > 0)
        layers += [_block(2, outputs if n else inputs, outputs) for n in range(blocks)]
    return nn.Sequential(*layers, _norm_silu_conv(2, widths[-1], 3))


class UNet(nn.Module):  # type: ignore[misc]
    """A 3-D UNet in the shape of MONAI's for diffusion, without its time embedding."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 256), blocks: int = 2) -> None:
        super().__init__()
        self.down, skips = [_conv(3, 1, widths[0])], [widths[0]]
        for level, width in enumerate(widths):
            if level:
                self.down.append(_conv(3, skips[-1], skips[-1], stride=2))
                skips.append(skips[-1])
            for _ in range(blocks):
                self.down.append(_block(3, skips[-1], width))
                skips.append(width)
        self.middle, channels = nn.Sequential(*_middle(3, widths[-1], 64)), widths[-1]
        self.up = []
        for level, width in reversed(list(enumerate(widths))):
            for n in range(blocks + 1):
                rising = [_upsampler(3, width)] * (level > 0 and n == blocks)
                self.up.append(nn.Sequential(_block(3, channels + skips.pop(), width), *rising))
                channels = width
        self.out = _norm_silu_conv(3, channels, 1)

    def __call__(self, x: mx.array) -> Any:
        skips = [x := layer(x) for layer in self.down]
        x = self.middle(x)
        for layer in self.up:
            x = layer(mx.concatenate([x, skips.pop()], -1))
        return self.out(x)


def tower(width: int = 1152, hidden: int = 4304, depth: int = 27) -> Any:
    """Return a vision tower in the shape of Qwen3-VL's, without its merger."""
    layers = [nn.Linear(1536, width)]
    for _ in range(depth):
        mlp = [nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width)]
        layers.append(_Residual([nn.LayerNorm(width), _Attention(width, 72, rotates=True)]))
        layers.append(_Residual([nn.LayerNorm(width), *mlp]))
    return nn.Sequential(*layers)


class Workload(NamedTuple):
    build: Callable[[], Any]
    shape: tuple[int, ...]
    dtype: mx.Dtype = mx.float16

    def made(self) -> tuple[Any, mx.array]:
        """Return the module, and an input for it."""
        module = self.build()
        module.set_dtype(self.dtype)
        return module, mx.random.normal(self.shape, self.dtype)


WORKLOADS = {
    "vae-512": Workload(decoder, (1, 64, 64, 16)),
    "vae-1024": Workload(decoder, (1, 128, 128, 16)),
    "unet3d-64": Workload(UNet, (1, 64, 64, 64, 1)),
    "tower-4096": Workload(tower, (1, 4096, 1536), mx.bfloat16),
}
TOYS = {
    "vae-toy": Workload(partial(decoder, (32, 32), 1), (1, 4, 4, 16)),
    "unet3d-toy": Workload(partial(UNet, (32, 64), 1), (1, 4, 4, 4, 1)),
    "tower-toy": Workload(partial(tower, 144, 288, 1), (1, 16, 1536), mx.bfloat16),
}
"""For the simulator, which would take hours over the others."""
