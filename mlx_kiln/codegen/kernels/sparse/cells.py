"""The integer kernels that index sets of cells and build neighbour maps: a thread for each item."""

from __future__ import annotations

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops import cells

# The cells are noise, rounded to whole numbers, so most have neighbours and some repeat.
_EXAMPLE = """graph(%places : f32[200,4], %dice : f32[200,1], %x : FLOAT[200,24],
                   %w : FLOAT[40,27,24]) {
  %given = cast(%places) {dtype=i32}
  %live = less(%dice, f32[](1))
  %cells = spread_cells(%given, %live) {exact=true, stride=[1, 1, 1],
    taps=[1, 1, 1], scale=[1, 1, 1], start=[0, 0, 0], gap=[1, 1, 1], divisor=[1, 1, 1]}
  %keys = result(%cells) {index=2} : i64[200]
  %order = sort_order(%keys)
  %ascending = find_repeats(%cells, %keys, %order) {unique=false}
  %first = result(%ascending) {index=1} : i32[200]
  %map = neighbours(%cells, %cells, %ascending, %order)
    {taps=[3, 3, 3], scale=[1, 1, 1], start=[-1, -1, -1], gap=[1, 1, 1], divisor=[1, 1, 1]}
  %taps = gather_rows(%x, %map) {fill=0.0}
  %y = conv(%taps, %w) {strides=[1], dilations=[1], low=[0], high=[0], groups=1, dtype=FLOAT}
  %mean = pool_rows(%x, %map, f32[](1)) {how="mean"}
  %highest = pool_runs(%x, %order, i32[4](0, 1, 70, 200)) {how="max"}
  return %first as "first", %map as "map", %y as "y", %mean as "mean", %highest as "highest"
}"""


@variant
class SortedKeys(Variant):
    """The template has the op's name, and is given its attributes and its buffers in order."""

    name, ops = "sorted_keys", ("spread_cells", "find_repeats", "neighbours")
    summary = "one kernel, where MLX would store every step in int64"
    examples = (Example("sparse maps, convolution and pooling", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> None:
        """Decline no type: unlike generated arithmetic, these kernels take integers."""

    def calls(self, step: BoundStep) -> list[Node]:
        node, draft = step.anchor, Draft(step)
        held = draft.launch_each(
            node.op,
            node.types[-1].size,
            {"key_count": node.inputs[2].size} if node.op == "neighbours" else {},
            headers=("cells.h",),
            operands=[draft.input(operand) for operand in node.inputs],
            results=[draft.output(str(index), type_) for index, type_ in enumerate(node.types)],
            cells=cells,
            **node.attrs,
        )
        return list(held.values())
