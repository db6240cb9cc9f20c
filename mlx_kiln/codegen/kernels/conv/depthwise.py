"""A depthwise convolution in which a thread slides along a line, so that windows share loads."""

from __future__ import annotations

import math

from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import at_coords, in_row
from mlx_kiln.codegen.kernels.conv.epilogue import epilogue_of
from mlx_kiln.codegen.kernels.conv.windows import axes_of, axis_sizes, coords_of
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.reduce.columns import partial_totals
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.work import Unit, Work, filled
from mlx_kiln.ir import Node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div

_OWN = 4
"""A thread's run of results along a line."""
_DOWN = 16
"""The runs of one threadgroup, which with sums must lie in one image."""
_MOST_TAPS = 7
"""Along a line. Their weights are all in registers."""
_RESULT_INSTRUCTIONS = 12
"""For finding, finishing and storing each, as counted in CUDA code."""


def slides(conv: Node) -> bool:
    """Whether it is depthwise, with windows of a few plain taps that overlap along a line."""
    x, weight = conv.inputs
    if conv.rank < 3 or not x.shape[-1] == conv.shape[-1] == conv.attrs["groups"]:
        return False
    overlaps = conv.attrs["strides"][-1] < weight.shape[-2] <= _MOST_TAPS
    return overlaps and conv.attrs["dilations"][-1] == 1 and conv.size // conv.shape[-1] < 2**30


def weights_of(draft: Draft, by_product: Node, lanes: int) -> str:
    """Declare statements that define `weight` at `product` and `column`."""
    return draft.read(by_product, lanes, in_row("product"), "weight")


def by_lines(step: BoundStep, draft: Draft, by_product: Node) -> Held:
    """Launch it. `by_product` is the weight, as [tap, channel]."""
    conv = step.anchor
    x, (depth, height, width) = conv.inputs[0], axes_of(conv)
    lanes = draft.lanes((x, conv, *step.body.outputs))
    cover, columns = Coverage(lanes, THREADS // _DOWN, _DOWN), conv.shape[-1] // lanes

    # Without sums a block may span images, and so none is left part empty.
    images, runs_across = conv.shape[0] if step.moments else 1, ceil_div(width.results, _OWN)
    planes = conv.shape[0] // images * depth.results
    runs = planes * height.results * runs_across
    blocks = ceil_div(runs, _DOWN)

    inner = at_coords("at_image", *coords_of(x, "inner")[1:])
    own = ["at_image", *coords_of(conv, "at")[1:-2], "at_x + i", "column"]
    strides, gaps = ((1, 1, *conv.attrs[key])[-3:] for key in ("strides", "dilations"))
    return draft.launch(
        "depthwise",
        ceil_div(images * blocks * columns, cover.across),
        axis_sizes((depth, height, width))
        | {"images": images, "planes": planes, "blocks": blocks}
        | {"runs": runs, "runs_across": runs_across},
        headers=("totals.h",) * bool(step.moments),
        arithmetic=_arithmetic(conv),
        how="sum",
        cover=cover,
        columns=columns,
        own=_OWN,
        is_volume=conv.rank == 5,
        depth=depth,
        height=height,
        width=width,
        strides=strides,
        gaps=gaps,
        weights=weights_of(draft, by_product, lanes),
        gather=draft.read(x, lanes, inner),
        epilogue=epilogue_of(draft, step, lanes, own),
        partials=step.moments and partial_totals(draft, (images, blocks, conv.shape[-1]), lanes),
    )


def _arithmetic(conv: Node) -> Work:
    """Return the work. A line's elements take three more instructions each, its weights one."""
    *lines, taps = conv.inputs[1].shape[1:-1]
    line = (_OWN - 1) * conv.attrs["strides"][-1] + taps
    spent = math.prod(lines) * (_OWN * taps + 3 * line + taps) + _OWN * _RESULT_INSTRUCTIONS
    share = filled(conv.shape[-2], _OWN) * math.prod(lines) * _OWN * taps / spent
    return Work(0, multiplies(conv), Unit.HALO_TILE, utilisation=share)
