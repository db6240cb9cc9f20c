"""A grouped or depthwise convolution, summed directly: its groups would not fill a matrix tile."""

from __future__ import annotations

from collections.abc import Mapping

from mlx_kiln.codegen.windows import into_registers, window_gather, window_origin
from mlx_kiln.codegen.writer import KernelWriter
from mlx_kiln.ir import Builder, Graph, Node, Settings
from mlx_kiln.ir.graph import input_node

_OWN_ROWS = 4
"""The positions that share each load of the weights."""


def lower_grouped_conv(
    body: Graph, conv: Node, stored: Mapping[Node, Node], settings: Settings
) -> dict[Node | str, Node]:
    x, weight = conv.inputs
    group_inputs, group_outputs = weight.shape[-1], weight.shape[0] // conv.attrs["groups"]
    repacked = _outputs_last(stored[weight])
    by_product = input_node("by_product", repacked.type)
    writer = KernelWriter(body, {**stored, by_product: repacked}, settings)

    # A thread's lanes read as many neighbouring channels, or else all read the same one.
    if group_inputs == group_outputs == 1:
        lanes = read_lanes = writer.lanes((x, conv, *body.outputs))
    else:
        lanes, read_lanes = writer.lanes((conv, *body.outputs), group_outputs), 1
    weights = writer.expressions()
    at = weights.code.at_row(by_product.shape, "product", "column", lanes)
    weights.define("weight", by_product, at)
    return writer.launch_by_rows(
        "grouped_conv",
        conv,
        _OWN_ROWS,
        lanes,
        read_lanes=read_lanes,
        window=weight.shape[1:-1],
        group_inputs=group_inputs,
        group_outputs=group_outputs,
        origin=window_origin(writer, conv, read_lanes),
        weights=weights.code,
        gather=window_gather(writer, conv, read_lanes, into_registers),
        epilogue=writer.epilogue(conv, body.outputs, lanes),
    )


def _outputs_last(weight: Node) -> Node:
    build, outputs = Builder(), weight.shape[0]
    return build.transpose(build.reshape(weight, (outputs, weight.size // outputs)), (1, 0))
