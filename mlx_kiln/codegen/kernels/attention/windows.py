"""Attention over small windows, with heads too small for a matrix tile or too large for MLX's.

A thread keeps a query and its result in registers, and the keys and values are staged once for all.
A large head is spread over a team of threads.
The mask is read where it lies, so a bias and a shift mask are never broadcast or added beforehand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.attention.repeated_masks import without_repeats
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Unit, Work, filled
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.graph import ancestors, input_node
from mlx_kiln.ir.ops.attention import swamping
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%qkv : FLOAT[4,49,6,16], %bias : FLOAT[1,2,49,49], %shift : FLOAT[4,1,49,49]) {
  %q = slice(%qkv) {axis=2, start=0, count=2, step=1}
  %k = slice(%qkv) {axis=2, start=2, count=2, step=1}
  %v = slice(%qkv) {axis=2, start=4, count=2, step=1}
  %mask = add(%bias, %shift)
  %y = attention(%q, %k, %v, %mask) {scale=0.25, scores=FLOAT, masked_rows="zero"}
  return %y as "y"
}"""
_LARGE_HEADS = """graph(%q : FLOAT[2,19,2,160], %k : FLOAT[2,21,2,160], %v : FLOAT[2,21,2,160]) {
  %y = attention(%q, %k, %v) {scale=0.08, scores=FLOAT, masked_rows="nan"}
  return %y as "y"
}"""
_REGISTERS = 64
"""For a thread's queries and results."""
_LEAST_QUERIES = 16
_CHUNK, _RUN = 32, 4
"""The keys that are staged at once, and those that share an update of the softmax."""
_STAGED_FLOATS = 6144
"""24 KiB, of the 32 that a threadgroup has on Metal."""
_TEAM = 8
"""The threads that share a query whose head is too large for one."""
_SCORE_INSTRUCTIONS, _MASK_INSTRUCTIONS = 8, 4


@variant
class WindowAttention(Variant):
    name, ops = "windows", ("attention",)
    summary = "queries stay in registers, and the mask is read where it lies"
    fuses = Fusions.GATHER | Fusions.GATHERED_PROLOGUE | Fusions.EPILOGUE
    examples = (
        Example("attention over small windows", _EXAMPLE),
        Example("attention over small windows, with large heads", _LARGE_HEADS),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        if _team(node) > 1 and not _suits_a_team(node, device):
            return (
                f"it takes heads of up to {_REGISTERS // 2}, and with few keys multiples of "
                f"{_TEAM} up to {_TEAM * _REGISTERS // 2} that are too large for MLX's kernel"
            )
        if Band.of(node).attrs:
            return "it skips no keys"
        if node.shape[1] < _LEAST_QUERIES:
            return f"it takes {_LEAST_QUERIES} queries or more"
        if device.settings.is_exact:
            return "the bit-exact mode keeps MLX's order of sums"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_few_keys(node)]

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        return replace(node, inputs=(*node.inputs[:3], *map(without_repeats, node.inputs[3:])))

    def calls(self, step: BoundStep) -> Sequence[Node]:
        step = _with_queries_last(step)
        node, draft = step.anchor, Draft(step, shares_widths=True)
        q, k, v, *masks = node.inputs
        (windows, queries, heads, width), depth = node.shape, q.shape[3]
        team = _team(node)
        lanes = draft.lanes((q, k, v, node, *step.body.outputs), math.gcd(depth, width) // team)
        floats = (depth + width) // team
        own = 2 if 2 * floats <= _REGISTERS and queries > 64 else 1
        blocks = ceil_div(queries * team, own * THREADS)
        threads = 32 * ceil_div(queries * team, own * blocks * 32)

        at_query = at_coords("window", "query", "head", "column")
        at_key = at_coords("window", "key", "key_head", "column")
        at_score = at_coords("window", "head", "query", "key")
        # For each score: its products, its share of the loads and of the update, and the softmax.
        terms = sum(x in draft.stored for x in ancestors(masks))
        spent = floats * (1 + 0.25 / own) + width / team / _RUN + 2 * math.log2(team)
        spent += _SCORE_INSTRUCTIONS + _MASK_INSTRUCTIONS * terms
        share = floats / spent * filled(queries * team, own * threads) * filled(k.shape[1], _RUN)
        chunk = min(_CHUNK, _STAGED_FLOATS // (depth + width) // _RUN * _RUN)
        share *= step.device.residency(chunk * (depth + width), threads)
        held = draft.launch(
            "window_attention",
            windows * heads * blocks,
            {"queries": queries, "keys": k.shape[1], "blocks": blocks}
            | {"heads": heads, "sharers": heads // k.shape[2]},
            threads=threads,
            arithmetic=Work(0, multiplies(node), Unit.HALO_TILE, utilisation=share),
            own=own,
            team=team,
            teams=threads // team,
            depth=depth,
            width=width,
            lanes=lanes,
            chunk=chunk,
            run=_RUN,
            scale=node.attrs["scale"],
            zeroes_dead_rows=masks and node.attrs["masked_rows"] == "zero",
            read_query=draft.read(q, lanes, at_query),
            read_key=draft.read(k, lanes, at_key),
            read_value=draft.read(v, lanes, at_key),
            read_mask=masks and draft.read(masks[0], 1, at_score),
            half_mask=masks and masks[0].dtype.is_half and masks[0].dtype,
            swamping=masks and swamping(masks[0].dtype.mlx),
            epilogue=draft.epilogue(node, step.body.outputs, lanes, at_query),
        )
        return step.results(held)


def _few_keys(node: Node) -> Bound:
    return Bound(node.inputs[1].shape[1], "keys", "<=", "attention.window_keys")


def _team(node: Node) -> int:
    return 1 if node.inputs[0].shape[3] + node.shape[3] <= _REGISTERS else _TEAM


def _suits_a_team(node: Node, device: Device) -> bool:
    """Whether this kernel suits it. MLX's tiles are better for middling heads and many keys."""
    heads = (node.inputs[0].shape[3], node.shape[3])
    fits = sum(heads) <= _TEAM * _REGISTERS and not math.gcd(*heads) % _TEAM
    is_large = max(heads) > max(device.attention_heads)
    return fits and is_large and _few_keys(node).holds(device.settings)


def _with_queries_last(step: BoundStep) -> BoundStep:
    """Store each term of the mask transposed, so that neighbouring threads read neighbours."""
    build, (q, k, v, *masks) = Builder(), step.anchor.inputs
    terms = {*ancestors(masks)} & {*step.stored} - {
        *ancestors((q, k, v, *step.body.outputs), {step.anchor})
    }
    repacked, views = {}, {}
    for term in (x for x in step.body.inputs if x in terms):
        if term.shape[-2:] == (q.shape[1], k.shape[1]) and term.shape[-1] > 1:
            stored = build.move_axis(step.stored[term], -1, -2)
            swapped = input_node("swapped", stored.type)
            repacked[swapped], views[term] = stored, build.move_axis(swapped, -1, -2)
    return step.rewritten(
        lambda node, operands: replace(node, inputs=tuple(views.get(x, x) for x in operands)),
        repacked,
    )
