"""The variants of attention: MLX's own, or two matrix products around a generated softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import starts_buffer
from mlx_kiln.codegen.emit.index_maps import lane_limit
from mlx_kiln.codegen.kernels.attention.masks import plus_half_mask, with_tamed_mask
from mlx_kiln.codegen.kernels.conv.implicit_gemm import ImplicitGemm
from mlx_kiln.codegen.kernels.norm.kernels import NormKernels
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Stock, Variant, variant
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS, has_untamed_mask
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div

_TINY_BYTES = 1024
"""With so few scores, rounding them to half would save nothing."""
_FEW_QUERIES = 8
"""Up to here MLX takes another kernel. Its back ends agree only on what it does for one query."""
_ONE_QUERY_HEADS, _MOST_SHARERS = (64, 96, 128), 32
"""That kernel's head sizes, and the most heads that may share their keys."""
_LANES = 8
"""cuDNN reads halves in vectors of this many, and MLX copies an operand that is not so aligned."""
_STOCK_CHUNKS = 4
"""MLX may store every score, so even tuning tries it only up to this many chunks' worth."""
_BAND_BYTES = 10
"""For each query and key, what MLX then takes to make a band's mask."""
_LEAST_CHUNK = 256
_BAND_WIDTHS = 8
"""Chunks of causal attention take their keys in so many sizes, so that they share kernels."""
_BANDED = """graph(%q : FLOAT[1,37,4,64], %k : FLOAT[1,45,2,64], %v : FLOAT[1,45,2,64]) {
  %y = attention(%q, %k, %v) {scale=0.1, scores=FLOAT, masked_rows="nan", causal=true, window=20}
  return %y as "y"
}"""
_EXAMPLE = """graph(%q : FLOAT[2,37,4,72], %k : FLOAT[2,45,2,72], %v : FLOAT[2,45,2,72],
    %mask : FLOAT[2,1,37,45]) {
  %y = attention(%q, %k, %v, %mask) {scale=0.1, scores=FLOAT, masked_rows="nan"}
  return %y as "y"
}"""


def _score_bytes(node: Node) -> int:
    q, k = node.inputs[:2]
    scores: DType = node.attrs["scores"]
    return math.prod(q.shape[:3]) * k.shape[1] * scores.itemsize


def _scores_fit(node: Node) -> Bound:
    return Bound(
        _score_bytes(node), "bytes of scores", "<=", "attention.score_bytes", decisive=False
    )


def _kernel_head(node: Node, device: Device) -> int | None:
    """Return the head size of MLX's one-launch kernel for this attention, at most doubled."""
    head = max(node.inputs[0].shape[3], node.shape[3])
    return next((n for n in device.attention_heads if head <= n <= 2 * head), None)


def _streams(node: Node, device: Device) -> bool:
    """Whether MLX's one-launch kernel takes this attention, and so never stores the scores."""
    q, k = node.inputs[:2]
    is_one_query = q.shape[1] == 1 and q.shape[2] <= _MOST_SHARERS * k.shape[2]
    has_head = _kernel_head(node, device) in _ONE_QUERY_HEADS
    has_shape = q.shape[1] > _FEW_QUERIES or (is_one_query and has_head)
    return has_shape and device.streams_attention(node)


def _has_kernel_head(call: Node, device: Device) -> bool:
    return _kernel_head(call, device) == call.inputs[0].shape[3] == call.shape[3]


def _is_one_launch(call: Node, device: Device) -> bool:
    is_uncast = call.attrs["scores"] is call.dtype
    return is_uncast and _has_kernel_head(call, device) and _streams(call, device)


def attends_in_place(call: Node, device: Device) -> bool:
    """Whether MLX copies none of the queries, keys and values, and leaves its result in order."""
    if call.op != "attention" or call.shape[1] <= _FEW_QUERIES or has_untamed_mask(call):
        return False
    return _is_one_launch(call, device) and all(map(_has_whole_rows, call.inputs[:3]))


def _has_whole_rows(x: Node) -> bool:
    """Whether it is a buffer or a part of one, in aligned vectors, with its axes in order."""
    base = x
    while base.op in ("reshape", "slice"):
        base = base.inputs[0]
    return starts_buffer(base) and base.op != "transpose" and not lane_limit([x], {base}) % _LANES


class _Attention(Stock):
    ops = ("attention",)

    def declines(self, node: Node, device: Device) -> str | None:
        return Variant.declines(self, node, device)

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        if not node.dtype.is_half or _score_bytes(node) > _TINY_BYTES:
            return node
        wide = [build.cast(x, DType.f32) for x in node.inputs]
        return build.cast(build.rebuild(node, wide, scores=DType.f32), node.dtype)


@variant
class FusedAttention(_Attention):
    name, summary = "fused", "MLX's one-launch kernel, with heads padded to a size that it has"
    examples = (Example("MLX's attention", _EXAMPLE), Example("MLX's attention, causal", _BANDED))

    def declines(self, node: Node, device: Device) -> str | None:
        if not _kernel_head(node, device):
            return "MLX has no one-launch kernel for this head size"
        if not (_streams(node, device) or _scores_fit(node).holds(device.settings)):
            return f"here it stores the scores, and {_scores_fit(node).describe(device.settings)}"
        return super().declines(node, device)

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        head, streams = _kernel_head(node, device) or 0, _streams(node, device)
        padded = [build.pad(x, (0,) * 4, (0, 0, 0, head - x.shape[3])) for x in node.inputs[:3]]
        # That kernel's scores are float32 whatever its operands are.
        scores = node.dtype if streams else node.attrs["scores"]
        out = build.rebuild(node, [*padded, *node.inputs[3:]], scores=scores)
        out = out if streams else super().prepare(build, out, device)
        if out.op == "attention" and len(out.inputs) > 3:
            with build.standing_for(node.sources):
                out = with_tamed_mask(build, out)
        return out if out.type == node.type else build.slice(out, 3, 0, node.shape[3])


@variant
class WholeAttention(_Attention):
    name, summary = "whole", "two products around a softmax"
    examples: Sequence[Example] = (Example("attention by products", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> str | None:
        fits = _scores_fit(node).holds(device.settings)
        return (
            super().declines(node, device) if fits else _scores_fit(node).describe(device.settings)
        )

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_scores_fit(node)]

    def calls(self, step: BoundStep) -> list[Node]:
        node, device = step.node, step.device
        if not _scores_on_our_tile(node, device) or node.shape[0] == 1:
            return [_by_products(node, device)]
        build = Builder()
        images = ([build.slice(x, 0, i, 1) for x in node.inputs] for i in range(node.shape[0]))
        parts = (_by_products(build.rebuild(node, operands), device) for operands in images)
        return [build.emit("concat", *parts, axis=0)]

    def hidden_work(self, node: Node, device: Device) -> list[Work]:
        return _head_copies(node, device)


@variant
class ChunkedAttention(WholeAttention):
    name, summary = "chunked", "two products around a softmax, for some queries at a time"
    examples = ()

    def declines(self, node: Node, device: Device) -> str | None:
        fits = _scores_fit(node).holds(device.settings)
        return "the scores fit at once" if fits else Variant.declines(self, node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_scores_fit(node)._replace(relation=">")]


@variant
class StockAttention(_Attention):
    def declines(self, node: Node, device: Device) -> str | None:
        room = _STOCK_CHUNKS * device.threshold("attention.score_bytes")
        return "it may store every score" if _score_bytes(node) > room else None

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_scores_fit(node)]

    def call_work(self, call: Node, device: Device) -> list[Work]:
        wide, masks = call.attrs["scores"], call.inputs[3:]
        copied = () if attends_in_place(call, device) else (call, *call.inputs[:3])
        copies = sum(x.size * wide.itemsize for x in copied)
        copies += sum(4 * mask.type.wide_bytes for mask in masks)
        plain = Work(traffic(call), multiplies(call), Unit.STOCK_MATMUL, wide)
        products = device.attention_work(call, plain)
        untamed = masks if has_untamed_mask(call) else ()
        masking = [Work(9 * x.type.nbytes + 4 * call.type.nbytes, launches=9) for x in untamed]
        if _is_one_launch(call, device):
            scratch = copies + device.threshold("memory.workspace_bytes")
            return [replace(products, scratch_bytes=scratch), *masking]
        scores = _score_bytes(call)
        band = Band.of(call)
        masking_bytes = _BAND_BYTES * band.queries * band.keys * bool(band.attrs)
        products = replace(products, scratch_bytes=2 * (copies + scores) + masking_bytes)
        if _has_kernel_head(call, device) and device.imitates_attention_kernel:
            return [products, *masking]
        every = scores // wide.itemsize * (call.inputs[0].shape[3] + call.shape[3])
        moved, passes = traffic(call) + 2 * scores, 1 + bool(masks or band.attrs)
        products = replace(products, multiplies=every, bytes_moved=moved, launches=2)
        softmax = Work(2 * scores * passes, launches=1 + passes)
        return [products, softmax, *masking, *_head_copies(call, device)]


def _head_copies(node: Node, device: Device) -> list[Work]:
    """Return the copies by which MLX puts each head's rows together before a product."""
    gathers = device.copies_heads and node.shape[2] > 1
    return [Work(2 * x.type.nbytes) for x in node.inputs[:3] if gathers]


def _scores_on_our_tile(node: Node, device: Device) -> bool:
    """Whether one head's float32 scores can come from half operands, as MLX's product's cannot."""
    q, *_ = node.inputs
    is_masked = len(node.inputs) > 3 or Band.of(node).attrs
    is_plain = q.shape[2] == 1 and not is_masked and device.settings.kernels != "stock"
    return is_plain and node.attrs["scores"] is DType.f32 and device.suits_tensor_tile(node)


def _scaled_scores(q: Node, k: Node, scale: float, device: Device) -> Node:
    """Compute one head's scores in float32, as a linear layer whose weights are the keys."""
    build = Builder()
    operands = tuple(build.reshape(x, (x.size // x.shape[-1], x.shape[-1])) for x in (q, k))
    inputs = tuple(input_node(f"in{i}", x.type) for i, x in enumerate(operands))
    window = dict.fromkeys(("strides", "dilations", "low", "high"), ())
    sums = build.emit("conv", *inputs, **window, groups=1, dtype=DType.f32)
    body = Graph(inputs, (build.emit("mul", sums, build.scalar(scale, sums)),))
    return ImplicitGemm().calls(BoundStep.of(body, operands, device))[0]


def _softmax(body: Graph, operands: tuple[Node, ...], device: Device) -> Node:
    if device.settings.kernels == "stock":
        return inline(body, operands)[0]
    return NormKernels(BoundStep.of(body, operands, device)).one_kernel()[body.outputs[0]]


def _by_products(node: Node, device: Device) -> Node:
    build = Builder()
    wide = node.attrs["scores"]
    q, k, v, *masks = node.inputs
    (batch, queries, heads, _), (_, keys, shared, _) = q.shape, k.shape
    scale, on_our_tile = node.attrs["scale"], _scores_on_our_tile(node, device)
    if not on_our_tile:
        q, k = build.cast(q, wide), build.transpose(build.cast(k, wide), (0, 2, 3, 1))
        q = q if scale == 1 else build.emit("mul", q, build.scalar(scale, q))
    q = build.transpose(q, SWAP_HEADS_AND_TOKENS)
    v = build.transpose(v, SWAP_HEADS_AND_TOKENS)
    chunk = max(1, device.threshold("attention.score_bytes") * queries // _score_bytes(node))
    parts, band = [], Band.of(node)
    if band.window:  # a longer chunk would be mostly hidden from each of its queries
        chunk = min(chunk, max(band.window, _LEAST_CHUNK))
    for start in range(0, queries, chunk):
        count = min(chunk, queries - start)
        mine, *own_masks = (
            x if x.shape[2] in (1, count) else build.slice(x, 2, start, count) for x in (q, *masks)
        )
        # Heads that share keys are stacked as more queries.
        stacked = (batch, shared, heads // shared * count)
        own_k, own_v, ends = k, v, list[Node]()
        if band.attrs:
            first, keys, ends = _reach(build, band, start, count)
            own_k, own_v = build.slice(k, 3, first, keys), build.slice(v, 2, first, keys)
        if on_our_tile:
            scores = _scaled_scores(mine, k, scale, device)
        else:
            scores = build.emit("matmul", build.reshape(mine, (*stacked, q.shape[3])), own_k)
        operands = (build.reshape(scores, (batch, heads, count, keys)), *own_masks, *ends)
        weights = _softmax(_softmax_body(node, operands, device), operands, device)
        part = build.emit("matmul", build.reshape(weights, (*stacked, keys)), own_v)
        part = build.reshape(part, (batch, heads, count, v.shape[3]))
        if own_masks and node.attrs["masked_rows"] == "zero":
            top = build.emit("reduce", own_masks[0], how="max", axes=(3,))
            dead = build.emit("equal", top, build.scalar(-math.inf, top))
            part = build.emit("where", dead, build.scalar(0, part), part)
        parts.append(build.transpose(part, SWAP_HEADS_AND_TOKENS))
    return parts[0] if len(parts) == 1 else build.emit("concat", *parts, axis=1)


def _reach(build: Builder, band: Band, start: int, count: int) -> tuple[int, int, list[Node]]:
    """Return the first of a run of keys that holds all that some queries see, and its length.

    With them come three tables: the place of each key, and where each query's keys begin and end.
    """
    firsts, ends = band.reach(np.arange(start, start + count))
    spanned = int(ends[-1] - firsts[0])
    multiple = ceil_div(min(band.window or band.keys, band.keys), _BAND_WIDTHS)
    keys = min(band.keys, ceil_div(spanned, multiple) * multiple)
    first = min(int(firsts[0]), band.keys - keys)
    tables = np.arange(keys), firsts[:, None] - first, ends[:, None] - first
    return first, keys, [build.constant(x, DType.f32) for x in tables]


def _softmax_body(node: Node, operands: tuple[Node, ...], device: Device) -> Graph:
    build = Builder()
    inputs = tuple(input_node(f"in{i}", operand.type) for i, operand in enumerate(operands))
    scores, *masks = inputs
    if Band.of(node).attrs:
        (place, first, end), masks = masks, []
        is_hidden = build.emit(
            "or", build.emit("less", place, first), build.emit("less_equal", end, place)
        )
        scores = build.emit("where", is_hidden, build.scalar(-math.inf, scores), scores)
    for mask in masks:
        if mask.dtype.is_half and not device.settings.is_exact:
            scores = plus_half_mask(build, build.cast(scores, DType.f32), mask)
            continue
        # Narrowed to half, a mask's lowest float32 would become infinite, and its row NaN.
        common = scores.dtype if mask.dtype is scores.dtype else DType.f32
        scores = build.emit("add", build.cast(scores, common), build.cast(mask, common))
    return Graph(inputs, (build.cast(build.emit("softmax", scores), node.dtype),))
