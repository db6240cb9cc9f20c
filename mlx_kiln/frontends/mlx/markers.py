"""Ops that the exporter cannot show, marked in MLX's graph by a `Depends` that changes no value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast, get_args

import mlx.core as mx

from mlx_kiln.frontends.interpolate import Interpolation, Mode
from mlx_kiln.frontends.mlx.dialect import Primitive, converter
from mlx_kiln.frontends.mlx.tape import Record
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.taps import resampled


def marked_stop_gradient(stopped: mx.array, x: mx.array) -> Any:
    """The exporter drops the stop, which leaves an array that depends on itself."""
    return mx.depends(stopped, x)


def marked_resize(resized: mx.array, x: mx.array, request: Interpolation) -> mx.array:
    """Each setting is the start of an empty range."""
    mode = get_args(Mode).index(request.mode)
    settings = map(float, (mode, request.align_corners, request.antialias, *request.scales))
    marked: Any = mx.depends(resized, [x, *(mx.arange(number, number) for number in settings)])
    return cast(mx.array, marked)


def unmarked(primitives: Sequence[Record]) -> Iterator[Record]:
    """The records, with each marker replaced by the op that it stands for."""
    settings = {}
    for record in primitives:
        inputs = record["inputs"]
        if record["name"] == "Arange" and record["arguments"]:
            settings[record["outputs"][0][0]] = record["arguments"][0]
        elif record["name"] == "Depends" and len(record["outputs"]) == 1:
            if inputs[1:] == inputs[:1]:
                record = record | {"name": "StopGradient", "inputs": inputs[:1]}
            elif len(inputs) > 5 and all(name in settings for name, *_ in inputs[2:]):
                mode, corners, antialias, *scales = (settings[name] for name, *_ in inputs[2:])
                arguments = scales, get_args(Mode)[int(mode)], bool(corners), bool(antialias)
                record = record | {"name": "Resize", "inputs": inputs[1:2], "arguments": arguments}
        yield record


@converter("Resize")
def resize(b: Builder, p: Primitive, *settings: Any) -> Node:
    (x,) = p.operands
    return resampled(b, x, Interpolation(x.shape, p.shape[2:], *settings).taps())
