"""Turns a picture into a model's channels and sizes, and back."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mlx_kiln.cli.media.medium import Content, Medium
from mlx_kiln.cli.media.options import Range
from mlx_kiln.cli.media.picture_files import MODES, Picture, format_of, read_picture, write_picture
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, DType, Shape, TensorType
from mlx_kiln.ir.types import DYNAMIC

_UNIT, _BYTE, _WORD = Range(0, 1), Range(0, 255), Range(0, 65535)
_LUMA = np.array([19595, 38470, 7471]) / 2**16
"""ITU-R 601's shares of red, green and blue in grey."""
_SAMPLES: dict[str, tuple[type[np.integer], ...]] = {
    "PNG": (np.uint8, np.uint16),
    "TIFF": (np.uint8, np.uint16, np.int32, np.uint32),
    "WEBP": (np.uint8,),
    "JPEG": (),
}
"""The types that each format holds exactly."""


@dataclass(frozen=True)
class PictureHeader:
    source: Picture
    alpha: Array | None = None
    """From 0 to 1, where the model does not take it."""
    is_labels: bool = False


class Pictures(Medium[PictureHeader]):
    name, rank, channels = "picture", 2, MODES
    channels_can_be_batch = False

    def usual_range(self, dtype: DType, channels: int) -> Range | None:
        """One channel of any other integers holds labels."""
        if dtype.is_float or dtype is DType.bool:
            return _UNIT
        if dtype is DType.u16:
            return _WORD
        return _BYTE if dtype is DType.u8 or channels > 1 else None

    def read(
        self, path: Path, wanted: TensorType, like: Content[PictureHeader] | None
    ) -> Content[PictureHeader]:
        picture, channels = read_picture(path), wanted.shape[0]
        size, notes = self._size(path, picture, wanted.shape[1:])
        if (labels := self._labels(path, picture, wanted)) is not None:
            scale = self.usual_range(wanted.dtype, 1) or Range(0, max(1, labels.max()))
            header = PictureHeader(picture, is_labels=True)
            return Content(_nearest(labels, size)[None], scale, header, ("labels", *notes))
        pixels, scale = _resized(picture.pixels, size), _full_scale(picture)
        colours, alpha = np.split(pixels, [1 if _is_grey(picture) else 3], -1)
        channels = colours.shape[-1] if channels == DYNAMIC else channels
        if channels < 3 and not _is_grey(picture):
            notes.append("made grey")
            colours = (colours @ _LUMA)[..., None]
            colours = np.floor(colours + 0.5) if picture.bits <= 8 else colours
        bands = [np.broadcast_to(colours, (*size, 1 if channels < 3 else 3))]
        if channels % 2 == 0:
            bands.append(alpha if alpha.size else np.full((*size, 1), scale.high))
        aside = alpha / np.float32(scale.high) if alpha.size and channels % 2 else None
        values = np.moveaxis(np.concatenate(bands, -1), -1, 0)
        return Content(values, scale, PictureHeader(picture, aside), tuple(notes))

    def _size(self, path: Path, picture: Picture, wanted: Shape) -> tuple[Shape, list[str]]:
        own = height, width = picture.pixels.shape[:2]
        size = tuple(x if fixed == DYNAMIC else fixed for x, fixed in zip(own, wanted, strict=True))
        if size != own and not self.options.resize:
            raise InputError(
                f"{path} is {width}x{height}, and the model takes only "
                f"{size[1]}x{size[0]}: add --resize, or export the model for any size"
            )
        return size, [f"resized from {width}x{height}"] * (size != own)

    def _labels(self, path: Path, picture: Picture, wanted: TensorType) -> Array | None:
        """[height, width], if the picture holds classes, or the model takes nothing else."""
        channels, dtype, first = wanted.shape[0], wanted.dtype, picture.pixels[..., 0]
        takes_labels = self.usual_range(dtype, 1) is None
        if dtype.is_float or channels not in (1, DYNAMIC):
            return None
        has_colour = not _is_grey(picture) and (picture.pixels[..., :3] != first[..., None]).any()
        is_classes = takes_labels or (has_colour and channels == 1)
        if picture.classes is not None and is_classes:
            return np.asarray(picture.classes != 0 if dtype is DType.bool else picture.classes)
        if has_colour and takes_labels and channels == 1:
            raise InputError(
                f"{path} has colours, and the model takes labels: save it in grey or with a palette"
            )
        is_binary = dtype is DType.bool and first.max() <= 1
        return first if (takes_labels or is_binary) and not has_colour else None

    def write(
        self, path: Path, values: Array, scale: Range | None, like: Content[PictureHeader] | None
    ) -> list[str]:
        pixels, channels = np.moveaxis(values, 0, -1), len(values)
        if channels == 2 and not (like and len(like.values) == 2):  # scores, far more often
            raise InputError(f"{path} cannot hold an output of 2 channels; use .npy")
        if format_of(path) == "JPEG" and channels % 2 == 0:
            raise InputError(f"{path} cannot hold {channels} channels: JPEG has no alpha; use .png")
        header = like.header if like else None
        if scale:
            picture, notes = _in_levels(path, pixels, scale, header)
        else:
            picture, notes = _as_labels(path, pixels, header), []
        write_picture(path, picture)
        height, width, bands = picture.pixels.shape
        kind = f"{MODES[bands] if scale else 'labels'} of {picture.pixels.dtype}"
        is_usual = scale and picture.pixels.dtype == np.uint8
        return [f"{width}x{height} {MODES[bands] if is_usual else kind}", *notes]


def _is_grey(picture: Picture) -> bool:
    return bool(picture.pixels.shape[-1] < 3)


def _full_scale(picture: Picture) -> Range:
    """Floats, signed integers and those of 32 bits are measurements, and are taken as they are."""
    has_levels = picture.pixels.dtype in (np.uint8, np.uint16)
    return Range(0, 2 ** max(8, picture.bits) - 1) if has_levels else _UNIT


def _nearest(labels: Array, size: Shape) -> Array:
    pairs = zip(labels.shape, size, strict=True)
    return labels[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


def _resized(pixels: Array, size: Shape, how: int = Image.Resampling.LANCZOS) -> Array:
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return np.atleast_3d(np.asarray(image.resize((size[1], size[0]), how)))
    bands = (Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(pixels, -1, 0))
    resized = np.dstack([np.asarray(band.resize((size[1], size[0]), how)) for band in bands])
    return resized.clip(*_WORD) if pixels.dtype == np.uint16 else resized


def _as_labels(path: Path, labels: Array, like: PictureHeader | None) -> Picture:
    for dtype in _SAMPLES[format_of(path)]:
        if np.array_equal(stored := labels.astype(dtype), labels):
            has_palette = (
                like and like.is_labels and dtype is np.uint8 and format_of(path) != "WEBP"
            )
            return Picture(stored, palette=like.source.palette if like and has_palette else None)
    raise InputError(
        f"{path} cannot hold labels from {labels.min()} to {labels.max()} exactly: "
        "use .png up to 65535, .tif or .npy, or give --output-range"
    )


def _in_levels(
    path: Path, pixels: Array, scale: Range, like: PictureHeader | None
) -> tuple[Picture, list[str]]:
    """With as many bits as the input or the output's type has, where the format holds them."""
    form, channels, notes = format_of(path), pixels.shape[-1], []
    source = like.source if like and not like.is_labels else None
    inherits = source is not None and pixels.dtype.kind == "f"
    is_deep = scale == _WORD or bool(source and inherits and source.bits > 8)
    if source and inherits and form == "TIFF" and _full_scale(source) == _UNIT:
        levels, dtype = _UNIT, DType.f32
    elif is_deep and np.uint16 in _SAMPLES[form]:
        levels, dtype = _WORD, DType.u16
    else:
        levels, dtype = _BYTE, DType.u8
        notes += ["cut to 8 bits"] * is_deep
    pixels = scale.mapped(pixels.astype(np.float32), levels)
    if like and like.alpha is not None and channels % 2:
        notes.append(f"{'without' if form == 'JPEG' else 'with'} the input's alpha")
        if form != "JPEG":
            alpha = _resized(like.alpha, pixels.shape[:2], Image.Resampling.BICUBIC)
            pixels = np.dstack([pixels, alpha * levels.high])
    if not dtype.is_float:
        pixels = np.nan_to_num(pixels).clip(*levels).round()
    profile = source.profile if source and _is_grey(source) == (channels < 3) else None
    return Picture(pixels.astype(dtype.numpy), profile), notes
