"""Runs kernels on an Apple GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.kernel import MIN_ELEMENTS, SIZES, Launch

Launcher = Callable[..., list[mx.array]]
"""Takes the operands of a launch, and returns its results."""


def sizes_buffer(launch: Launch) -> mx.array:
    padding = (0,) * (MIN_ELEMENTS - len(launch.sizes))
    return mx.array(launch.sizes + padding, mx.int32)


def launcher(launch: Launch) -> Launcher:
    kernel = launch.kernel
    function: Any = mx.fast.metal_kernel(
        kernel.name, [*kernel.inputs, SIZES], list(kernel.outputs), kernel.body, kernel.header
    )
    sizes = sizes_buffer(launch)
    geometry = {
        "output_shapes": [result.shape for result in launch.results],
        "output_dtypes": [result.dtype.mlx for result in launch.results],
        "grid": (launch.threads, 1, 1),
        "threadgroup": (launch.threadgroup, 1, 1),
    }
    return lambda *operands: function(inputs=[*operands, sizes], **geometry)


def launchers(launches: Sequence[Launch]) -> list[Launcher]:
    return [launcher(launch) for launch in launches]
