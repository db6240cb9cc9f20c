"""Reads and writes the pixels of PNG, JPEG, TIFF and WebP files, as they are stored."""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from mlx_kiln.cli.media.medium import damaged, module_for
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Array

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_SETTINGS: dict[str, dict[str, Any]] = {
    "PNG": {},
    "JPEG": {"quality": 95, "subsampling": "4:4:4"},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "WEBP": {"lossless": True, "exact": True},
}
_LONGEST_SIDES = {"JPEG": 65500, "WEBP": 16383}
_SIGNED = 2
"""TIFF's number for such integers."""
_PNG_DEPTH = 24
"""The byte of a PNG file that holds the bits of a sample."""


@dataclass(frozen=True)
class Picture:
    pixels: Array
    """[height, width, channel]: grey or RGB, and then any alpha."""
    profile: bytes | None = None
    """The ICC profile."""
    bits: int = 8
    """Of a sample in the file. Fewer than 8 are widened to fill a byte."""
    palette: list[int] | None = None
    classes: Array | None = None
    """[height, width]: the numbers that stand for the colours, in a palette or in a few bits."""


def format_of(path: Path) -> str:
    return Image.registered_extensions()[f".{path.name.rpartition('.')[2].lower()}"]


def read_picture(path: Path) -> Picture:
    """The picture as a viewer shows it: turned by its EXIF, and in sRGB if it was in inks."""
    data, kind = path.read_bytes(), "PNG, JPEG, TIFF or WebP"
    try:
        Image.open(io.BytesIO(data), formats=list(_SETTINGS)).verify()  # loading checks no sums
        image = Image.open(io.BytesIO(data), formats=list(_SETTINGS))
        # A camera's JPEG may have a preview or a map of depths after the photo.
        if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
            raise InputError(f"{path} holds {frames} pictures; save one, or all in a .npy file")
        is_signed = _SIGNED in np.ravel(image.getexif().get(ExifTags.Base.SampleFormat, ()))
        if (bits := _bits(image, data)) > 8 or (is_signed and image.format == "TIFF"):
            pixels = module_for(path, "deep_pictures").decoded(data, image)
            return Picture(pixels, image.info.get("icc_profile"), bits)
        return _in_bytes(ImageOps.exif_transpose(image), bits)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise damaged(path, kind, "Pillow cannot open it") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has more pixels than Pillow will read") from error
    except (
        OSError,
        SyntaxError,
        ValueError,
        TypeError,
        RuntimeError,
        ImageCms.PyCMSError,
    ) as error:
        raise damaged(path, kind, error) from error


def _bits(image: Image.Image, data: bytes) -> int:
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)))
    return data[_PNG_DEPTH] if image.format == "PNG" else 8


def _in_bytes(image: Image.Image, bits: int) -> Picture:
    if image.mode == "CMYK" and (inks := image.info.pop("icc_profile", None)):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(inks), srgb, outputMode="RGB") or image
    colours = 1 if Image.getmodebase(image.mode) == "L" else 3
    pixels = np.atleast_3d(np.asarray(image.convert(MODES[colours + image.has_transparency_data])))
    classes = pixels[..., 0] // (255 // (2**bits - 1)) if bits < 8 else None
    if image.mode == "P":
        classes = np.asarray(image)
    return Picture(pixels, image.info.get("icc_profile"), bits, image.getpalette(), classes)


def write_picture(path: Path, picture: Picture) -> None:
    """With a palette, the pixels are its classes."""
    form, pixels = format_of(path), picture.pixels
    if max(pixels.shape) > _LONGEST_SIDES.get(form, np.inf):
        raise InputError(f"{path} cannot be {max(pixels.shape)} pixels long; use .png")
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        if picture.palette:
            image.putpalette(picture.palette + [0] * (3 * 256 - len(picture.palette)))
        buffer = io.BytesIO()  # given a real file, Pillow writes past Python's buffer
        image.save(buffer, form, icc_profile=picture.profile, **_SETTINGS[form])
        data = buffer.getvalue()
    else:
        data = module_for(path, "deep_pictures").encoded(pixels, form, picture.profile)
    with replacing(path) as file:
        file.write(data)
