"""What a convolution's kernel does with its sums: it weaves, finishes, and stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import chosen
from mlx_kiln.codegen.emit.snippet import Position, Size, Snippet, at_coords, in_row, length
from mlx_kiln.codegen.kernels.norm.kernels import Coverage, partials_type
from mlx_kiln.codegen.step import PARTIALS, BoundStep
from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.graph import ancestors


def woven_result(step: BoundStep) -> Node:
    """Return the image into which the kernel weaves its phases; if none, the convolution."""
    conv = step.anchor
    return next((user for user in step.body.users[conv] if user.op == "interleave"), conv)


def halves_of(step: BoundStep) -> list[Node]:
    """Return the halves of the channels that a gate combines, in order; none without a gate."""
    after = ancestors([step.anchor], operands_of=step.body.users.__getitem__)
    halves = (x for x in after if x.op == "slice" and x.attrs["axis"] == x.rank - 1)
    return sorted(halves, key=lambda half: half.attrs["start"])


def sums_of(step: BoundStep) -> dict[str, int]:
    """Return the arrays of sums that the epilogue is given, and how far past `column` each lies."""
    return {"y": 0, "z": step.anchor.shape[-1] // 2} if halves_of(step) else {"y": 0}


def finishing(
    draft: Draft, step: BoundStep, cover: Coverage, blocks: int, coords: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the constants for a template's epilogue, and for moments in `blocks` an image.

    The epilogue is a loop's body, given the sums in `y`, at `coords` or else at `row` and `column`.
    Under a gate, `z` has those of the second half.
    """
    (images, *_, outputs), channels = step.anchor.shape, woven_result(step).shape[-1]
    epilogue = epilogue_of(draft, step, cover.lanes, coords)
    unit = step.moments and cover.unit(step.moments)
    partials = unit and partials_type(images, channels // unit, blocks * outputs // channels)
    return {
        "cover": cover,
        "outputs": draft.width(outputs // len(sums_of(step)), "outputs"),
        "channels": draft.width(channels, "channels"),
        "phases": outputs // channels,
        "epilogue": epilogue,
        "unit": unit,
        "partials": partials and draft.output(PARTIALS, partials),
    }


def epilogue_of(draft: Draft, step: BoundStep, lanes: int, coords: Sequence[str]) -> str:
    """Declare statements that store the results. For moments, they leave the first in `x`."""
    if halves := halves_of(step):
        return _gated(draft, step, halves, lanes)
    conv, result, outputs = step.anchor, woven_result(step), step.body.outputs

    def write(work: Expressions) -> None:
        at = (at_coords(*coords) if coords else in_row())(work.code, conv.shape, lanes)
        if result is not conv:
            at = _scattered(work.code, result, at)
        for output in outputs:
            work.store(output, at)
        if centred:
            work.define("dy", outputs[0], at)
            work.define("centred", centred[0], at)
            pair = f"x[e] = dy[e]; x[{lanes} + e] = dy[e] * centred[e];"
            work.code.line(f"float x[{2 * lanes}]; KILN_EACH(e, {lanes}) {{ {pair} }}")
        elif step.moments:
            work.define("x", outputs[0], at)

    centred = []
    if "paired" in step.node.attrs:
        build, (norm, *_) = Builder(), normalisings_of(step.body, step.node.attrs["paired"])
        centred = [build.emit("sub", build.cast(norm.inputs[0], DType.f32), norm.inputs[1])]
    return draft.fragment(write, centred, outputs, {result: "y"})


def around_norm(
    draft: Draft, step: BoundStep, factors: Node, lanes: int, coords: Sequence[str]
) -> dict[str, str]:
    """Declare the epilogue up to a norm's operand, which it leaves in `x`, and the rest of it.

    Both are loops' bodies. The second is given that operand in `x`, and its row's `factor`.
    """
    (x,), place = factors.inputs, at_coords(*coords)
    late = [y for y in step.body.outputs if factors in ancestors([y])]
    early = [y for y in step.body.outputs if y not in late]

    def write(work: Expressions) -> None:
        at = place(work.code, x.shape, lanes)
        for output in late:
            if output.op == "slice":
                _store_if_within(work, output, at)
            else:
                work.store(output, at)

    return {
        "epilogue": draft.read(x, lanes, place, stores=early, given={step.anchor: "y"}),
        "after_norm": draft.fragment(write, (), late, {x: "x", factors: "factor"}),
    }


def _store_if_within(work: Expressions, part: Node, at: Position) -> None:
    """Store a slice, if this position in its operand lies within it."""
    code, axis, name = work.code, part.attrs["axis"], work.code.fresh("part")
    work.define(name, part.inputs[0], at)
    along = code.let("int", f"{at.coords[axis]} - {Size(part.attrs['start'], f'{name}.start')}")
    with code.block(f"if (uint({along}) < uint({length(part.shape, axis, name)}))"):
        coords = (*at.coords[:axis], along, *at.coords[axis + 1 :])
        work.put(part, f"{name}[e]", code.at_coords(part.shape, coords, at.lanes, name))


def normalisings_of(body: Graph, operand: int) -> list[Node]:
    """Return the nodes of a step's body that apply a norm to one of its operands."""
    x = body.inputs[operand]
    return [user for user in body.users[x] if user.op == "normalise" and user.inputs[0] is x]


def _gated(draft: Draft, step: BoundStep, halves: Sequence[Node], lanes: int) -> str:
    names = {half: f"half{index}" for index, half in enumerate(halves)}
    reads = [
        draft.read(half, lanes, name=names[half], given={step.anchor: sums})
        for half, sums in zip(halves, sums_of(step), strict=True)
    ]
    return "\n".join([*reads, draft.store(step.body.outputs, halves[0].shape, lanes, given=names)])


def _scattered(code: Snippet, woven: Node, at: Position) -> Position:
    """Invert `interleave`: return where a phase's result lies in the woven image."""
    coords = [*at.coords[:-1], f"{at.column} % {code.pitch(woven.shape)}"]
    phase = code.let("int", f"{at.column} / {code.pitch(woven.shape)}")
    for axis, shifts in reversed(list(enumerate(woven.attrs["shifts"], 1))):
        period = len(shifts)
        along = code.let("int", f"{phase} % {period}")
        phase = code.let("int", f"{phase} / {period}")
        place = f"({at.coords[axis]} - {chosen(along, shifts)}) * {period} + {along}"
        coords[axis] = code.let("int", place)
        code.line(f"if (uint({coords[axis]}) >= uint({length(woven.shape, axis)})) continue;")
    return code.at_coords(woven.shape, coords, at.lanes)
