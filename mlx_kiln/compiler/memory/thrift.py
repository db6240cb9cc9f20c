"""The settings under which a graph is planned, from those that spend most memory to the leanest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler.memory.expansions import sparing
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.settings import Settings

LADDERS = 2
"""Under these last ones, ever thinner strips are tried. Under the others, only the quickest way."""
_TENSORS_ALIVE = 3
"""A layer's operand, its result and a shortcut."""
_MOST_EXPANSION = 10
"""Winograd's scratch for a volume, over the layer's result."""
_SMALL_SHARE, _SMALL_BYTES = 128, 4 * 2**20
"""Weights this small beside the largest result are always kept, or every strip would make them."""
_WORKING_SET_SHARE = 16
_COARSENESS = 8
_ROOM_SHARES = {
    "conv.band_bytes": 1,
    "conv.cheap_scratch_bytes": 1,
    "memory.slack_bytes": 2,
    "memory.window_bytes": 2,
    "conv.resident_bytes": 64,
}
"""The thresholds that grow with the room for a layer, each with what that is divided by."""


def thriftier(graph: Graph, device: Device) -> Iterator[Device]:
    """Yield the device under ever leaner settings.

    At first, large volumes get what the device can spare. Then scratch is cheap up to three times
    the largest convolution result. Next, only small weights are kept larger than they came. Last,
    only variants with little scratch are taken.
    """
    largest = _largest_result(graph)
    cheap = max(device.threshold("conv.cheap_scratch_bytes"), _TENSORS_ALIVE * largest)
    settings = sparing(graph, device.settings).with_default("conv.cheap_scratch_bytes", cheap)
    if volumes := [node for node in graph.nodes if node.op == "conv" and node.rank == 5]:
        # Volumes spend float16's digits. Upsamplers, whose error nothing dilutes, save some, and
        # so do the coarsest layers, which take little of the time.
        wide = _main_width(volumes) // _COARSENESS + 1
        settings = settings.with_default("conv.float16_phase_points", 4)
        settings = settings.with_default("conv.float16_wide_columns", wide)
        if roomy := _roomy(graph, settings, largest):
            yield replace(device, settings=roomy)
    yield (device := replace(device, settings=settings))
    yield (device := with_plain_weights(graph, device))
    yield device.with_settings(is_frugal=True)


def with_plain_weights(graph: Graph, device: Device) -> Device:
    """Return the device under settings that keep only small weights larger than they came."""
    sizes = _largest_result(graph) // _SMALL_SHARE, device.threshold("conv.resident_bytes")
    plain = {"packed.expanded_bytes": 0, "conv.resident_bytes": min(*sizes, _SMALL_BYTES)}
    return device.with_settings(thresholds={**device.settings.thresholds, **plain})


def _largest_result(graph: Graph) -> int:
    return max((node.type.nbytes for node in graph.nodes if node.op == "conv"), default=0)


def _main_width(convs: Sequence[Node]) -> int:
    """Return the columns of the widest layer that has about the most multiplies."""
    most = max(map(multiplies, convs))
    return max(x.shape[-2] for x in convs if 4 * multiplies(x) >= 3 * most)


def _roomy(graph: Graph, settings: Settings, largest: int) -> Settings | None:
    """Return settings with fewer and taller slabs, since each repeats the work on two planes.

    Where a GroupNorm keeps tensors whole anyway, the scratch is no larger than one of them.
    """
    is_whole = any(node.op in ("group_norm", "norm_factors", "norm_sums") for node in graph.nodes)
    spare = settings.threshold("memory.working_set_bytes") // _WORKING_SET_SHARE
    wanted = largest if is_whole else _MOST_EXPANSION * largest
    room = min(wanted, spare, settings.threshold("conv.volume_band_bytes"))
    if room <= settings.threshold("conv.band_bytes") or "conv.band_bytes" in settings.overridden:
        return None
    for name, share in _ROOM_SHARES.items():
        settings = settings.with_default(name, max(settings.threshold(name), room // share))
    return settings
