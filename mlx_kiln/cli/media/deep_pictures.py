"""The pixels of PNG and TIFF files of more than 8 bits, which Pillow cuts to 8 if in colour."""

from __future__ import annotations

import io
import zlib

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from mlx_kiln.ir import Array

_TAGS = ExifTags.Base
_GREY, _RGB = 1, 2
"""TIFF's numbers for what samples mean."""
_PREMULTIPLIED, _PLAIN_ALPHA = 1, 2
_BY_PLANES = 2
_PNG_HEADER_BYTES = 33
"""The signature and the first chunk."""


def decoded(data: bytes, image: Image.Image) -> Array:
    """[height, width, channel], upright. `image` is the same file, as Pillow opened it."""
    tags = image.getexif()
    if image.format == "PNG":
        pixels = np.atleast_3d(imagecodecs.png_decode(data))
    else:
        is_plain = tags.get(_TAGS.PhotometricInterpretation) in (_GREY, _RGB)
        if not is_plain or _PREMULTIPLIED in np.ravel(tags.get(_TAGS.ExtraSamples, ())):
            raise ValueError("with more than 8 bits, only grey and RGB with plain alpha are read")
        pixels = imagecodecs.tiff_decode(data)
        is_by_planes = pixels.ndim == 3 and tags.get(_TAGS.PlanarConfiguration) == _BY_PLANES
        pixels = np.moveaxis(pixels, 0, -1) if is_by_planes else np.atleast_3d(pixels)
    is_transposed, flips = divmod(tags.get(_TAGS.Orientation, 1) - 1, 4)
    if is_transposed not in (0, 1):
        return pixels
    axes = [(), (1,), (0, 1), (0,)][flips]
    return np.flip(pixels.swapaxes(0, is_transposed), axes)


def encoded(pixels: Array, form: str, profile: bytes | None) -> bytes:
    """A "PNG" or "TIFF" file of [height, width, channel]."""
    channels = pixels.shape[-1]
    pixels = np.ascontiguousarray(pixels[..., 0] if channels == 1 else pixels)
    if form == "TIFF":
        return bytes(
            imagecodecs.tiff_encode(
                pixels,
                photometric=_GREY if channels < 3 else _RGB,
                extrasample=None if channels % 2 else _PLAIN_ALPHA,
                compression="deflate",
                iccprofile=profile,
            )
        )
    png, chunk = bytes(imagecodecs.png_encode(pixels)), io.BytesIO()
    if profile:
        PngImagePlugin.putchunk(chunk, b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    return png[:_PNG_HEADER_BYTES] + chunk.getvalue() + png[_PNG_HEADER_BYTES:]
