"""The implicit-GEMM convolution, for any number of spatial axes."""

from __future__ import annotations

from collections.abc import Mapping

from mlx_kiln.codegen.expressions import Expressions
from mlx_kiln.codegen.index_maps import INDEX_MAPS, chosen, lane_limit
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.norms import PARTIALS, Sweep, partials_type
from mlx_kiln.codegen.snippet import Position, Snippet, size
from mlx_kiln.codegen.tiles import hopper_tile, simdgroup_tile
from mlx_kiln.codegen.windows import into_registers, window_gather, window_origin
from mlx_kiln.codegen.writer import KernelWriter
from mlx_kiln.ir import Graph, Node, Settings
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.types import ceil_div

_HOPPER_LANES = 8
_HOPPER_ALIGNMENT = 1024


class ConvLowering:
    """A row of the product is an output position, and a column an output channel."""

    def __init__(self, body: Graph, conv: Node, stored: Mapping[Node, Node], settings: Settings):
        self._body, self._conv, self._stored = body, conv, stored
        self._x, self._weight = conv.inputs
        self._writer = KernelWriter(body, stored, settings)
        self._result = next((u for u in body.users[conv] if u.op == "interleave"), conv)
        self._on_hopper = settings.machine.hopper and all(map(self._is_copyable, conv.inputs))
        outputs = conv.shape[-1]
        self._depth = self._weight.size // outputs
        if self._on_hopper:
            # A list of rows may be a sparse tensor, whose kernels must serve any number of them.
            fills_device = conv.rank < 4 or conv.size > settings.threshold("conv.wave_results")
            self._tile = hopper_tile(outputs, self._depth, fills_device=fills_device)
        else:
            self._tile = simdgroup_tile(outputs)

    def lower(self, group_channels: int) -> dict[Node | str, Node]:
        """With `group_channels`, also gather the first output's partial moments for such groups."""
        conv, tile, writer = self._conv, self._tile, self._writer
        images = conv.shape[0] if group_channels else 1  # a tile's moments belong to one image
        rows = conv.size // conv.shape[-1] // images
        blocks, tiles = ceil_div(rows, tile.rows), ceil_div(conv.shape[-1], tile.columns)
        lanes = _HOPPER_LANES if self._on_hopper else writer.lanes(conv.inputs, 4)
        out_lanes = writer.lanes((self._result, *self._body.outputs))
        across = tile.columns // out_lanes
        sweep = Sweep(out_lanes, across, tile.threads // across)
        epilogue = self._epilogue(out_lanes, observed=group_channels > 0)
        channels = self._result.shape[-1]
        phases = conv.shape[-1] // channels
        unit = group_channels and sweep.unit(group_channels)
        partials = unit and partials_type(images, channels // unit, blocks * phases)
        return writer.launch(
            "conv",
            images * blocks * tiles,
            {"rows": rows, "blocks": blocks},
            threads=tile.threads,
            headers=(("moments.h",) if unit else ()) + (("hopper.h",) if self._on_hopper else ()),
            shared_bytes=(4 * tile.floats + _HOPPER_ALIGNMENT) * self._on_hopper,
            tile=tile,
            tiles=tiles,
            dtype=self._x.dtype,
            lanes=lanes,
            window=self._weight.shape[1:-1],
            in_channels=self._x.shape[-1],
            depth=self._depth,
            outputs=conv.shape[-1],
            channels=channels,
            origin=window_origin(writer, conv, lanes),
            gather=window_gather(writer, conv, lanes, self._stage, "live"),
            weights=self._weights(lanes),
            views=[
                writer.input(self._stored[x])
                for x in self._reads(*conv.inputs)
                if x.dtype.is_float and not writer.is_aligned(x)
            ],
            sweep=sweep,
            epilogue=epilogue,
            unit=unit,
            partials=partials and writer.output(PARTIALS, partials),
        )

    def _reads(self, *operands: Node) -> list[Node]:
        return [node for node in ancestors(operands) if node in self._stored]

    def _is_copyable(self, operand: Node) -> bool:
        """Whether 16-byte copies and zeros can stage the operand, with no arithmetic."""
        maps = list(ancestors([operand], self._stored))
        return (
            operand.dtype.is_half
            and self._x.dtype is self._weight.dtype
            and all(node.op in INDEX_MAPS and not node.attrs.get("fill") for node in maps)
            and all(node.op != "broadcast" for node in maps)
            and all(node.size >= MIN_ELEMENTS for node in self._reads(operand))
            and lane_limit(operand, self._stored) % _HOPPER_LANES == 0
        )

    def _weights(self, lanes: int) -> Snippet:
        work = self._writer.expressions()
        outputs = self._weight.shape[0]
        flat = Position((outputs, self._depth), ("o", "k"), "kiln_index(o)", lanes)
        with work.code.block(f"if (live && o < {outputs})"):
            stored = self._weight in self._stored  # then its offset needs no coordinates
            self._stage(
                work, self._weight, flat if stored else work.code.reshaped(flat, self._weight.shape)
            )
        return work.code

    def _stage(self, work: Expressions, operand: Node, at: Position) -> None:
        if self._on_hopper:
            work.point("source", operand, at)
        else:
            into_registers(work, operand, at)

    def _epilogue(self, lanes: int, *, observed: bool) -> Snippet:
        work = self._writer.expressions({self._result: "y"})
        at = work.code.at_row(self._conv.shape, "row", "column", lanes)
        if self._result is not self._conv:
            at = self._scattered(work.code, at)
        for output in self._body.outputs:
            work.store(output, at)
        if observed:
            work.define("x", self._body.outputs[0], at)
        return work.code

    def _scattered(self, code: Snippet, at: Position) -> Position:
        """The inverse of `interleave`: where a phase's result lies in the woven image."""
        woven = self._result
        coords = [*at.coords[:-1], f"{at.column} % {woven.shape[-1]}"]
        phase = code.let("int", f"{at.column} / {woven.shape[-1]}")
        for axis, shifts in reversed(list(enumerate(woven.attrs["shifts"], 1))):
            period = len(shifts)
            along = code.let("int", f"{phase} % {period}")
            phase = code.let("int", f"{phase} / {period}")
            place = f"({at.coords[axis]} - {chosen(along, shifts)}) * {period} + {along}"
            coords[axis] = code.let("int", place)
            code.line(f"if (uint({coords[axis]}) >= uint({size(woven.shape[axis])})) continue;")
        return code.at_coords(woven.shape, coords, at.lanes)
