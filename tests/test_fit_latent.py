"""The example that differentiates through a decoder and a resize."""

import mlx.core as mx

import mlx_kiln as kiln
from examples import fit_latent


def test_the_latent_comes_to_match_the_picture():
    shape, picture = (1, 4, 8, 8), mx.array(fit_latent.colour_wheel())[None]
    decoder = kiln.compile(fit_latent.tiny_decoder(shape))
    losses = [loss for _, loss in fit_latent.fit(decoder, shape, picture, 12)]
    assert losses[-1] < losses[0] / 3
