"""Chooses how attention runs: in MLX's fused kernel, whole, or a chunk of queries at a time."""

from __future__ import annotations

from dataclasses import replace

from mlx_kiln.ir import Choice, DType, Node
from mlx_kiln.ir.ops.attention import score_bytes
from mlx_kiln.passes.patterns import Op
from mlx_kiln.passes.rewriter import Rewriter, rewriting, rule
from mlx_kiln.passes.simplify import TIDYING
from mlx_kiln.passes.verdicts import TIMED, signature

_TINY_BYTES = 1024
"""With so few scores, rounding them to half would save nothing."""
_FEW_QUERIES = 8
"""Up to here MLX takes another kernel, which has fewer head sizes."""


@rule(Op("attention"))
def choose_attention(build: Rewriter, node: Node) -> Node | None:
    if node.choice or node.dtype is DType.f64 or not all(x.size for x in node.inputs):
        return None
    machine = build.settings.machine
    q, _, v = node.inputs[:3]
    head = max(q.shape[3], v.shape[3])
    fused_head = next((size for size in machine.attention_heads if head <= size <= 2 * head), None)
    streams = node.dtype.name in machine.streaming_attention and q.shape[1] > _FEW_QUERIES
    size, limit = score_bytes(node), build.settings.threshold("attention.score_bytes")
    if node.dtype.is_half and size <= _TINY_BYTES and not (fused_head and streams):
        wide = [build.cast(x, DType.f32) for x in node.inputs]
        return build.cast(build.rebuild(node, wide, scores=DType.f32), node.dtype)
    verdict = build.settings.verdicts.get(signature(node))
    if verdict == "stock":
        return build.add(replace(node, choice=Choice("stock", TIMED)))
    if fused_head and (streams or size <= limit) and verdict != "products":
        return _fused(build, node, fused_head, streams)
    cited = build.settings.cite("attention.score_bytes")
    choice = (
        Choice("whole", f"{size} bytes of scores <= {cited}")
        if size <= limit
        else Choice("chunked", f"{size} bytes of scores > {cited}")
    )
    if verdict:
        choice = replace(choice, reason=f"{TIMED}; {choice.reason}")
    return build.add(replace(node, choice=choice))


def _fused(build: Rewriter, node: Node, head: int, streams: bool) -> Node:
    padded = [build.pad(x, (0,) * 4, (0, 0, 0, head - x.shape[3])) for x in node.inputs[:3]]
    reason = f"MLX has a fused kernel for heads of {head}"
    if tuple(padded) != node.inputs[:3]:
        reason += ", to which these are padded with zeros"
    if not streams:
        cited = build.settings.cite("attention.score_bytes")
        reason += f"; {score_bytes(node)} bytes of scores <= {cited}"
    # That kernel's scores are float32 whatever its operands are.
    scores = node.dtype if streams else node.attrs["scores"]
    chosen = replace(node, choice=Choice("fused", reason))
    out = build.rebuild(chosen, [*padded, *node.inputs[3:]], scores=scores)
    return build.slice(out, 3, 0, node.shape[3])


select_attention = rewriting(*TIDYING, choose_attention)
