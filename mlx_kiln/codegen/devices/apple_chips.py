"""Apple's chips: their peak rates, and the shares of those that real code reaches."""

from __future__ import annotations

import re
from typing import NamedTuple

from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.work import Unit


class Peak(NamedTuple):
    """A chip's data sheet."""

    cores: int
    teraflops: float
    gigabytes: float
    has_tensor_units: bool = False


class Shares(NamedTuple):
    """What code reaches. The defaults are those that `python -m benchmarks.mac_timings` fits."""

    product: float = 0.69
    """`mx.matmul`, of the peak rate."""
    tensor_product: float = 0.91
    """The same on tensor units, of theirs."""
    conv: float = 0.89
    """MLX's convolution, of the peak rate."""
    packed: float = 0.85
    """A quantised product, of a dense one's rate."""
    attention: float = 0.83
    """MLX's one-launch attention, of the same."""
    simple_pass: float = 0.76
    """Custom kernels, and MLX's copies, elementwise ops and layer norm, of the bandwidth."""
    slow_pass: float = 0.39
    """The passes of MLX's GroupNorm and its Winograd, of those others' rate."""


_TENSOR_GAIN = 3.66
"""The peak of an M5's tensor units in half, over that of its other units."""
_TILE, _TENSOR_TILE, _HALO_TILE, _SCALAR = 0.6, 0.4, 0.5, 0.3
"""Guesses at our own kernels' shares. A tuned custom tile is published at 0.67."""
_TF32 = 0.8
"""A guess at a shortened float32 product's share of the rate in half."""
_LAUNCH_SECONDS = 10e-6
_TENSOR_MACOS, _TENSOR_GENERATION = (26, 2), 17

_FULL = {
    "M1": Peak(8, 2.6, 68),
    "M1 Pro": Peak(16, 5.2, 200),
    "M1 Max": Peak(32, 10.4, 400),
    "M1 Ultra": Peak(64, 21, 800),
    "M2": Peak(10, 3.6, 100),
    "M2 Pro": Peak(19, 6.8, 200),
    "M2 Max": Peak(38, 13.5, 400),
    "M2 Ultra": Peak(76, 27.2, 800),
    "M3": Peak(10, 3.5, 100),
    "M3 Pro": Peak(18, 6.4, 150),
    "M3 Max": Peak(40, 14.2, 400),
    "M3 Ultra": Peak(80, 28, 819),
    "M4": Peak(10, 4.1, 120),
    "M4 Pro": Peak(20, 8.2, 273),
    "M4 Max": Peak(40, 16.4, 546),
    "M5": Peak(10, 4.1, 153, True),
    "M5 Pro": Peak(20, 8.2, 307, True),
    "M5 Max": Peak(40, 16.4, 614, True),
}
_BINNED_CORES = {8: 7, 10: 8, 16: 14, 18: 14, 19: 16, 20: 16, 32: 24, 38: 30, 40: 32, 64: 48}
_BINNED_CORES |= {76: 60, 80: 60}
_NARROWER = {"M3 Max": (30, 300), "M4 Max": (32, 410), "M5 Max": (32, 460)}
"""The cores and the bandwidth of the smaller bins that also have less memory bus."""


def _with_smaller_bin(name: str, full: Peak) -> dict[str, Peak]:
    cores, gigabytes = _NARROWER.get(name, (_BINNED_CORES[full.cores], full.gigabytes))
    smaller = Peak(cores, full.teraflops * cores / full.cores, gigabytes, full.has_tensor_units)
    return {name: full, f"{name} {cores}c": smaller}


PEAKS = {k: x for name, full in _FULL.items() for k, x in _with_smaller_bin(name, full).items()}


def apple_chip(name: str, peak: Peak, shares: Shares) -> Chip:
    """Derive a chip's real rates from its peak ones."""
    plain = {
        Unit.SCALAR: _SCALAR,
        Unit.HALO_TILE: _HALO_TILE,
        Unit.SIMDGROUP_TILE: _TILE,
        Unit.STOCK_MATMUL: shares.product,
        Unit.STOCK_CONV: shares.conv,  # which never takes the tensor units
    }
    rates = {unit: (share * peak.teraflops,) * 2 for unit, share in plain.items()}
    shortened = {}
    if peak.has_tensor_units:
        tensor = _TENSOR_GAIN * peak.teraflops
        rates[Unit.TENSOR_TILE] = (_TENSOR_TILE * tensor,) * 2
        rates[Unit.STOCK_MATMUL] = (shares.tensor_product * tensor, rates[Unit.STOCK_MATMUL][1])
        shortened[Unit.STOCK_MATMUL] = _TF32 * shares.tensor_product * tensor
    return Chip(
        name,
        peak.cores,
        {unit: (half, wide) for unit, (half, wide) in rates.items()},
        shortened,
        gigabytes=shares.simple_pass * peak.gigabytes,
        stock_gigabytes=shares.simple_pass * peak.gigabytes,
        instructions=_SCALAR * 1e12 * peak.teraflops,
        launch_seconds=_LAUNCH_SECONDS,
        host_seconds={},
    )


def reaches_tensor_units(architecture: str, macos: str) -> bool:
    """Whether kernels reach tensor units on a GPU such as "applegpu_g17s", under such as "26.2"."""
    found = re.search(r"(\d+)([a-z])$", architecture)
    version = tuple(int(part) for part in re.findall(r"\d+", macos))
    is_new = found is not None and int(found[1]) >= _TENSOR_GENERATION + (found[2] == "p")
    return is_new and version >= _TENSOR_MACOS
