"""A pool: each thread reduces one window, for a vector of channels."""

from __future__ import annotations

import math

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import instructions
from mlx_kiln.codegen.emit.snippet import Position, Snippet
from mlx_kiln.codegen.kernels.conv.windows import window_origin, window_taps
from mlx_kiln.codegen.kernels.reduce.columns import Reduction
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node, Shape
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,11,9,24], %bias : FLOAT[24]) {
  %biased = add(%x, %bias)
  %padded = pad(%biased) {low=[0, 1, 1, 0], high=[0, 1, 0, 0], mode="constant", fill=-inf}
  %top = pool(%padded) {how="max", window=[3, 3], strides=[2, 2], dilations=[1, 1]}
  %y = silu(%top)
  return %y as "y"
}"""
_MOST_READS = 3
"""Of one element, on average, for a prologue to be cheaper done again than stored."""


@variant
class Pool(Reduction):
    name, ops, summary = "fused", ("pool",), "each thread reduces its own window"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (Example("pool, with prologue, padding and epilogue", _EXAMPLE),)

    def fusions(self, node: Node) -> Fusions:
        overlap = math.prod(node.attrs["window"]) / math.prod(node.attrs["strides"])
        return self.fuses | Fusions.GATHERED_PROLOGUE if overlap <= _MOST_READS else self.fuses

    def calls(self, step: BoundStep) -> list[Node]:
        pool, draft = step.anchor, Draft(step)
        (x,), count = pool.inputs, math.prod(pool.attrs["window"])
        lanes = draft.lanes((x, pool, *step.body.outputs))

        def under_taps(code: Snippet, shape: Shape, lanes: int) -> Position:
            return code.at_coords(shape, [*window_taps(code, pool), "c"], lanes)

        held = draft.launch_each(
            "pool",
            pool.size // lanes,
            {},
            headers=("totals.h",),
            arithmetic=Work(0, instructions=pool.size * count * instructions(x)),
            columns=pool.shape[-1] // lanes,
            lanes=lanes,
            how=pool.attrs["how"],
            window=pool.attrs["window"],
            count=count,
            origin=window_origin(draft, pool, lanes),
            gather=draft.read(x, lanes, under_taps),
            epilogue=draft.epilogue(pool, step.body.outputs, lanes),
        )
        return step.results(held)
