"""The named size thresholds that all devices share. Each device adds its own."""

from __future__ import annotations

from dataclasses import dataclass

MiB = 2**20
UNLIMITED = 2**62


@dataclass(frozen=True)
class Threshold:
    """A default value, and where it comes from."""

    value: int
    source: str


SHARED = {
    "conv.few_outputs": Threshold(4, "modelled: half of the narrowest tile"),
    "attention.window_keys": Threshold(512, "modelled: longer ones fill a matrix tile"),
    "conv.few_rows": Threshold(64, "modelled: no more than the rows of one tile"),
    "conv.reread_bytes": Threshold(
        UNLIMITED, "chosen: without tensor units, multiplies set the time"
    ),
    "conv.resident_bytes": Threshold(10 * MiB, "modelled: above it, 1% of the time saves most"),
    "conv.transient_bytes": Threshold(256 * MiB, "chosen: about what waiting adds to a peak"),
    "conv.cheap_scratch_bytes": Threshold(256 * MiB, "chosen: about what waiting adds to a peak"),
    "conv.direct_channels": Threshold(8, "modelled: fewer leave MLX's tiles mostly padding"),
    "conv.float16_depth_points": Threshold(4, "measured: six cost a video decoder 2 dB"),
    "conv.float16_phase_points": Threshold(
        6, "modelled: four cost an image decoder 3% of its time"
    ),
    "conv.float16_wide_columns": Threshold(0, "chosen: only a graph with volumes sets it"),
    "conv.volume_band_bytes": Threshold(0, "chosen: a Mac's memory is shared, and so kept free"),
    "conv.winograd_channels": Threshold(0, "chosen: the cost model decides"),
    "conv.winograd_positions": Threshold(0, "chosen: the cost model decides"),
    "index.narrow_elements": Threshold(2**31 - 2**16, "exact: int32, less a threadgroup's reach"),
    "group_norm.vector_positions": Threshold(4096, "modelled: fewer would leave threads idle"),
    "resize.fused_elements": Threshold(2**20, "modelled: below this, a launch costs most"),
    "resize.fused_taps": Threshold(4096, "modelled: longer loops leave few threads busy"),
    "rows.elements": Threshold(16384, "modelled: a longer row needs more than one threadgroup"),
    "scan.weights": Threshold(2**20, "modelled: one core reads these in a dozen launches' time"),
    "packed.resident_percent": Threshold(115, "chosen: biases fit, but for float32 blocks of 32"),
    "packed.expanded_bytes": Threshold(256 * MiB, "modelled: one window"),
    "memory.working_set_bytes": Threshold(UNLIMITED, "exact: the device's own, if it is present"),
    "memory.buffer_bytes": Threshold(UNLIMITED, "exact: the device's own, if it is present"),
    "memory.slab_bytes": Threshold(256 * MiB, "modelled: milliseconds of work in each launch"),
    "memory.carried_bytes": Threshold(2048 * MiB, "chosen: a quarter of the smallest Mac"),
    "memory.page_bytes": Threshold(16384, "exact: MLX's allocator"),
    "memory.unpaced_bytes": Threshold(0, "chosen: waits cost up to a tenth, and halve the peak"),
    "memory.workspace_bytes": Threshold(0, "exact: only NVIDIA's libraries take one"),
    "launch.flops": Threshold(UNLIMITED, "exact: only macOS has a watchdog"),
}
