"""Samples a picture from the pretrained google/ddpm-cifar10-32, compiled by mlx-kiln.

    python examples/ddpm_sample.py [--steps 20] [--seed 0] [--out ddpm.png]

The picture has mlx-kiln's sample on the left and PyTorch's, from the same noise, on the right.
It needs the `dev` extra, and downloads the model (140 MB) on its first run.
"""

import argparse

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from PIL import Image
from rich.progress import track

import mlx_kiln as kiln

MODEL = "google/ddpm-cifar10-32"


def sample(predict_noise, scheduler, noise, title):
    x = noise
    for timestep in track(scheduler.timesteps, title):
        x = scheduler.step(predict_noise(x, timestep[None]), timestep, x).prev_sample
    return x[0].permute(1, 2, 0).clamp(-1, 1).numpy()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="ddpm.png")
    options = parser.parse_args()

    unet, scheduler = (
        UNet2DModel.from_pretrained(MODEL).eval(),
        DDIMScheduler.from_pretrained(MODEL),
    )
    scheduler.set_timesteps(options.steps)
    noise = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(options.seed))
    model = kiln.compile(unet)
    ours = sample(
        lambda x, t: torch.tensor(np.array(model(x, t).sample)), scheduler, noise, "mlx-kiln"
    )
    theirs = sample(lambda x, t: unet(x, t).sample, scheduler, noise, "PyTorch ")

    pixels = np.rint(127.5 * (np.hstack([ours, theirs]) + 1)).astype(np.uint8)
    Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(options.out)
    print(f"Wrote {options.out}. The largest difference is {np.abs(ours - theirs).max():.1e} of 2.")


if __name__ == "__main__":
    main()
