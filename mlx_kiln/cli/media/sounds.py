"""WAV files, through soundfile."""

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
from mlx_kiln.ir import Array, DType, Shape
from mlx_kiln.ir.types import DYNAMIC

_FULL_SCALE = Range(-1, 1)
_FLOATS = ("FLOAT", "DOUBLE")
_SHORT_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_BYTES = 0x7FFF0000
"""A program that writes to a pipe cannot know the length, and claims at least this."""


@dataclass(frozen=True)
class SoundHeader:
    rate: int
    subtype: str


class Sounds(Medium[SoundHeader]):
    name, rank, channels = "sound", 1, range(1, 33)

    def usual_range(self, dtype: DType) -> Range:
        return Range(-(2**15), 2**15) if dtype is DType.i16 else _FULL_SCALE

    def read(self, path: Path, wanted: Shape) -> Content[SoundHeader]:
        try:
            with soundfile.SoundFile(io.BytesIO(path.read_bytes())) as sound:
                values = sound.read(sound.frames, "float32", always_2d=True).T
                header, log = SoundHeader(sound.samplerate, sound.subtype), sound.extra_info
        except soundfile.LibsndfileError as error:
            raise damaged(path, "WAV", error.error_string) from error
        # libsndfile reads what there is of a file that was cut short, and only logs it.
        if (short := _SHORT_DATA.search(log)) and int(short[1]) < _STREAMED_BYTES:
            raise damaged(path, "WAV", f"it holds {short[2]} of its {short[1]} bytes of samples")
        if not values.size:
            raise damaged(path, "WAV", "it holds no samples")
        notes = [f"{header.rate} Hz"]
        if wanted[0] not in (DYNAMIC, len(values)) and 1 in (wanted[0], len(values)):
            notes.append("mixed down to mono" if wanted[0] == 1 else "repeated in each channel")
            values = values.mean(0, keepdims=True).repeat(wanted[0], 0)
        return Content(values, _FULL_SCALE, header, tuple(notes))

    def check_writable(self, path: Path, like: Content[SoundHeader] | None) -> None:
        self._rate(path, like)

    def _rate(self, path: Path, like: Content[SoundHeader] | None) -> int:
        if rate := self.options.sample_rate or (like and like.header.rate):
            return rate
        raise InputError(f"{path} needs --sample-rate, since no input is a WAV file")

    def write(
        self, path: Path, values: Array, scale: Range | None, like: Content[SoundHeader] | None
    ) -> list[str]:
        assert scale
        inherits = like and soundfile.check_format("WAV", like.header.subtype)
        subtype = like.header.subtype if like and inherits else "PCM_16"
        samples, rate = scale.mapped(values.astype(np.float64), _FULL_SCALE), self._rate(path, like)
        if subtype not in _FLOATS:
            samples = np.nan_to_num(samples).clip(*_FULL_SCALE)
        encoded = io.BytesIO()  # an error in libsndfile's own writes would be lost
        soundfile.write(encoded, samples.T, rate, subtype, format="WAV")
        with replacing(path) as file:
            file.write(encoded.getbuffer())
        channels = {1: "mono", 2: "stereo"}.get(len(values), f"{len(values)} channels")
        return [f"{values.shape[1] / rate:.2f} s at {rate} Hz", channels, subtype]
