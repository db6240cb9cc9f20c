"""The options that say how a picture, a sound or a volume becomes a tensor, and back."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import typer

from mlx_kiln.cli.options import parse_pairs, with_options
from mlx_kiln.ir import Array


class Range(NamedTuple):
    low: float
    high: float

    def mapped(self, values: Array, onto: Range) -> Array:
        """The values, moved so that this range becomes the other."""
        return (values - self.low) * ((onto.high - onto.low) / (self.high - self.low)) + onto.low

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"


class Layout(enum.Enum):
    FIRST = "channels-first"
    LAST = "channels-last"


class Grid(enum.Enum):
    """How an output volume of another size covers its input."""

    RESAMPLED = "resampled"
    TRIMMED = "trimmed"


@dataclass(frozen=True)
class MediaOptions:
    """Each dict is by a tensor's name, and its key `None` stands for every other tensor."""

    input_ranges: dict[str | None, Range]
    output_ranges: dict[str | None, Range]
    means: dict[str | None, tuple[float, ...]]
    deviations: dict[str | None, tuple[float, ...]]
    layout: Layout | None
    resize: bool
    sample_rate: int | None
    grid: Grid | None


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.split(",")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(text)
    return numbers


def _range(text: str) -> Range:
    low, high = _numbers(text)
    if low == high:
        raise ValueError(text)
    return Range(low, high)


def _divisors(text: str) -> tuple[float, ...]:
    if not all(numbers := _numbers(text)):
        raise ValueError(text)
    return numbers


def media_options(
    input_range: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]LOW,HIGH",
            help="What the model takes black and white to be. Default: 0,1 for a picture, "
            "-1,1 for a sound, and a volume's own values.",
        ),
    ] = None,
    output_range: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]LOW,HIGH",
            help="What the model gives for black and white. Default: as for the input.",
        ),
    ] = None,
    mean: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]R,G,B", help="Subtract this from the scaled input."),
    ] = None,
    std: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]R,G,B", help="Then divide it by this.")
    ] = None,
    layout: Annotated[
        Layout | None, typer.Option(help="Where the channels are. Default: as the shapes show.")
    ] = None,
    resize: Annotated[
        bool, typer.Option("--resize", help="Resize a picture to the model's fixed size.")
    ] = False,
    sample_rate: Annotated[
        int | None,
        typer.Option(metavar="HZ", min=1, max=2**24, help="Of an output. Default: the input's."),
    ] = None,
    grid: Annotated[
        Grid | None,
        typer.Option(help="Of a NIfTI output whose size differs. Default: as the sizes suggest."),
    ] = None,
) -> MediaOptions:
    return MediaOptions(
        parse_pairs("--input-range takes two different numbers, as in -1,1", input_range, _range),
        parse_pairs("--output-range takes two different numbers, as in -1,1", output_range, _range),
        parse_pairs("--mean takes one number, or one for each channel", mean, _numbers),
        parse_pairs("--std takes a number other than 0, or one for each channel", std, _divisors),
        layout,
        resize,
        sample_rate,
        grid,
    )


with_media_options = with_options("media", media_options)
