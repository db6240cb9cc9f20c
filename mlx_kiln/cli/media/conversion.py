"""Turns a file's content into the tensor that a model takes, and an output into a file."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlx_kiln.cli.media.axes import Axes, readings
from mlx_kiln.cli.media.medium import Content, Medium, medium_of
from mlx_kiln.cli.media.options import MediaOptions, Range
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, DType, TensorType
from mlx_kiln.ir.types import DYNAMIC

_Value = TypeVar("_Value")

_OVERSHOOT = 0.25
"""An upscaler rings a little past its range. Further than this share, the range is suspect."""


class _Input(NamedTuple):
    name: str
    axes: Axes
    content: Content[Any]


class Converter:
    """Remembers the first input of each medium, which outputs of that medium take after."""

    def __init__(
        self, options: MediaOptions, inputs: Collection[str] = (), outputs: Collection[str] = ()
    ) -> None:
        self._options = options
        self._first: dict[str, _Input] = {}
        for kind, known, given in (
            ("input", inputs, (*options.input_ranges, *options.means, *options.deviations)),
            ("output", outputs, options.output_ranges),
        ):
            if name := next((x for x in given if x and x not in known), None):
                listed = ", ".join(map(repr, known))
                raise InputError(f"there is no {kind} {name!r}. The model has {listed}")

    def read(self, path: Path, name: str, type_: TensorType) -> Array:
        medium = medium_of(path, self._options)
        shape = type_.shape if type_.ranked else (1, *[DYNAMIC] * (medium.rank + 1))
        ways = [x for x in readings(shape, medium, self._options.layout) if x.batch in (1, DYNAMIC)]
        if not ways:
            raise InputError(f"{path} is a {medium.name}, and the input {name!r} is {type_}")
        axes = ways[0]
        is_batch = medium.channels_can_be_batch and (axes.batch, axes.channels) == (DYNAMIC, 1)
        wanted = TensorType(type_.dtype, (DYNAMIC if is_batch else axes.channels, *axes.sizes))
        content = medium.read(path, wanted, self._first_content(medium))
        values, notes = self._scaled(content, medium, name, type_.dtype)
        batched = values[:, None] if is_batch else values[None]
        fitting = (x for x in ways if type_.admits(x.arranged(batched).shape))
        if (fit := next(fitting, None)) is None:
            sizes = "x".join(map(str, values.shape[1:]))
            raise InputError(
                f"{path} has {len(values)} channel{'s' * (len(values) > 1)} of size {sizes}, "
                f"and the input {name!r} is {type_}"
            )
        self._first.setdefault(medium.name, _Input(name, fit, content))
        tensor = fit.arranged(batched)
        as_typed = TensorType(type_.dtype, tensor.shape)
        print(f"read {path} as {name!r}: {', '.join([str(as_typed), *content.notes, *notes])}")
        return tensor

    def _scaled(
        self, content: Content[Any], medium: Medium[Any], name: str, dtype: DType
    ) -> tuple[Array, list[str]]:
        values, notes = content.values, [f"{content.scale} unscaled"]
        floats = np.float32 if dtype.is_float and dtype is not DType.f64 else np.float64
        wanted = _for(name, self._options.input_ranges) or medium.usual_range(dtype, len(values))
        if wanted and wanted != content.scale:
            values = content.scale.mapped(values.astype(floats), wanted)
            notes = [f"{content.scale} scaled to {wanted}"]
        for flag, words, apply, given in (
            ("--mean", "less", np.subtract, self._options.means),
            ("--std", "over", np.divide, self._options.deviations),
        ):
            if numbers := _for(name, given):
                if len(numbers) not in (1, len(values)):
                    raise InputError(
                        f"{flag} has {len(numbers)} numbers for {len(values)} channels"
                    )
                values = apply(values.T, np.array(numbers, floats)).T
                notes.append(f"{words} {','.join(f'{x:g}' for x in numbers)}")
        if dtype.is_float:
            return values.astype(floats, copy=False), notes
        return values.round() if wanted and values.dtype.kind == "f" else values, notes

    def _first_content(self, medium: Medium[Any]) -> Content[Any] | None:
        first = self._first.get(medium.name)
        return first.content if first else None

    def require_scaling_used(self) -> None:
        """Arrays reach the model as they are, so an option that would scale them is an error."""
        options = self._options
        if not self._first and (options.input_ranges or options.means or options.deviations):
            raise InputError(
                "--input-range, --mean and --std are for a picture, a sound or a volume, "
                "and no input is one"
            )

    def check_writable(self, path: Path) -> None:
        medium = medium_of(path, self._options)
        medium.check_writable(path, self._first_content(medium))

    def write(self, path: Path, name: str, tensor: Array) -> None:
        medium = medium_of(path, self._options)
        source, axes, like = self._first.get(medium.name, (None, None, None))
        values, dtype = self._channels_first(tensor, medium, axes), DType.of(tensor)
        if values is None:
            raise InputError(
                f"the output {name!r} is {TensorType(dtype, tensor.shape)}, which is "
                f"not one {medium.name}: write it to a .npy file"
            )
        usual = medium.usual_range(dtype, len(values))
        inherited = usual and dtype.is_float and _for(source, self._options.input_ranges)
        scale = _for(name, self._options.output_ranges) or inherited or usual
        notes = medium.write(path, values, scale, like)
        scaling = f"{scale} as full scale" if scale and (usual or like) else "unscaled"
        print(f"wrote {path}: {', '.join([*notes, scaling])}")
        if scale and usual:
            _warn_if_out_of_range(name, values, scale)

    def _channels_first(
        self, tensor: Array, medium: Medium[Any], given: Axes | None
    ) -> Array | None:
        while tensor.ndim > medium.rank + 2 and 1 in tensor.shape[:3]:  # as one frame of a video
            tensor = tensor.squeeze(tensor.shape.index(1))
        ways = readings(tensor.shape, medium, self._options.layout)
        if given and tensor.ndim == len(given.shape):
            ways.sort(key=lambda axes: axes.layout is not given.layout)
        if not ways or not tensor.size:
            return None
        values = ways[0].channels_first(tensor)
        if ways[0].batch == 1:
            return np.asarray(values[0])
        if ways[0].channels == 1 and medium.channels_can_be_batch:
            return values[:, 0]
        return values if medium.holds_batches else None


def _for(name: str | None, given: Mapping[str | None, _Value]) -> _Value | None:
    return given.get(name, given.get(None))


def _warn_if_out_of_range(name: str, values: Array, scale: Range) -> None:
    found = Range(float(values.min()), float(values.max()))
    margin = _OVERSHOOT * abs(scale.high - scale.low)
    if found.low < min(scale) - margin or found.high > max(scale) + margin:
        print(
            f"warning: {name!r} spans {found}, far outside {scale}. "
            "If the model has another range, give it with --output-range LOW,HIGH.",
            file=sys.stderr,
        )
