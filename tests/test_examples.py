"""The examples that need no download."""

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

import mlx_kiln as kiln
from examples import decode_clip, fit_latent, mlx_decoder


def test_the_latent_comes_to_match_the_picture():
    shape, picture = (1, 4, 8, 8), mx.array(fit_latent.colour_wheel())[None]
    decoder = kiln.compile(fit_latent.tiny_decoder(shape))
    losses = [loss for _, loss in fit_latent.fit(decoder, shape, picture, 12)]
    assert losses[-1] < losses[0] / 3


def test_the_compiled_decoder_draws_the_wheel(tmp_path):
    mlx_decoder.main(["--size", "32", "--steps", "40", "--out", str(tmp_path / "wheel.png")])
    red = np.asarray(Image.open(tmp_path / "wheel.png"))[16, :, 0]
    assert red[-4] > 200 and red[4] < 55


@pytest.mark.slow
def test_the_clip_is_decoded_within_less_than_one_layer(tmp_path):
    sizes = ["--frames", "120", "--size", "12", "--memory-limit", "1MiB"]
    limited = sizes if mx.default_device() == mx.cpu else sizes[:-2]  # a GPU's workspace is larger
    assert decode_clip.main([*limited, "--out", str(tmp_path / "clip.gif")]) < 1e-5
    assert Image.open(tmp_path / "clip.gif").n_frames > 100  # it merges frames that are equal
