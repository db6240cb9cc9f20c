"""The kernel that samples an image at computed positions, as a warp by a flow does."""

from __future__ import annotations

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.snippet import at_coords, in_row
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.sampling import CUBICS, TAPS
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%flow : f32[2,5,6,7,3], %x : FLOAT[2,4,9,5,8], %grid : f32[1,9,11,2],
    %image : FLOAT[1,7,6,3]) {
  %warped = sample(%flow, %x) {mode="linear", padding="zeros", align_corners=true}
  %y = abs(%warped)
  %z = sample(%grid, %image) {mode="cubic", padding="reflection", align_corners=false}
  return %y as "y", %z as "z"
}"""
_TAP_INSTRUCTIONS, _CORNER_INSTRUCTIONS = 12, 10
"""To place and weigh a tap along one axis, and to find a corner's pixel."""


@variant
class FusedSample(Variant):
    name, ops, summary = "fused", ("sample",), "each thread finds and weighs its own pixels"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (Example("samples of a volume and of an image", _EXAMPLE),)

    def calls(self, step: BoundStep) -> list[Node]:
        node, draft = step.anchor, Draft(step)
        (grid, x), taps = node.inputs, TAPS[node.attrs["mode"]]
        axes, lanes = range(grid.shape[-1]), draft.lanes((x, node, *step.body.outputs))
        each = len(axes) * taps * _TAP_INSTRUCTIONS
        each += taps ** len(axes) * (_CORNER_INSTRUCTIONS + 2 * lanes)
        pixel = at_coords("image", *(f"at{axis}[tap{axis}]" for axis in axes), "column")
        held = draft.launch_each(
            "sample",
            node.size // lanes,
            {"positions": node.size // node.shape[0] // node.shape[-1]}
            | {f"last{axis}": x.shape[1 + axis] - 1 for axis in axes},
            arithmetic=Work(0, instructions=each * node.size / lanes),
            columns=node.shape[-1] // lanes,
            lanes=lanes,
            mode=node.attrs["mode"],
            padding=node.attrs["padding"],
            margin=0.0 if node.attrs["align_corners"] else 0.5,
            taps=taps,
            cubics=CUBICS,
            coordinates=[draft.read(grid, 1, in_row(column=str(i)), "unit") for i in axes[::-1]],
            gather=draft.read(x, lanes, pixel),
            epilogue=draft.epilogue(node, step.body.outputs, lanes),
        )
        return step.results(held)
