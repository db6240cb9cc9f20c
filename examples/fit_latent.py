"""Fit a latent to a picture, by gradient descent through a VAE decoder and an antialiased resize.

    python examples/fit_latent.py --decoder decoder.onnx --latent 1 4 32 32 --picture cat.png

With no arguments it exports a tiny decoder with random weights, which needs PyTorch and diffusers,
and fits it to a colour wheel.
"""

import argparse
import io
import warnings

import mlx.core as mx
import numpy as np
import onnx
from mlx.optimizers import Adam
from PIL import Image

import mlx_kiln as kiln


def tiny_decoder(latent_shape):
    import torch
    from diffusers.models.autoencoders.vae import Decoder

    torch.manual_seed(0)
    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 2, "block_out_channels": (16, 16)}
    decoder = Decoder(latent_shape[1], 3, layers_per_block=1, norm_num_groups=4, **blocks)
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(decoder.eval(), (torch.zeros(latent_shape),), file, dynamo=False)
        return onnx.load_from_string(file.getvalue())


def colour_wheel(side=6):
    y, x = np.meshgrid(*[np.linspace(-1, 1, side)] * 2, indexing="ij")
    return np.stack([0.5 * np.cos(np.arctan2(y, x) + turn * 2 * np.pi / 3) for turn in range(3)])


def read_picture(path):
    """Channels first, from -1 to 1, as a VAE gives them."""
    return np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1) / 127.5 - 1


def fit(decoder, latent_shape, picture, steps):
    """Yields the latent and its loss before each step."""

    def loss(latent):
        image = decoder(latent).astype(mx.float32)
        small = kiln.resize(image, size=picture.shape[2:], mode="bicubic", antialias=True)
        return mx.mean(mx.square(small - picture))

    loss_and_gradient, optimiser = mx.value_and_grad(loss), Adam(learning_rate=0.2)
    latent = mx.random.normal(latent_shape, key=mx.random.key(0))
    for _ in range(steps):
        value, gradient = loss_and_gradient(latent)
        yield latent, value.item()
        latent = optimiser.apply_gradients({"latent": gradient}, {"latent": latent})["latent"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--decoder", help="an ONNX or .kiln file")
    parser.add_argument("--latent", type=int, nargs=4, default=(1, 4, 8, 8), help="its input shape")
    parser.add_argument("--picture", help="an image file, of any size")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", help="an image file for the decoded result")
    options = parser.parse_args()

    shape = tuple(options.latent)
    decoder = kiln.compile(options.decoder or tiny_decoder(shape))
    picture = mx.array(read_picture(options.picture) if options.picture else colour_wheel())[None]
    for step, (latent, loss) in enumerate(fit(decoder, shape, picture, options.steps), 1):
        print(f"step {step:3}  loss {loss:.5f}")
        if options.output and step == options.steps:
            pixels = mx.clip((decoder(latent)[0] + 1) * 127.5, 0, 255).astype(mx.uint8)
            Image.fromarray(np.array(pixels.transpose(1, 2, 0))).save(options.output)


if __name__ == "__main__":
    main()
