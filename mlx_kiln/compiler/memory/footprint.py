"""When each buffer lives, where the executor waits for the device, and the peak that results.

MLX frees a buffer only once the work that reads it has finished. So the executor submits a window
of work at a time, and waits for the window before: at most two windows' dead buffers exist at once.
Near a limit the windows shrink, until each call is waited for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.kernels.attention.products import attends_in_place
from mlx_kiln.codegen.program import Buffer, Lowered, Program, buffer_of
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.compiler.memory.expansions import window_ends
from mlx_kiln.ir import Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import last_uses
from mlx_kiln.ir.ops.movement import only_splits
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.ir.table import is_local, is_view
from mlx_kiln.runtime.batches import Checkpoint, Waits
from mlx_kiln.settings import Settings

_WINDOWS_IN_SPARE_MEMORY, _WINDOWS_IN_TIGHT_MEMORY = 3, 4
_SLACKS_IN_A_WINDOW = 4
"""With less slack than this share, the work between two waits would be too short to hide one."""
_READING_IN_ORDER = ("launch", "conv")
"""MLX copies a transposed operand of these."""
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Footprint:
    """The memory that a program takes."""

    weight_bytes: int
    loading_bytes: int
    """The most that is allocated while the first run repacks the weights."""
    during: dict[Node, int]
    """The most that is allocated, weights and inputs too, while each call runs."""
    waits: Waits
    views: frozenset[Node]
    """The calls that move no data."""

    @property
    def peak_bytes(self) -> int:
        return max([self.loading_bytes, *self.during.values()])

    def substituted(self, substitution: Substitution) -> Footprint:
        def renamed(by_call: dict[Node, _Value]) -> dict[Node, _Value]:
            return dict(zip(substitution.nodes(by_call), by_call.values(), strict=True))

        waits = replace(self.waits, checkpoints=renamed(self.waits.checkpoints))
        views = frozenset(substitution.nodes(self.views))
        return replace(self, during=renamed(self.during), waits=waits, views=views)


class Lifetimes:
    """What each of a program's calls allocates, and which buffers it reads."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self._settings = settings
        self._page = max(1, settings.threshold("memory.page_bytes"))
        self._strided: set[Node] = set()
        self._owners: dict[Node, Buffer] = {}
        self.views: set[Node] = set()
        self.sizes: dict[Buffer, int] = {}
        """Of the buffers that the program makes."""
        self.scratch: dict[Node, int] = {}
        """For each call that moves data."""
        calls = program.calls
        for node in calls:
            self._place(node)
        in_order = (x for node in calls if node.op in _READING_IN_ORDER for x in node.inputs)
        self.views -= {x for x in in_order if x.op == "transpose"}
        self.kept = {self.owner(node) for node in program.outputs}
        weights = program.weights
        self.weight_bytes = sum(weight.type.nbytes for weight in weights)
        launches = (node.attrs["launch"] for node in calls if node.op == "launch")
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
            takes_strides = is_local(node) or attends_in_place(node, self._settings)
            own = sum(work.scratch_bytes for work in work_of(node, self._settings))
            self.scratch[node] = sum(
                map(self._allocation, [own, *([] if takes_strides else copies)])
            )

    def _is_view(self, node: Node) -> bool:
        if node.op == "reshape":
            return node.inputs[0] not in self._strided or only_splits(node)
        return node.op == "result" or is_view(node)

    def _is_strided(self, node: Node) -> bool:
        if node.op == "transpose" and node.rank == 2 and node.inputs[0].is_constant:
            return False  # only a product is given one, and reads it as it lies
        inherits = any(x in self._strided and x.size >= node.size for x in node.inputs)
        match node.op:
            case "reshape":
                return inherits and only_splits(node)
            case "slice":
                leading = math.prod(node.shape[: node.attrs["axis"]])
                return inherits or not leading == node.attrs["step"] == 1
            case "attention":
                return not attends_in_place(node, self._settings)
        keeps_order = inherits and kind_of(node) is Kind.ELEMENTWISE  # as MLX does
        return keeps_order or traits(node).strided


class _Allowance(NamedTuple):
    """What a run may allocate at once."""

    ceiling: float
    windows: int = _WINDOWS_IN_SPARE_MEMORY
    """How many windows share the room for dead buffers; 0 if there is room for them all."""
    is_used_up: bool = False
    """Whether the run takes all of it, and not only what two windows need."""


def _allowance(program: Program, lives: Lifetimes, settings: Settings, limit: float) -> _Allowance:
    """The lowest peak once the weights are loaded, and some slack for dead buffers."""
    if not limit:
        return _Allowance(0)
    threshold = settings.threshold
    least = max(footprint(program, settings, 0).during.values(), default=0)
    live, window = least - lives.fixed_bytes, threshold("memory.window_bytes")
    # These two shares are given for speed, where short steps would not hide a wait.
    of_peak = least * threshold("memory.slack_percent") // 100
    of_window = window * threshold("memory.window_percent") // 100
    if 3 * live < 2 * of_window:  # such small tensors come and go in finer steps
        of_window = 0
    usual = max(live // 2, window // _SLACKS_IN_A_WINDOW)
    slack = min(max(usual, of_peak, of_window), threshold("memory.slack_bytes"))
    paced = math.inf if live <= threshold("memory.unpaced_bytes") else least + slack
    ceiling = min(limit, paced)
    if lives.fixed_bytes + sum((*lives.sizes.values(), *lives.scratch.values())) <= ceiling:
        return _Allowance(ceiling, windows=0)
    if limit <= paced or usual >= max(of_peak, of_window):
        return _Allowance(ceiling)
    windows = _WINDOWS_IN_TIGHT_MEMORY if of_window > of_peak else _WINDOWS_IN_SPARE_MEMORY
    return _Allowance(ceiling, windows, is_used_up=True)


def footprint(program: Program, settings: Settings, limit: float = math.inf) -> Footprint:
    """A program's memory, waiting as far as `limit` needs. A limit of 0 gives the lowest peak.

    With no limit too, it waits to keep within its `_allowance`.
    """
    lives = Lifetimes(program, settings)
    calls = program.calls
    dying = last_uses([(*lives.made_by(x), *lives.read_by(x)) for x in calls], lives.kept)
    ceiling, windows, is_used_up = _allowance(program, lives, settings, limit)
    window_bytes = settings.threshold("memory.window_bytes")
    expansions = window_ends(program, lives.scratch)
    during: dict[Node, int] = {}
    ends: list[tuple[Node, bool, int]] = []
    last: Node | None = None
    live, window, dead, dead_before = lives.fixed_bytes, 0, 0, 0
    for node, ending in zip(calls, dying, strict=True):
        allocated = lives.scratch.get(node, 0) + sum(
            lives.sizes[buffer] for buffer in lives.made_by(node)
        )
        spare = ceiling - live - allocated
        is_full = window >= window_bytes or windows * dead >= spare
        is_full |= node in expansions
        if last and node in lives.scratch and (is_full or dead + dead_before > spare):
            drains = dead > spare or not window_bytes or expansions.get(node, False)
            ends.append((last, drains, window))
            window, dead, dead_before = 0, 0, 0 if drains else dead
        during[node] = live + allocated + dead + dead_before
        freed = lives.scratch.get(node, 0) + sum(lives.sizes[buffer] for buffer in ending)
        live, window, dead = live + allocated - freed, window + allocated, dead + freed
        last = node if node in lives.scratch else last
    if ends and is_used_up:  # the next window may then start before the last but one is freed
        unused = max(0, int(ceiling) - max(during.values(), default=0))
        during = {node: size + unused for node, size in during.items()}
    own_peak = max(during.values(), default=0) - lives.fixed_bytes
    next_windows = [*(size for _, _, size in ends), window][1:]
    checkpoints = {
        end: Checkpoint(drains, own_peak - size)
        for (end, drains, _), size in zip(ends, next_windows, strict=True)
    }
    waits = Waits(checkpoints, at_start=lives.fixed_bytes + 2 * own_peak > ceiling)
    return Footprint(lives.weight_bytes, lives.loading_bytes, during, waits, frozenset(lives.views))


def scratch_bytes(step: Lowered, settings: Settings) -> int:
    """The most that one step holds at once, besides its operands and its results."""
    lives = Lifetimes(Program(step.operands, (step,), step.results), settings)
    dying = last_uses([(*lives.made_by(x), *lives.read_by(x)) for x in step.calls], lives.kept)
    most = held = 0
    for call, ending in zip(step.calls, dying, strict=True):
        held += sum(
            lives.sizes[buffer] for buffer in lives.made_by(call) if buffer not in lives.kept
        )
        most = max(most, held + lives.scratch.get(call, 0))
        held -= sum(lives.sizes[buffer] for buffer in ending)
    return most
