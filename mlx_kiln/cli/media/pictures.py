"""PNG and JPEG files, through Pillow."""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from mlx_kiln.cli.media.medium import Content, Medium, damaged, has_suffix
from mlx_kiln.cli.media.options import Range
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Array, DType, Shape
from mlx_kiln.ir.types import DYNAMIC

_FORMATS = ("PNG", "JPEG")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_DEEP_GREY = "I;16"
_BYTE, _WORD = Range(0, 255), Range(0, 65535)
_JPEG_QUALITY = 95
_JPEG_LONGEST_SIDE = 65500


@dataclass(frozen=True)
class PictureHeader:
    profile: bytes | None
    """The ICC profile."""
    is_grey: bool
    """As the file was, and so its profile."""
    is_deep: bool
    alpha: Image.Image | None
    """Where the model does not take it."""


class Pictures(Medium[PictureHeader]):
    name, rank, channels = "picture", 2, _MODES
    channels_can_be_batch = False

    def usual_range(self, dtype: DType) -> Range:
        if dtype.is_float or dtype is DType.bool:
            return Range(0, 1)
        return _WORD if dtype is DType.u16 else _BYTE

    def read(self, path: Path, wanted: Shape) -> Content[PictureHeader]:
        image = _upright(path)
        is_grey, is_deep = Image.getmodebase(image.mode) == "L", image.mode == _DEEP_GREY
        channels = (1 if is_grey else 3) if wanted[0] == DYNAMIC else wanted[0]
        has_alpha = image.has_transparency_data and not is_deep
        mode = "F" if is_deep else _MODES[1 + 2 * (not is_grey) + has_alpha]
        profile, image = image.info.get("icc_profile"), image.convert(mode)
        notes = ["made grey"] if channels < 3 and not is_grey else []
        pairs = zip(image.size, reversed(wanted[1:]), strict=True)
        width, height = (own if fixed == DYNAMIC else fixed for own, fixed in pairs)
        if (width, height) != image.size:
            notes.append(self._allow_resizing(path, image, width, height))
            image = image.resize((width, height), Image.Resampling.LANCZOS)
        alpha = image.getchannel("A") if has_alpha and channels % 2 else None
        values = _deep_values(image, channels) if is_deep else _values(image, channels)
        header = PictureHeader(profile, is_grey, is_deep, alpha)
        return Content(values, _WORD if is_deep else _BYTE, header, tuple(notes))

    def _allow_resizing(self, path: Path, image: Image.Image, width: int, height: int) -> str:
        if not self.options.resize:
            raise InputError(
                f"{path} is {image.width}x{image.height}, and the model takes only "
                f"{width}x{height}: add --resize, or export the model for any size"
            )
        return f"resized from {image.width}x{image.height}"

    def write(
        self, path: Path, values: Array, scale: Range | None, like: Content[PictureHeader] | None
    ) -> list[str]:
        assert scale
        is_png, channels = has_suffix(path, ".png"), len(values)
        if channels == 2 and not (like and len(like.values) == 2):  # scores, far more often
            raise InputError(f"{path} cannot hold an output of 2 channels; use .npy")
        if not is_png and channels % 2 == 0:
            raise InputError(f"{path} cannot hold {channels} channels: JPEG has no alpha; use .png")
        if not is_png and max(values.shape) > _JPEG_LONGEST_SIDE:
            raise InputError(f"{path} cannot be {max(values.shape)} pixels long; use .png")
        header = like.header if like else PictureHeader(None, False, False, None)
        is_deep = is_png and channels == 1 and (header.is_deep or scale == _WORD)
        levels = _WORD if is_deep else _BYTE
        pixels = np.nan_to_num(scale.mapped(values.astype(np.float32), levels)).clip(*levels)
        whole = np.moveaxis(pixels, 0, -1).round().astype(np.uint16 if is_deep else np.uint8)
        image, notes = Image.fromarray(whole[..., 0] if channels == 1 else whole), []
        if header.alpha and channels % 2:
            notes.append("with the input's alpha" if is_png else "without the input's alpha")
            if is_png:
                image.putalpha(header.alpha.resize(image.size, Image.Resampling.BICUBIC))
        profile = header.profile if header.is_grey == (channels < 3) else None
        settings = {} if is_png else {"quality": _JPEG_QUALITY, "subsampling": "4:4:4"}
        encoded = io.BytesIO()  # given a real file, Pillow writes past Python's buffer
        image.save(encoded, "PNG" if is_png else "JPEG", icc_profile=profile, **settings)
        with replacing(path) as file:
            file.write(encoded.getbuffer())
        return [f"{image.width}x{image.height} {'16-bit grey' if is_deep else image.mode}", *notes]


def _upright(path: Path) -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF, and in sRGB if it was in inks."""
    data = path.read_bytes()
    try:
        Image.open(io.BytesIO(data), formats=_FORMATS).verify()  # loading checks no sums
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_FORMATS))
        if image.mode == "CMYK" and (profile := image.info.pop("icc_profile", None)):
            srgb = ImageCms.createProfile("sRGB")
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    except UnidentifiedImageError as error:
        raise damaged(path, "PNG or JPEG", "") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has more pixels than Pillow will read") from error
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise damaged(path, "PNG or JPEG", error) from error
    return image


def _values(image: Image.Image, channels: int) -> Array:
    return np.moveaxis(np.atleast_3d(np.asarray(image.convert(_MODES[channels]))), -1, 0)


def _deep_values(image: Image.Image, channels: int) -> Array:
    """Pillow has no colour of 16 bits to convert to."""
    grey = np.asarray(image).clip(*_WORD)
    opaque = np.full_like(grey, _WORD.high)
    return np.stack([opaque if band == "A" else grey for band in _MODES[channels]])
