"""A grouped or depthwise convolution, summed directly: its groups would not fill a matrix tile."""

from __future__ import annotations

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.kernels.conv.depthwise import by_lines, slides, weights_of
from mlx_kiln.codegen.kernels.conv.windows import into_registers, window_gather, window_origin
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.table import LEAVES, multiplies
from mlx_kiln.settings import Fusions

_OWN_ROWS = 4
"""The positions that share each load of the weights."""


_EXAMPLE = """graph(%x : FLOAT[2,5,7,6,24], %each : FLOAT[24,3,3,3,1], %w : FLOAT[16,1,3,3,6]) {
  %y = conv(%x, %each) {strides=[1, 2, 1], dilations=[1, 1, 1],
    low=[1, 1, 1], high=[1, 1, 1], groups=24, dtype=FLOAT}
  %z = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[0, 0, 0], high=[0, 0, 0], groups=4, dtype=FLOAT}
  return %y as "y", %z as "z"
}"""


@variant
class Direct(Variant):
    name, ops, summary = "direct", ("conv",), "each thread sums its own windows"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (Example("convolution, depthwise and grouped", _EXAMPLE),)

    def fusions(self, node: Node) -> Fusions:
        return self.fuses | Fusions.SUMS if slides(node) else self.fuses

    def declines(self, node: Node, device: Device) -> str | None:
        if node.attrs["groups"] == 1:
            return "it is for grouped convolutions"
        if node.inputs[1].op not in LEAVES:
            return "it cannot repack weights that are computed"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        """Confine it to narrow groups, unless MLX has no kernel for wider ones either."""
        narrow = Bound(node.inputs[1].shape[-1], "channels a group", "<=", "conv.direct_channels")
        is_settled = narrow.holds(device.settings) or narrow.threshold in device.settings.overridden
        return [narrow] if is_settled or not device.copies_for_groups(node) else []

    def calls(self, step: BoundStep) -> list[Node]:
        conv = step.anchor
        x, weight = conv.inputs
        group_inputs, group_outputs = weight.shape[-1], weight.shape[0] // conv.attrs["groups"]
        repacked = _outputs_last(step.stored[weight])
        by_product = input_node("by_product", repacked.type)
        draft = Draft(step, {by_product: repacked})
        if slides(conv):
            return step.results(by_lines(step, draft, by_product))

        # A thread's lanes read as many neighbouring channels, or else all read the same one.
        if group_inputs == group_outputs == 1:
            lanes = read_lanes = draft.lanes((x, conv, *step.body.outputs))
        else:
            lanes, read_lanes = draft.lanes((conv, *step.body.outputs), group_outputs), 1
        held = draft.launch_by_rows(
            "grouped_conv",
            conv,
            _OWN_ROWS,
            lanes,
            arithmetic=Work(0, multiplies(conv)),
            read_lanes=read_lanes,
            window=weight.shape[1:-1],
            group_inputs=group_inputs,
            group_outputs=group_outputs,
            origin=window_origin(draft, conv, read_lanes),
            weights=weights_of(draft, by_product, lanes),
            gather=window_gather(draft, conv, read_lanes, into_registers),
            epilogue=draft.epilogue(conv, step.body.outputs, lanes),
        )
        return step.results(held)


def _outputs_last(weight: Node) -> Node:
    """Repack a weight as [product, output]."""
    build, outputs = Builder(), weight.shape[0]
    return build.transpose(build.reshape(weight, (outputs, weight.size // outputs)), (1, 0))
