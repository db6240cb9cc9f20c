"""Decides which nodes share a kernel.

A *group* is elementwise ops over one number of elements, around at most one anchor. Index maps
and widening casts join no group: they *float*, and each kernel that reads one does it itself.

Groups grow in one sweep. A group is *sealed* when something outside first reads it, and it runs at
that point. Until then nothing depends on it, so it can take in any operand without making a cycle.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from mlx_kiln.ir import OPS, DType, Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors, beneath_reshapes
from mlx_kiln.ir.ops.gathers import ROW_POOLS
from mlx_kiln.ir.settings import MAX_BUFFERS
from mlx_kiln.passes.select_conv import is_generated, is_implicit_gemm

KERNEL_TYPES = (DType.f32, DType.f16, DType.bf16, DType.bool)
_MAX_MEMBERS = 48
_MAX_FLOATING = 40
"""Index maps and loads behind one operand. It bounds the text of a kernel."""
_MAX_FLOATING_READS = 23
"""Distinct values behind one operand, each of which takes a buffer."""
_ARITHMETIC = ("neg", "add", "sub", "mul")
_SPARE_BUFFERS = 3
"""For the sizes, and for moments coming in and going out."""


@dataclass(eq=False)
class Group:
    members: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    sealed: bool = False


class Grouping:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.group_of: dict[Node, Group] = {}
        self.floating: dict[Node, int] = {}
        """Each floating node, with the size of its expression."""
        self.schedule: list[Node | Group] = []
        for node in _deepest_first(graph):
            self._place(node)
        self._seal_reads(graph.outputs)

    def reads(self, operands: tuple[Node, ...]) -> list[Node]:
        """The values that are not floating, which these operands come from."""
        found: dict[Node, None] = {}
        for x in operands:
            found |= dict.fromkeys(self.reads(x.inputs) if x in self.floating else [x])
        return list(found)

    def _place(self, node: Node) -> None:
        if node.op == "interleave" and self._can_scatter(node.inputs[0]):
            self._join(node, [self.group_of[node.inputs[0]]])
        elif (cost := self._floating_cost(node)) <= _MAX_FLOATING:
            self.floating[node] = cost
        elif _has_kernel(node) and kind_of(node) is not Kind.INDEX_MAP and self._fits(node, []):
            self._join(node, self._groups_to_join(node))
        else:
            self._seal_reads(node.inputs)
            self.schedule.append(node)

    def _can_scatter(self, phases: Node) -> bool:
        """Only the implicit GEMM can write its phases straight into the woven image."""
        is_only_use = self._graph.use_count(phases) == 1
        return is_implicit_gemm(phases) and phases in self.group_of and is_only_use

    def _floating_cost(self, node: Node) -> int:
        users = self._graph.users[node]
        floats = _has_kernel(node) and (
            kind_of(node) is Kind.INDEX_MAP
            or (_widens(node) and node not in self._graph.outputs and all(map(_has_kernel, users)))
            or self._lies_between_split_and_join(node)
        )
        if not floats or len(self.reads(node.inputs)) > _MAX_FLOATING_READS:
            return _MAX_FLOATING + 1
        return 1 + sum(self.floating.get(x, 1) for x in node.inputs)

    def _lies_between_split_and_join(self, node: Node) -> bool:
        """As rotary embedding's arithmetic does, which can then be one kernel."""
        operands = [x for x in map(beneath_reshapes, node.inputs) if x in self.floating]
        is_split = any(x.op in ("slice", *_ARITHMETIC) and x.size == node.size for x in operands)
        is_epilogue = any(self._in_step(node, x) for x in node.inputs)
        if node.op not in _ARITHMETIC or not is_split or is_epilogue:
            return False
        while node.op in ("reshape", *_ARITHMETIC) and self._graph.use_count(node) == 1:
            if not (users := self._graph.users[node]):
                break
            node = users[0]
        return node.op == "concat" and node.attrs["axis"] == node.rank - 1

    def _in_step(self, node: Node, operand: Node) -> Node | None:
        """The value whose i-th element is what `node` reads for its own i-th, if there is one."""
        while operand in self.floating and (operand.op == "reshape" or _widens(operand)):
            operand = operand.inputs[0]
        streamed = node.inputs[0] if node.op == "moments" else node
        return operand if operand.size == streamed.size and operand in self.group_of else None

    def _groups_to_join(self, node: Node) -> list[Group]:
        gathers = node.op in ("conv", "resample", *ROW_POOLS)
        streamed = int(not gathers) if kind_of(node) is Kind.ANCHOR else len(node.inputs)
        direct = [
            self._in_step(node, x) if i < streamed else None for i, x in enumerate(node.inputs)
        ]
        others = tuple(x for x, found in zip(node.inputs, direct, strict=True) if found is None)
        self._seal_reads(others)
        near = list(dict.fromkeys(self.group_of[x] for x in direct if x is not None))
        able = [g for g in reversed(near) if not (g.anchor and kind_of(node) is Kind.ANCHOR)]
        joined: list[Group] = []
        # A norm's epilogue comes before a convolution's, since it saves a whole pass over memory.
        for group in sorted(able, key=lambda g: not g.anchor or g.anchor.op == "conv"):
            clash = group.sealed or (group.anchor and any(other.anchor for other in joined))
            if not clash and self._fits(node, [*joined, group]):
                joined.append(group)
        always_there = all(x.op in ("constant", "input") for x in self.reads(others))
        if not joined and able == near[:1] == near and always_there and self._fits(node, able):
            joined = able
        for group in near:
            if group not in joined:
                self._seal(group)
        return joined

    def _fits(self, node: Node, groups: list[Group]) -> bool:
        members = {node, *(member for group in groups for member in group.members)}
        read = {x for member in members for x in self.reads(member.inputs) if x.scalar is None}
        maybe_stored = [
            member
            for member in members
            if member in self._graph.outputs or not members.issuperset(self._graph.users[member])
        ]
        buffers = len(read - members) + len(maybe_stored) + _SPARE_BUFFERS
        return len(members) <= _MAX_MEMBERS and buffers <= MAX_BUFFERS

    def _join(self, node: Node, groups: list[Group]) -> None:
        home, *merged = groups or [Group()]
        for member in (*(member for group in merged for member in group.members), node):
            home.members.append(member)
            self.group_of[member] = home
            if kind_of(member) is Kind.ANCHOR:
                home.anchor = member

    def _seal_reads(self, operands: tuple[Node, ...]) -> None:
        for x in self.reads(operands):
            if x in self.group_of:
                self._seal(self.group_of[x])

    def _seal(self, group: Group) -> None:
        if not group.sealed:
            group.sealed = True
            self.schedule.append(group)


def _widens(node: Node) -> bool:
    return node.op == "cast" and node.inputs[0].dtype.is_half and node.dtype is DType.f32


def _has_kernel(node: Node) -> bool:
    kind = kind_of(node)
    has_tables = node.op in ("take", "resample", "gather_rows", *ROW_POOLS)
    data = node.inputs[:1] if has_tables else node.inputs
    if kind is Kind.OPAQUE or not all(x.size and x.dtype in KERNEL_TYPES for x in (node, *data)):
        return False
    match node.op:
        case "conv":
            return is_generated(node)
        case "transpose":  # moving the last axis needs MLX's tiled copy to be quick
            return bool(node.attrs["perm"][-1] == node.rank - 1)
        case "take":
            table = node.inputs[1]
            is_table = table.is_constant and table.rank == 1 and table.dtype is DType.i32
            return is_table and table.size > 1 and bool(table.constant.numpy().min() >= 0)
    return kind is not Kind.ELEMENTWISE or bool(OPS[node.op].formula)


def _deepest_first(graph: Graph) -> Iterator[Node]:
    """Main branches before shortcuts, so that a value's first reader is usually its norm."""
    depth = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes:
        depth[node] = 1 + max((depth[x] for x in node.inputs), default=0)
    return ancestors(
        graph.outputs,
        set(graph.inputs),
        lambda node: sorted(node.inputs, key=depth.__getitem__, reverse=True),
    )
