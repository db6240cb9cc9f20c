"""The kernel for a row region."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS
from mlx_kiln.codegen.emit.snippet import in_row
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Builder, DType, Graph, Kind, Node, kind_of
from mlx_kiln.ir.ops.fusion import ROWS
from mlx_kiln.ir.row_regions import Route, reduces_rows, routes_of
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two
from mlx_kiln.settings import Fusions

_ROTARY = """graph(%text : FLOAT[2,5,3,16], %image : FLOAT[2,9,3,16], %gain : FLOAT[16],
    %sine : FLOAT[14,1,8,2]) {
  %first = rms_norm(%text, %gain) {eps=1e-05}
  %second = layer_norm(%image, %gain, %gain) {eps=1e-05}
  %both = concat(%first, %second) {axis=1}
  %pairs = reshape(%both) {shape=[2, 14, 3, 8, 2]}
  %even = slice(%pairs) {axis=4, start=0, count=1, step=1}
  %odd = slice(%pairs) {axis=4, start=1, count=1, step=1}
  %negated = neg(%odd)
  %turned = concat(%negated, %even) {axis=4}
  %scaled = mul(%turned, %sine)
  %y = add(%pairs, %scaled)
  return %y as "y"
}"""
_LONG_ROWS = """graph(%x : FLOAT[5,1800], %w : FLOAT[5,1800]) {
  %products = mul(%x, %w)
  %dot = reduce(%products) {how="sum", axes=[1]}
  %y = mul(%x, %dot)
  return %y as "y"
}"""
_FACTORS = """graph(%x : FLOAT[2,9,7,24]) {
  %y = row_factors(%x) {norm="layer_norm", eps=1e-05}
  return %y as "y"
}"""
_VECTORS_A_THREAD = 2
_FEW_LANES = 4
"""With fewer, whole vectors are taken anyway, and their lanes are permuted in registers."""
_REDUCERS = {
    "sum": ("0.0f", "{0} + {1}"),
    "mean": ("0.0f", "{0} + {1}"),
    "prod": ("1.0f", "{0} * {1}"),
    "max": ("-INFINITY", "kiln_maximum({0}, {1})"),
    "min": ("INFINITY", "kiln_minimum({0}, {1})"),
}


class _Loop(NamedTuple):
    """A pass over one row."""

    vectors: int
    lanes: int
    code: str


class _Reduction(NamedTuple):
    name: str
    start: str
    combine: str
    divisor: int
    """For a mean; else 0."""
    locate: str
    """Defines `row`, and whether the reduction `applies` to `own_row` at all."""
    loop: _Loop
    finish: str
    """Computes what follows from the total alone, such as a norm's factor."""


@variant
class RowRegion(Variant):
    name, ops = "whole_rows", (ROWS, "row_factors")
    summary = "a team of threads has a whole row, for its reductions and the ops around them"
    fuses = Fusions.GATHER | Fusions.PROLOGUE | Fusions.EPILOGUE
    examples = (
        Example("row region, with two norms, a concat and a rotation", _ROTARY),
        Example("row region, with long rows", _LONG_ROWS),
        Example("the factors of a norm over channels", _FACTORS),
    )

    def calls(self, step: BoundStep) -> list[Node]:
        step = _with_plain_reductions(step)
        draft, routes = Draft(step), routes_of(step.body)
        assert routes, "the step is no row region"
        rows = next(iter(routes.values())).rows
        totals: dict[Node, str] = {}
        reductions = []
        for node, route in routes.items():
            (x,), how = node.inputs, node.attrs["how"]
            width = x.shape[-1]
            lanes, locate = _lanes(draft, [x], width), _locating(draft, route)
            loop = _Loop(width // lanes, lanes, draft.read(x, lanes, given=dict(totals)))
            name = totals[node] = f"total{len(totals)}"
            finish = []
            for value in _of_total_alone(step.body, node):
                own = f"total{len(totals)}"
                finish.append(draft.read(value, 1, in_row("0", "0"), own, given=dict(totals)))
                totals[value] = own
            divisor = width * (how == "mean")
            reductions.append(
                _Reduction(name, *_REDUCERS[how], divisor, locate, loop, "\n".join(finish))
            )
        stores = []
        for width, alike in groupby(step.body.outputs, lambda output: output.size // rows):
            outputs = list(alike)
            lanes = _lanes(draft, outputs, width)
            code = draft.store(outputs, (rows, width), lanes, in_row("own_row"), totals)
            stores.append(_Loop(width // lanes, lanes, code))
        longest = max(loop.vectors for loop in (*stores, *(x.loop for x in reductions)))
        team = min(THREADS, ceil_power_of_two(ceil_div(longest, _VECTORS_A_THREAD)))
        held = draft.launch(
            "rows",
            ceil_div(rows, THREADS // team),
            {"rows": rows},
            team=team,
            reductions=reductions,
            stores=stores,
        )
        return step.results(held)


def _of_total_alone(body: Graph, total: Node) -> list[Node]:
    """Return the last values that are computed from one reduction and from plain numbers."""
    found = {total: None}
    for node in body.nodes:
        operands = {x for x in node.inputs if x.scalar is None}
        is_alike = kind_of(node) is Kind.ELEMENTWISE and node.shape == total.shape
        if is_alike and operands and operands <= found.keys():
            found[node] = None
    ends = (x for x in found if body.is_output(x) or not found.keys() >= {*body.users[x]})
    return [x for x in ends if x is not total]


def _with_plain_reductions(step: BoundStep) -> BoundStep:
    build = Builder()

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        is_norm = reduces_rows(node) and node.op != "reduce"
        return _opened(build, node, operands) if is_norm else node.reading(operands)

    return step.rewritten(rebuild, {})


def _opened(build: Builder, node: Node, operands: tuple[Node, ...]) -> Node:
    """Build a norm, its factors or a softmax from reductions and elementwise ops, in float32."""

    def reduced(how: str, x: Node) -> Node:
        return build.emit("reduce", x, how=how, axes=(x.rank - 1,))

    x, *affine = (build.cast(each, DType.f32) for each in operands)
    kind = node.attrs.get("norm", node.op)
    centre = reduced("max" if kind == "softmax" else "mean", x)
    x = build.emit("sub", x, centre) if kind in ("softmax", "layer_norm") else x
    if kind == "softmax":
        divisor = reduced("sum", x := build.emit("exp", x))
    else:
        squares, eps = build.emit("mul", x, x), build.scalar(node.attrs["eps"], x)
        if kind == "l2_norm":
            divisor = build.emit("maximum", build.emit("sqrt", reduced("sum", squares)), eps)
        else:
            divisor = build.emit("sqrt", build.emit("add", reduced("mean", squares), eps))
    factor = build.emit("div", build.scalar(1, x), divisor)
    if node.op == "row_factors":
        return (
            build.emit("concat", factor, centre, axis=x.rank - 1) if node.shape[-1] > 1 else factor
        )
    y = build.emit("mul", x, factor)
    for op, vector in zip(("mul", "add"), affine, strict=False):
        y = build.emit(op, y, vector)
    return build.cast(y, node.dtype)


def _lanes(draft: Draft, values: list[Node], width: int) -> int:
    lanes = draft.lanes(values, width)
    return lanes if lanes >= _FEW_LANES else draft.lanes((), width)


def _locating(draft: Draft, route: Route) -> str:
    """Declare statements that follow a route backwards, from `own_row`."""

    def write(work: Expressions) -> None:
        code, row, tests = work.code, "own_row", ["true"]
        for node, operand, width in reversed(route.moves):
            at = code.reshaped(code.at_row((node.size // width, width), row, "0", 1), node.shape)
            *earlier, source = INDEX_MAPS[node.op](work, node, at)[: operand + 1]
            tests += [*(f"!({x.condition})" for x in earlier[-1:]), source.condition or "true"]
            is_row = source.at.shape[-1] == width
            row = code.let(
                "kiln_index", source.at.row if is_row else f"({source.at.offset}) / {width}"
            )
        code.line(f"const kiln_index row = {row};")
        code.line(f"const bool applies = {' && '.join(x for x in tests if x != 'true') or 'true'};")

    return draft.fragment(write)
