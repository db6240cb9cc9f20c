"""Counts the memory that a program's weights take."""

from __future__ import annotations

from typing import NamedTuple

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.program import Program


class WeightBytes(NamedTuple):
    stored: int
    """The weights' own sizes, which a plan reports."""
    held: int
    """What stays allocated for them once they are loaded."""
    loading: int
    """The most that is allocated while they are repacked, one at a time."""


def weight_bytes(program: Program, device: Device) -> WeightBytes:
    sizes = [weight.type.nbytes for weight in program.held]
    held = loading = 0
    for weight, size in zip(program.held, sizes, strict=True):
        held += device.allocation(size)
        loading = max(loading, held + device.allocation(weight.making_bytes))
    return WeightBytes(sum(sizes), held, loading)
