"""When each buffer lives, where the executor waits for the device, and the peak that results.

MLX frees a buffer only once the work that reads it has finished. So the executor submits a window
of work at a time, and waits for the window before: at most two windows' dead buffers exist at once.
Near a limit the windows shrink, until each piece of work is waited for.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.lower import Program
from mlx_kiln.ir import Constant, Kind, Node, Settings, kind_of
from mlx_kiln.ir.table import is_view
from mlx_kiln.runtime.memory.scratch import scratch_bytes

Buffer = tuple[Node, int]
"""A node, and which of its results."""

_WINDOWS_IN_SPARE_MEMORY = 3


class Checkpoint(NamedTuple):
    drains: bool
    """Whether it waits for its own window, and not only for the one before."""
    room: int
    """The next window fits under the peak once the run's own buffers are down to this."""


@dataclass(frozen=True)
class Waits:
    checkpoints: dict[Node, Checkpoint] = field(default_factory=dict)
    """By the last piece of work of each window."""
    at_start: bool = False
    """Whether the limit has no room for what an earlier call may not have freed yet."""


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    loading_bytes: int
    """The most that is allocated while the first run repacks the weights."""
    during: dict[Node, int]
    """The most that is allocated, weights and inputs too, while each piece of work runs."""
    waits: Waits
    views: frozenset[Node]
    """The work that moves no data."""

    @property
    def peak_bytes(self) -> int:
        return max([self.loading_bytes, *self.during.values()])


def buffer_of(node: Node) -> Buffer:
    return (node.inputs[0], node.attrs["index"]) if node.op == "result" else (node, 0)


def in_loading_order(program: Program) -> list[Constant]:
    """The weights that take most to repack come first, while memory is emptiest."""
    work = (node for step in program.steps for node in step.work)
    weights = dict.fromkeys(node.constant for node in work if node.is_constant)
    return sorted(weights, key=lambda weight: -weight.making_bytes)


class Lifetimes:
    """What each piece of a program's work allocates, and which buffers it reads."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self._settings = settings
        self._page = max(1, settings.threshold("memory.page_bytes"))
        self._strided: set[Node] = set()
        self._owners: dict[Node, Buffer] = {}
        self.views: set[Node] = set()
        self.sizes: dict[Buffer, int] = {}
        """Of the buffers that the program makes."""
        self.scratch: dict[Node, int] = {}
        """For each piece of work that moves data."""
        work = [node for step in program.steps for node in step.work]
        for node in work:
            self._place(node)
        self.kept = {self.owner(node) for node in program.outputs}
        weights = in_loading_order(program)
        self.weight_bytes = sum(weight.type.nbytes for weight in weights)
        launches = (node.attrs["launch"] for node in work if node.op == "launch")
        arguments = [4 * max(MIN_ELEMENTS, len(launch.sizes)) for launch in launches]
        given = [weight.type.nbytes for weight in weights] + [x.type.nbytes for x in program.inputs]
        self.fixed_bytes = sum(map(self._allocation, (*given, *arguments)))
        self.loading_bytes = held = self.fixed_bytes
        for weight in reversed(weights):
            self.loading_bytes = max(
                self.loading_bytes, held + self._allocation(weight.making_bytes)
            )
            held -= self._allocation(weight.type.nbytes)

    def owner(self, node: Node) -> Buffer:
        """The buffer that a value lies in."""
        return self._owners.get(node) or buffer_of(node)

    def made_by(self, node: Node) -> list[Buffer]:
        return [(node, index) for index in range(len(node.types)) if (node, index) in self.sizes]

    def read_by(self, node: Node) -> set[Buffer]:
        operands = () if node.op == "result" else node.inputs
        return {buffer for buffer in map(self.owner, operands) if buffer in self.sizes}

    def _allocation(self, size: int) -> int:
        """A GPU's allocator rounds up, and any may hand out a cached buffer that is larger."""
        if self._settings.machine.name != "host":
            size += -size % self._page if size > self._page else size
        return min(2 * size, size + 2 * self._page)

    def _place(self, node: Node) -> None:
        if self._is_strided(node):
            self._strided.add(node)
        if self._is_view(node):
            self.views.add(node)
            if node.op != "result":
                self._owners[node] = self.owner(node.inputs[0])
        elif not node.is_constant:
            for index, type_ in enumerate(node.types):
                self.sizes[node, index] = self._allocation(type_.nbytes)
            copies = [x.type.nbytes for x in node.inputs if x in self._strided]
            takes_strides = kind_of(node) in (Kind.ELEMENTWISE, Kind.INDEX_MAP)
            own = 0 if node.op == "reshape" else scratch_bytes(node, self._settings)
            self.scratch[node] = sum(
                map(self._allocation, [own, *([] if takes_strides else copies)])
            )

    def _is_view(self, node: Node) -> bool:
        if node.op == "reshape":
            return node.inputs[0] not in self._strided or _only_splits(node)
        return node.op == "result" or is_view(node)

    def _is_strided(self, node: Node) -> bool:
        inherits = any(x in self._strided and x.size >= node.size for x in node.inputs)
        match node.op:
            case "reshape":
                return inherits and _only_splits(node)
            case "slice":
                leading = math.prod(node.shape[: node.attrs["axis"]])
                return inherits or not leading == node.attrs["step"] == 1
            case "transpose" | "broadcast" | "attention" | "interleave":
                return True
        return inherits and kind_of(node) is Kind.ELEMENTWISE  # MLX keeps the operand's order


def _only_splits(reshape: Node) -> bool:
    before, after = (set(accumulate(x.shape, mul, initial=1)) for x in (*reshape.inputs, reshape))
    return before <= after


def footprint(program: Program, settings: Settings, limit: float = math.inf) -> Footprint:
    """The peak is above `limit` only if no waiting can help. A limit of 0 gives the lowest peak."""
    lives = Lifetimes(program, settings)
    work = [node for step in program.steps for node in step.work]
    reads_left = Counter(buffer for node in work for buffer in lives.read_by(node))
    window_bytes = settings.threshold("memory.window_bytes")
    during: dict[Node, int] = {}
    ends: list[tuple[Node, bool, int]] = []
    last: Node | None = None
    live, window, dead, dead_before = lives.fixed_bytes, 0, 0, 0
    for node in work:
        made, read = lives.made_by(node), lives.read_by(node)
        allocated = lives.scratch.get(node, 0) + sum(lives.sizes[buffer] for buffer in made)
        spare = limit - live - allocated
        is_full = window >= window_bytes or _WINDOWS_IN_SPARE_MEMORY * dead >= spare
        if last and node in lives.scratch and (is_full or dead + dead_before > spare):
            drains = dead > spare or not window_bytes
            ends.append((last, drains, window))
            window, dead, dead_before = 0, 0, 0 if drains else dead
        during[node] = live + allocated + dead + dead_before
        reads_left.subtract(read)
        dying = [x for x in (*made, *read) if not reads_left[x] and x not in lives.kept]
        freed = lives.scratch.get(node, 0) + sum(lives.sizes[buffer] for buffer in dying)
        live, window, dead = live + allocated - freed, window + allocated, dead + freed
        last = node if node in lives.scratch else last
    own_peak = max(during.values(), default=0) - lives.fixed_bytes
    next_windows = [*(size for _, _, size in ends), window][1:]
    checkpoints = {
        end: Checkpoint(drains, own_peak - size)
        for (end, drains, _), size in zip(ends, next_windows, strict=True)
    }
    waits = Waits(checkpoints, at_start=lives.fixed_bytes + 2 * own_peak > limit)
    return Footprint(lives.weight_bytes, lives.loading_bytes, during, waits, frozenset(lives.views))
