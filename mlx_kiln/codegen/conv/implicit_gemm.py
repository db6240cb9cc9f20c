"""The implicit-GEMM convolution, for any number of spatial axes."""

from __future__ import annotations

from mlx_kiln.codegen.conv.epilogue import finishing, woven_result
from mlx_kiln.codegen.conv.phases import BY_PHASES, by_phases, has_phases
from mlx_kiln.codegen.conv.tiles import tile_for, utilisation
from mlx_kiln.codegen.conv.windows import is_dense, window_gather, window_origin
from mlx_kiln.codegen.emit.snippet import Position, Snippet
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.norm.kernels import Coverage
from mlx_kiln.codegen.norm.variants import TWO_PASSES
from mlx_kiln.codegen.variant import Bound, BoundStep, Example, Held, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, Fusions, Node, Settings
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div

_EXAMPLE = """graph(%x : FLOAT[2,9,7,24], %w : FLOAT[72,3,3,24], %bias : FLOAT[72]) {
  %large = upsample(%x) {factors=[1, 2, 1, 1]}
  %sums = conv(%large, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %biased = add(%sums, %bias)
  %y = group_norm(%biased, %bias, %bias) {groups=9, eps=1e-05}
  return %y as "y", %biased as "biased"
}"""
_WIDE_INPUT = 32


@variant
class ImplicitGemm(Variant):
    name, ops, summary = "implicit_gemm", ("conv",), "a matrix tile that gathers its windows"
    fuses = Fusions.GATHER | Fusions.EPILOGUE | Fusions.SCATTER | Fusions.MOMENTS
    examples = (Example("convolution, with gather, epilogue and moments", _EXAMPLE, TWO_PASSES),)

    def declines(self, node: Node, settings: Settings) -> str | None:
        is_grouped = node.attrs["groups"] > 1
        return "it takes no grouped convolution" if is_grouped else super().declines(node, settings)

    def prepare(self, build: Builder, node: Node, settings: Settings) -> Node:
        x, weight = node.inputs
        if settings.is_exact or not weight.is_constant:
            return node
        if has_phases(node):
            phases = by_phases(build, node)
            saves = multiplies(phases.conv) < multiplies(node)
            return phases.woven(build, BY_PHASES) if saves else node
        # With few output channels the gather is the whole cost, and a block's windows overlap.
        few = Bound(node.shape[-1], "output channels", "<=", "conv.few_outputs")
        overlaps = max(weight.shape[1:-1], default=1) > 1
        if few.holds(settings) and x.shape[-1] >= _WIDE_INPUT and is_dense(node) and overlaps:
            blocks = by_phases(build, node, block=2)
            return blocks.woven(build, f"by blocks, as {few.describe(settings)}")
        return node

    def lower(self, step: BoundStep) -> list[Node]:
        return step.results(_Kernel(step).lower())


class _Kernel:
    """A row of the product is an output position, and a column an output channel."""

    def __init__(self, step: BoundStep) -> None:
        self._body, self._conv, self._stored = step.body, (conv := step.anchor), step.stored
        self._x, self._weight = conv.inputs
        self._step, self._writer = step, KernelWriter(step)
        self._result = woven_result(step)
        self._depth = self._weight.size // conv.shape[-1]
        self._tile = tile_for(conv, self._writer, step.settings)
        share = utilisation(conv, step.settings)
        self._arithmetic = Work(0, multiplies(conv), self._tile.unit, self._x.dtype, share)

    def lower(self) -> Held:
        gathers_moments = self._step.moments > 0
        conv, tile, writer = self._conv, self._tile, self._writer
        images = conv.shape[0] if gathers_moments else 1  # a tile's moments belong to one image
        rows = conv.size // conv.shape[-1] // images
        blocks, tiles = ceil_div(rows, tile.rows), ceil_div(conv.shape[-1], tile.columns)
        lanes = tile.lanes
        out_lanes = writer.lanes((self._result, *self._body.outputs))
        across = tile.columns // out_lanes
        cover = Coverage(out_lanes, across, tile.threads // across)
        finish = finishing(writer, self._step, cover, blocks)
        return writer.launch(
            "conv",
            images * blocks * tiles,
            {"rows": rows, "blocks": blocks},
            threads=tile.threads,
            headers=(("moments.h",) if gathers_moments else ()) + tile.headers,
            shared_bytes=tile.shared_bytes,
            arithmetic=self._arithmetic,
            tile=tile,
            tiles=tiles,
            dtype=self._x.dtype,
            lanes=lanes,
            window=self._weight.shape[1:-1],
            in_channels=self._x.shape[-1],
            depth=self._depth,
            origin=window_origin(writer, conv, lanes),
            gather=window_gather(writer, conv, lanes, tile.load, "live"),
            weights=self._weights(lanes),
            views=[
                writer.input(self._stored[x])
                for x in ancestors(conv.inputs)
                if x in self._stored and x.dtype.is_float and not writer.is_aligned(x)
            ],
            **finish,
        )

    def _weights(self, lanes: int) -> Snippet:
        work = self._writer.expressions()
        outputs = self._weight.shape[0]
        flat = Position((outputs, self._depth), ("o", "k"), "kiln_index(o)", lanes)
        with work.code.block(f"if (live && o < {outputs})"):
            stored = self._weight in self._stored  # then its offset needs no coordinates
            self._tile.load(
                work, self._weight, flat if stored else work.code.reshaped(flat, self._weight.shape)
            )
        return work.code
