"""What the compiler assumes about each target, and the size thresholds by which it chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx

from mlx_kiln.compiler.cost import chip_named
from mlx_kiln.errors import InputError
from mlx_kiln.ir.ops.conv import WINOGRAD_CHANNELS, WINOGRAD_POSITIONS
from mlx_kiln.runtime.targets import available
from mlx_kiln.settings import Machine

MiB = 2**20
UNLIMITED = 2**62


@dataclass(frozen=True)
class Threshold:
    value: int
    source: str


_SHARED = {
    "conv.few_outputs": Threshold(4, "modelled: half of the narrowest tile"),
    "attention.window_keys": Threshold(512, "modelled: longer ones fill a matrix tile"),
    "conv.few_rows": Threshold(64, "modelled: no more than the rows of one tile"),
    "conv.resident_bytes": Threshold(10 * MiB, "modelled: above it, 1% of the time saves most"),
    "conv.cheap_scratch_bytes": Threshold(256 * MiB, "chosen: about what waiting adds to a peak"),
    "conv.direct_channels": Threshold(8, "modelled: fewer leave MLX's tiles mostly padding"),
    "index.narrow_elements": Threshold(2**31 - 2**16, "exact: int32, less a threadgroup's reach"),
    "group_norm.vector_positions": Threshold(4096, "modelled: fewer would leave threads idle"),
    "resize.fused_elements": Threshold(2**20, "modelled: below this, a launch costs most"),
    "resize.fused_taps": Threshold(4096, "modelled: longer loops leave few threads busy"),
    "scan.weights": Threshold(2**20, "modelled: one core reads these in a dozen launches' time"),
    "packed.resident_percent": Threshold(115, "chosen: biases fit, but for float32 blocks of 32"),
    "packed.expanded_bytes": Threshold(256 * MiB, "modelled: one window"),
    "memory.working_set_bytes": Threshold(UNLIMITED, "exact: the device's own, if it is present"),
    "memory.buffer_bytes": Threshold(UNLIMITED, "exact: the device's own, if it is present"),
    "memory.page_bytes": Threshold(16384, "exact: MLX's allocator"),
    "memory.unpaced_bytes": Threshold(0, "chosen: waits cost up to a tenth, and halve the peak"),
    "memory.workspace_bytes": Threshold(0, "exact: only NVIDIA's libraries take one"),
    "launch.flops": Threshold(UNLIMITED, "exact: only macOS has a watchdog"),
}
_METAL = {
    **_SHARED,
    "group_norm.fused_elements": Threshold(
        32768, "modelled: a second read of this much comes from cache, and saves two launches"
    ),
    "group_norm.blocks": Threshold(512, "modelled: a dozen threadgroups for each of 40 cores"),
    "group_norm.apply_steps": Threshold(8, "modelled: spreads the loads of the affine"),
    "attention.score_bytes": Threshold(128 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.band_bytes": Threshold(256 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.plane_bytes": Threshold(128 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.winograd_channels": Threshold(WINOGRAD_CHANNELS, "exact: MLX's routing"),
    "conv.winograd_positions": Threshold(WINOGRAD_POSITIONS, "exact: MLX's routing"),
    "memory.window_bytes": Threshold(256 * MiB, "modelled: a wait costs under 1% of such a run"),
    "memory.slack_bytes": Threshold(256 * MiB, "modelled: one window"),
    "memory.window_percent": Threshold(25, "modelled: less work would not hide a wait"),
    "memory.slack_percent": Threshold(0, "modelled: a window's work hides the wait before it"),
    "launch.flops": Threshold(10**12, "modelled: half a second on a base M1"),
}
THRESHOLDS = {
    "metal": _METAL,
    "host": {
        **_METAL,
        "memory.window_bytes": Threshold(0, "exact: a launch runs at once"),
        "memory.page_bytes": Threshold(4096, "exact: MLX's allocator"),
    },
    "cuda": {
        **_SHARED,
        "group_norm.fused_elements": Threshold(65536, "measured: the variants cross above this"),
        "group_norm.blocks": Threshold(2048, "measured: no faster at half or at twice this"),
        "group_norm.apply_steps": Threshold(8, "measured: no faster at half or at twice this"),
        "attention.score_bytes": Threshold(256 * MiB, "measured: larger chunks are no faster"),
        "conv.band_bytes": Threshold(640 * MiB, "measured: slower at half and at twice this"),
        "conv.generated_depth": Threshold(512, "measured: faster at 512, and slower at 1,152"),
        "conv.generated_flops": Threshold(4 * 10**10, "measured: faster here, and slower at twice"),
        "conv.wave_results": Threshold(132 * 128**2, "exact: a tile for each of an H200's SMs"),
        "conv.direct_channels": Threshold(8, "measured: the variants cross about here"),
        "resize.fused_elements": Threshold(2**21, "measured: either takes under 0.1 ms here"),
        "memory.window_bytes": Threshold(512 * MiB, "measured: as fast as never waiting"),
        "memory.slack_bytes": Threshold(
            224 * MiB, "measured: 5% of the time, for a quarter of the peak"
        ),
        "memory.window_percent": Threshold(30, "modelled: 0.3 ms of work, while MLX frees"),
        "memory.slack_percent": Threshold(25, "measured: with less, a transformer is 8% slower"),
        "memory.workspace_bytes": Threshold(4 * MiB, "modelled: above what cuDNN and cuBLAS took"),
    },
}


def machine(target: str, overrides: Mapping[str, int]) -> Machine:
    names = sorted({name for table in THRESHOLDS.values() for name in table})
    for name, value in overrides.items():
        if name not in names:
            raise InputError(f"there is no threshold {name!r}; there are: {', '.join(names)}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise InputError(f"the threshold {name!r} must be a number from 0 up, not {value!r}")
    thresholds = {name: threshold.value for name, threshold in THRESHOLDS[target].items()}
    thresholds |= _device_limits(target)
    thresholds |= {name: int(min(value, UNLIMITED)) for name, value in overrides.items()}
    thresholds["index.narrow_elements"] = min(
        thresholds["index.narrow_elements"], _SHARED["index.narrow_elements"].value
    )
    heads = tuple(range(8, 129, 8)) if target == "cuda" else (64, 72, 80, 96, 128)
    is_here = target != "host" and target in available()
    device = str(mx.device_info(mx.gpu)["device_name"]) if is_here else ""
    chip = chip_named(device, "H100" if target == "cuda" else "M4 Max")
    hopper = target == "cuda" and _is_hopper()
    return Machine(target, chip, thresholds, frozenset(overrides), hopper, heads)


def _device_limits(target: str) -> dict[str, int]:
    if target == "metal" and mx.metal.is_available():
        info = mx.device_info(mx.gpu)
        return {
            "memory.working_set_bytes": int(info["max_recommended_working_set_size"]),
            "memory.buffer_bytes": int(info["max_buffer_length"]),
        }
    is_here = target == "host" or (target == "cuda" and mx.cuda.is_available())
    is_known = is_here and hasattr(mx, "get_memory_limit")  # which MLX 0.32.1 lacks
    return {"memory.working_set_bytes": mx.get_memory_limit()} if is_known else {}


def _is_hopper() -> bool:
    """Without an NVIDIA GPU, plans are made for the one whose thresholds were measured."""
    return not mx.cuda.is_available() or mx.device_info(mx.gpu)["compute_capability_major"] == 9
