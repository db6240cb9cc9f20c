"""WAV and FLAC files, through soundfile."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from mlx_kiln.cli.media.medium import Content, Medium, damaged
from mlx_kiln.cli.media.options import Range
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Array, DType, TensorType
from mlx_kiln.ir.types import DYNAMIC

_FULL_SCALE = Range(-1, 1)
_KINDS = "WAV or FLAC"
_WITH_LENGTHS = ("WAV", "WAVEX", "RF64", "W64", "FLAC", "AIFF", "CAF", "AU")
"""The formats in which a file that was cut short can be told from a whole one."""
_UNKNOWN_FRAMES = 2**62
_FLOATS = ("FLOAT", "DOUBLE")
_UNMET_CLAIM = re.compile(r"(data|SSND) : (?P<claimed>\d+) \(should be (?P<found>\d+)")
_STREAMED_BYTES = 0x7FFF0000
"""A program that writes to a pipe cannot know the length, and claims at least this."""


@dataclass(frozen=True)
class SoundHeader:
    rate: int
    subtype: str


class Sounds(Medium[SoundHeader]):
    name, rank, channels = "sound", 1, range(1, 33)

    def usual_range(self, dtype: DType, channels: int) -> Range:
        return _FULL_SCALE if dtype.is_float else Range(-(2**15), 2**15)

    def read(
        self, path: Path, wanted: TensorType, like: Content[SoundHeader] | None
    ) -> Content[SoundHeader]:
        data, channels = path.read_bytes(), wanted.shape[0]
        floats = "float64" if wanted.dtype is DType.f64 else "float32"
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                if sound.format not in _WITH_LENGTHS or sound.frames >= _UNKNOWN_FRAMES:
                    raise damaged(path, _KINDS, f"it is {sound.format}, and gives no length")
                values = sound.read(sound.frames, floats, always_2d=True).T
                header = SoundHeader(sound.samplerate, sound.subtype)
                is_short = _is_cut_short(data, sound.format, values.shape[1])
        except (soundfile.LibsndfileError, MemoryError) as error:
            raise damaged(path, _KINDS, getattr(error, "error_string", error)) from error
        if is_short:
            raise damaged(path, _KINDS, f"it is cut short after {values.shape[1]} samples")
        if not values.size:
            raise damaged(path, _KINDS, "it holds no samples")
        notes = [f"{header.rate} Hz"]
        if channels not in (DYNAMIC, len(values)) and 1 in (channels, len(values)):
            notes.append("mixed down to mono" if channels == 1 else "repeated in each channel")
            values = values.mean(0, keepdims=True).repeat(channels, 0)
        return Content(values, _FULL_SCALE, header, tuple(notes))

    def check_writable(self, path: Path, like: Content[SoundHeader] | None) -> None:
        self._rate(path, like)

    def _rate(self, path: Path, like: Content[SoundHeader] | None) -> int:
        if rate := self.options.sample_rate or (like and like.header.rate):
            return rate
        raise InputError(f"{path} needs --sample-rate, since no input is a sound")

    def write(
        self, path: Path, values: Array, scale: Range | None, like: Content[SoundHeader] | None
    ) -> list[str]:
        assert scale
        form, subtype = path.name.rpartition(".")[2].upper(), "PCM_16"
        if like and soundfile.check_format(form, like.header.subtype):
            subtype = like.header.subtype
        elif like and like.header.subtype in ("PCM_32", *_FLOATS):
            subtype = "PCM_24"  # FLAC's deepest
        samples, rate = scale.mapped(values.astype(np.float64), _FULL_SCALE), self._rate(path, like)
        if subtype not in _FLOATS:
            samples = np.nan_to_num(samples).clip(*_FULL_SCALE)
        encoded = io.BytesIO()  # an error in libsndfile's own writes would be lost
        try:
            soundfile.write(encoded, samples.T, rate, subtype, format=form)
        except soundfile.LibsndfileError as error:
            what = f"{len(values)} channels of {subtype} at {rate} Hz"
            raise InputError(f"{path} cannot hold {what}: {error.error_string}") from error
        with replacing(path) as file:
            file.write(encoded.getbuffer())
        channels = {1: "mono", 2: "stereo"}.get(len(values), f"{len(values)} channels")
        return [f"{values.shape[1] / rate:.2f} s at {rate} Hz", channels, subtype]


class _SeemingLonger(io.BytesIO):
    """A file that reports more bytes than it has."""

    def __init__(self, data: bytes, length: int) -> None:
        super().__init__(data)
        self._length = max(length, len(data))

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(self._length + offset)
        return super().seek(offset, whence)


def _is_cut_short(data: bytes, form: str, frames: int) -> bool:
    """Whether the header claims more than the frames that were read.

    libsndfile reports no more than the file has room for, so it is shown two longer ones. Where
    their counts agree, they are the header's. RF64 exists to hold longer lengths.
    """
    if form == "W64":  # whose length libsndfile never reads
        return int.from_bytes(data[16:24], "little") > len(data)
    # A compressed sound that ends inside its last block has all its frames, and only the log tells.
    claim = _UNMET_CLAIM.search(soundfile.info(io.BytesIO(data)).extra_info)
    if claim and int(claim["found"]) < int(claim["claimed"]) < _STREAMED_BYTES:
        return True
    short, long = (
        soundfile.info(_SeemingLonger(data, length))
        for length in (_STREAMED_BYTES, 2**10 * _STREAMED_BYTES)
    )
    return bool(frames < long.frames and (short.frames == long.frames or form == "RF64"))
