"""Decodes a clip in memory that does not grow with its length, and writes it as a GIF.

    python examples/decode_clip.py [--frames 96] [--size 32] [--memory-limit 4MiB] [--out clip.gif]

So that it needs no download, the decoder is a toy with seeded weights. It is written as real ones
often are, on the whole clip at once, and mlx-kiln derives the loop over its frames. With diffusers
the line is the same: `pipe.vae = kiln.compile(pipe.vae)`.
"""

import argparse

import mlx.core as mx
import numpy as np
from mlx import nn
from PIL import Image

import mlx_kiln as kiln

WIDTH, SCALE = 16, 2


class CausalLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 3, padding=(0, 1, 1))

    def __call__(self, x):
        return self.conv(mx.concatenate([mx.repeat(x[:, :1], 2, axis=1), x], axis=1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = CausalLayer(2, WIDTH), CausalLayer(WIDTH, 3)
        self.blocks = [
            nn.Sequential(nn.RMSNorm(WIDTH), nn.SiLU(), CausalLayer(WIDTH, WIDTH)) for _ in range(2)
        ]

    def __call__(self, latent):
        x = self.first(latent)
        for axis in (1, 2, 3):
            x = mx.repeat(x, SCALE, axis)
        for block in self.blocks:
            x = x + block(x)
        return mx.sigmoid(8 * self.last(x))


def ripples(frames, size):
    line = mx.linspace(-4, 4, size)
    radius = mx.sqrt(line[:, None] ** 2 + line**2)
    phase = radius - mx.arange(frames)[:, None, None] * 2 * mx.pi / 12
    return mx.stack([mx.cos(phase), mx.sin(phase)], -1)[None]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--size", type=int, default=32, help="of a frame; try 512 on a GPU")
    parser.add_argument("--memory-limit", default="4MiB" if mx.default_device() == mx.cpu else None)
    parser.add_argument("--out", default="clip.gif")
    options = parser.parse_args(arguments)
    mx.random.seed(0)
    mx.eval(decoder := Decoder(), latent := ripples(options.frames // SCALE, options.size // SCALE))

    decode = kiln.compile(decoder, memory_limit=options.memory_limit)

    clip = decode(latent)
    first, *others = map(Image.fromarray, np.array(mx.round(255 * clip[0]).astype(mx.uint8)))
    first.save(options.out, save_all=True, append_images=others, duration=40, loop=0)
    start = decoder(latent[:, :4])  # the layers are causal, so MLX can check the first frames alone
    error = mx.abs(clip[:, : start.shape[1]] - start).max().item()
    print(f"Wrote {options.out}, whose first frames are within {error:.1e} of MLX's own.")
    layer = clip.nbytes // 3 * WIDTH
    print(f"The peak is {decode.plan(latent).peak_bytes / 2**20:.1f} MiB.", end=" ")
    print(f"Held whole, each layer's result would take {layer / 2**20:.1f} MiB.")
    return error


if __name__ == "__main__":
    main()
