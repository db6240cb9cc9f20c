"""Attention over small windows, with heads too small for a matrix tile or too large for MLX's.

A thread keeps a query and its result in registers, and the keys and values are staged once for all.
A large head is spread over a team of threads. On Hopper, a warp takes 16 queries to tensor units.
The mask is read where it lies, so a bias and a shift mask are never broadcast or added beforehand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.attention.repeated_masks import without_repeats
from mlx_kiln.codegen.step import BoundStep, Held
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
_WARPS = 4
"""On tensor units, each takes 16 queries."""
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
        kernel = _Kernel(step := _with_queries_last(step))
        is_on_units = step.device.attends_on_tensor_units(step.anchor)
        return step.results(kernel.on_tensor_units() if is_on_units else kernel.by_threads())


class _Kernel:
    """One step's launch, in either of its two forms."""

    def __init__(self, step: BoundStep) -> None:
        self._step, self._node, self._draft = step, step.anchor, Draft(step, shares_widths=True)
        q, k, _, *masks = self._node.inputs
        self._queries, self._keys = q.shape[1], k.shape[1]
        self._depth, self._width = q.shape[3], self._node.shape[3]
        self._mask_terms = sum(x in self._draft.stored for x in ancestors(masks))

    def by_threads(self) -> Held:
        node, queries, depth, width = self._node, self._queries, self._depth, self._width
        team = _team(node)
        values = (*node.inputs[:3], node, *self._step.body.outputs)
        lanes = self._draft.lanes(values, math.gcd(depth, width) // team)
        floats = (depth + width) // team
        own = 2 if 2 * floats <= _REGISTERS and queries > 64 else 1
        blocks = ceil_div(queries * team, own * THREADS)
        threads = 32 * ceil_div(queries * team, own * blocks * 32)
        # For each score: its products, its share of the loads and of the update, and the softmax.
        spent = floats * (1 + 0.25 / own) + width / team / _RUN + 2 * math.log2(team)
        spent += _SCORE_INSTRUCTIONS + _MASK_INSTRUCTIONS * self._mask_terms
        share = floats / spent * filled(queries * team, own * threads) * filled(self._keys, _RUN)
        chunk = min(_CHUNK, _STAGED_FLOATS // (depth + width) // _RUN * _RUN)
        share *= self._step.device.residency(chunk * (depth + width), threads)
        return self._launch(
            "window_attention",
            blocks,
            (lanes, lanes),
            threads=threads,
            arithmetic=Work(0, multiplies(node), Unit.HALO_TILE, utilisation=share),
            own=own,
            team=team,
            teams=threads // team,
            chunk=chunk,
            run=_RUN,
        )

    def on_tensor_units(self) -> Held:
        node, channels = self._node, self._depth + self._width
        lanes = self._draft.lanes(node.inputs[:3])
        own_lanes = self._draft.lanes((node, *self._step.body.outputs), 2)
        blocks, chunk = ceil_div(self._queries, _WARPS * 16), 128 if channels <= _REGISTERS else 64
        scores = (
            node.shape[0] * node.shape[2] * blocks * _WARPS * 16 * ceil_div(self._keys, 32) * 32
        )
        spent = _SCORE_INSTRUCTIONS + 2 * _MASK_INSTRUCTIONS * self._mask_terms + channels / 8
        dtype = node.inputs[0].dtype
        return self._launch(
            "hopper_attention",
            blocks,
            (lanes, own_lanes),
            threads=32 * _WARPS,
            headers=("hopper.h", "warp_products.h"),
            shared_bytes=2 * chunk * (channels + 16) + 1024,
            arithmetic=Work(
                0, multiplies(node), Unit.TENSOR_TILE, dtype, instructions=scores * spent
            ),
            dtype=dtype,
            chunk=chunk,
            own_lanes=own_lanes,
        )

    def _launch(self, template: str, blocks: int, lanes: tuple[int, int], **more: Any) -> Held:
        """Launch `blocks` threadgroups for each head. `lanes` are those read, and those stored."""
        node, draft, (read, stored) = self._node, self._draft, lanes
        (q, k, v, *masks), (windows, _, heads, _) = node.inputs, node.shape
        at_query = at_coords("window", "query", "head", "column")
        at_key = at_coords("window", "key", "key_head", "column")
        at_score = at_coords("window", "head", "query", "key")
        return draft.launch(
            template,
            windows * heads * blocks,
            {"queries": self._queries, "keys": self._keys, "blocks": blocks}
            | {"heads": heads, "sharers": heads // k.shape[2]},
            depth=self._depth,
            width=self._width,
            lanes=read,
            scale=node.attrs["scale"],
            zeroes_dead_rows=masks and node.attrs["masked_rows"] == "zero",
            read_query=draft.read(q, read, at_query),
            read_key=draft.read(k, read, at_key),
            read_value=draft.read(v, read, at_key),
            read_mask=masks and draft.read(masks[0], 1, at_score),
            half_mask=masks and masks[0].dtype.is_half and masks[0].dtype,
            swamping=masks and swamping(masks[0].dtype.mlx),
            epilogue=draft.epilogue(node, self._step.body.outputs, stored, at_query),
            **more,
        )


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
