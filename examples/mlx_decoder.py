"""Speeds up the decoder of an MLX pipeline with one line, and writes the picture.

    python examples/mlx_decoder.py [--size 64] [--steps 150] [--out decoded.png]

So that it needs no download, the pipeline is a toy: its decoder first learns to draw a colour
wheel. With mflux, the line is the same: `flux.vae.decode = kiln.compile(flux.vae.decode)`.
"""

import argparse
import timeit

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.optimizers import Adam
from PIL import Image

import mlx_kiln as kiln

WIDTH, SCALE, TRAINING_SIZE = 16, 4, 16


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(2, WIDTH, 1), nn.Conv2d(WIDTH, 3, 1)
        self.levels = [
            nn.Sequential(
                nn.GroupNorm(4, WIDTH, pytorch_compatible=True),
                nn.SiLU(),
                nn.Upsample(2),
                nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
            )
            for _ in range(2)
        ]

    def decode(self, latent):
        x = self.first(latent)
        for level in self.levels:
            x = level(x)
        return mx.sigmoid(self.last(x))


def places(size):
    line = (mx.arange(size) + 0.5) * 2 / size - 1
    return mx.stack(mx.meshgrid(line, line), -1)[None]


def train(vae, steps):
    x, y = mx.split(places(TRAINING_SIZE), 2, axis=-1)
    wheel = 0.5 + 0.5 * mx.cos(mx.arctan2(y, x) + mx.arange(3) * 2 * mx.pi / 3)
    latent, optimiser = places(TRAINING_SIZE // SCALE), Adam(0.01)
    loss = nn.value_and_grad(vae, lambda: mx.square(vae.decode(latent) - wheel).mean())
    for _ in range(steps):
        optimiser.update(vae, loss()[1])
        mx.eval(vae.parameters(), optimiser.state)


def milliseconds(decode, latent):
    return 1000 * min(timeit.repeat(lambda: mx.eval(decode(latent)), number=1, repeat=5))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="of the picture; try 2048 on a GPU")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", default="decoded.png")
    options = parser.parse_args(arguments)
    mx.random.seed(0)
    train(vae := Autoencoder(), options.steps)
    latent = places(options.size // SCALE)
    expected, before = vae.decode(latent), milliseconds(vae.decode, latent)

    vae.decode = kiln.compile(vae.decode)
    vae.decode.plan(latent)  # or MLX would run it until its calls had repaid a plan

    picture, after = vae.decode(latent), milliseconds(vae.decode, latent)
    Image.fromarray(np.array(mx.round(255 * picture[0]).astype(mx.uint8))).save(options.out)
    print(f"MLX takes {before:.2f} ms, and mlx-kiln {after:.2f} ms.")
    print(
        f"Wrote {options.out}, within {mx.abs(picture - expected).max().item():.1e} of MLX's own."
    )
    if not (mx.metal.is_available() or mx.cuda.is_available()):
        print("With no GPU, kernels run on a simulator, which is for checking and not for speed.")


if __name__ == "__main__":
    main()
