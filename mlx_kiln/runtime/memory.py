"""When each buffer lives, where the executor waits for the device, and the peak that results.

MLX frees a buffer only once the work that reads it has finished. So the executor submits a window
of work at a time, and waits for the window before: at most two windows' buffers exist at once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from mlx_kiln.codegen.lower import Program
from mlx_kiln.ir import OPS, Node, Settings
from mlx_kiln.ir.ops.linear import reaches_winograd

_WINOGRAD_GROWTH = (8 / 6) ** 2


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    during: dict[Node, int]
    """The most that is allocated, weights and inputs too, while each piece of work runs."""
    checkpoints: frozenset[Node]
    """The last piece of work of each window."""

    @property
    def peak_bytes(self) -> int:
        return max(self.during.values(), default=self.weight_bytes)


def is_view(node: Node) -> bool:
    if node.op == "reshape":
        return _only_splits(node) or is_contiguous(node.inputs[0])
    return node.op == "result" or (node.op in OPS and OPS[node.op].view)


def _only_splits(reshape: Node) -> bool:
    before, after = (set(accumulate(x.shape, mul, initial=1)) for x in (*reshape.inputs, reshape))
    return before <= after


def is_contiguous(node: Node) -> bool:
    if node.op == "reshape":
        return not _only_splits(node) or is_contiguous(node.inputs[0])
    if node.op == "slice":
        leading = node.shape[: node.attrs["axis"]]
        return math.prod(leading) == node.attrs["step"] == 1 and is_contiguous(node.inputs[0])
    return node.op not in ("transpose", "broadcast")


def _owner(node: Node) -> Node:
    """The value whose buffer a view lies in."""
    while node.op != "result" and is_view(node):
        node = node.inputs[0]
    return node


def scratch_bytes(node: Node, settings: Settings) -> int:
    """What MLX allocates for a piece of work, besides its results."""
    if is_view(node) or node.is_constant:
        return 0
    copies = sum(x.type.nbytes for x in node.inputs if not is_contiguous(x))
    if node.op == "launch":
        return copies
    if node.op != "conv":
        return copies if node.op in ("matmul", "attention") else 0
    x, weight = node.inputs
    if settings.machine.name == "host":
        windows = node.size // node.shape[-1] * math.prod(weight.shape[1:-1]) * x.shape[-1]
        return copies + 4 * (windows + 2 * x.size + weight.size + node.size)
    if reaches_winograd(node, settings):
        transformed = _WINOGRAD_GROWTH * (x.type.nbytes + node.type.nbytes)
        return copies + x.type.nbytes + int(transformed + 64 / 9 * weight.type.nbytes)
    return copies


def footprint(program: Program, settings: Settings) -> Footprint:
    work = [node for step in program.steps for node in step.work]
    weights = sum(node.type.nbytes for node in work if node.is_constant)
    last_read = {_owner(x): node for node in work for x in node.inputs if node.op != "result"}
    for kept in (*program.inputs, *program.outputs):
        last_read.pop(_owner(kept), None)
    freed_by = dict.fromkeys(work, 0)
    for buffer, reader in last_read.items():
        freed_by[reader] += 0 if buffer.is_constant else buffer.type.nbytes

    window_bytes = settings.threshold("memory.window_bytes")
    held = weights + sum(node.type.nbytes for node in program.inputs)
    during, checkpoints = {}, set()
    window = pending = pending_before = 0
    for node in work:
        is_new = not (is_view(node) or node.is_constant)
        scratch = scratch_bytes(node, settings)
        allocated = scratch + is_new * sum(type_.nbytes for type_ in node.types)
        during[node] = held = held + allocated
        window += allocated
        pending += scratch + freed_by[node]
        if is_new and window >= window_bytes:
            checkpoints.add(node)
            held -= pending_before if window_bytes else pending
            window, pending, pending_before = 0, 0, pending
    return Footprint(weights, during, frozenset(checkpoints))
