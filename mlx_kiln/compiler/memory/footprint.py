"""The model of memory: when each buffer of a program lives, and the peak that results."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.attention.products import attends_in_place
from mlx_kiln.codegen.program import Buffer, Program, Schedule, buffer_of
from mlx_kiln.codegen.variant import variant_of
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.compiler.memory.expansions import window_ends
from mlx_kiln.compiler.memory.windows import Event, least_peak, paced
from mlx_kiln.ir import Kind, Node, kind_of, traits
from mlx_kiln.ir.ops.fusion import anchor_of
from mlx_kiln.ir.ops.movement import only_splits
from mlx_kiln.ir.table import is_local, is_view
from mlx_kiln.runtime.batches import Waits

_ARGUMENT_BYTES = 256
"""For the sizes that each launch is passed."""
_LIBRARY_ELEMENTS = 2**31 - 1
"""The largest tensor that a library's convolution is trusted with."""


@dataclass(frozen=True)
class StepUse:
    """What memory adds to a step's schedule."""

    peak_bytes: int
    """The most that is allocated, weights and inputs too, while it runs."""
    moves_data: bool
    copies: tuple[Work, ...]


@dataclass(frozen=True)
class Footprint:
    """The memory that a program takes under one limit. It refers to steps and calls by number."""

    weight_bytes: int
    loading_bytes: int
    """The most that is allocated while the first run repacks the weights."""
    steps: tuple[StepUse, ...]
    waits: Waits

    @property
    def peak_bytes(self) -> int:
        return max([self.loading_bytes, *(step.peak_bytes for step in self.steps)])


class Memory:
    """What each of a program's calls allocates, and which buffers it reads."""

    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device
        self._strided: set[Node] = set()
        self._owners: dict[Node, Buffer] = {}
        """For each call that is a view, the buffer that it lies in."""
        self._sizes: dict[Buffer, int] = {}
        self._scratch: dict[Node, int] = {}
        """For each call that is no view."""
        self._copied: set[Node] = set()
        """The transposes that MLX copies for a call which reads in order."""
        for step in program.steps:
            for call, scratch in zip(step.calls, step.scratch, strict=True):
                self._place(call, scratch)

    @cached_property
    def fixed_bytes(self) -> int:
        """What is allocated throughout a run: the weights, the inputs and launches' arguments."""
        allocation, program = self._device.allocation, self._program
        arguments = allocation(_ARGUMENT_BYTES) * sum(x.op == "launch" for x in program.calls)
        types = [x.type for x in program.held] + [x.type for x in program.inputs]
        return arguments + sum(allocation(x.nbytes) for x in types)

    @cached_property
    def _loading_bytes(self) -> int:
        """The most that is allocated while the weights are repacked, one at a time."""
        allocation, unloaded, extras = self._device.allocation, 0, []
        for weight in reversed(self._program.held):
            extras.append(allocation(weight.making_bytes) - unloaded)
            unloaded += allocation(weight.type.nbytes)
        return self.fixed_bytes + max(extras, default=0)

    def least_bytes(self, steps: Sequence[Schedule]) -> int:
        """Return the peak of the program's steps in this order, if every call is waited for."""
        events = self._events(steps, map(self._owner, self._program.outputs))
        return max(self._loading_bytes, self.fixed_bytes + least_peak(events))

    def footprint(self, steps: Sequence[Schedule], limit: float) -> Footprint:
        """Return the memory of the steps in this order, with as many waits as `limit` needs."""
        events = self._events(steps, map(self._owner, self._program.outputs))
        forced = window_ends(steps, self._scratch)
        bodies = [loop.calls for loop in self._program.loops]
        during, waits = paced(
            events, self.fixed_bytes, forced, bodies, self._device.settings, limit
        )
        peaks, uses = iter(during), []
        for step in steps:
            peak = max((next(peaks) for _ in step.calls), default=0)
            moving = any(x in self._scratch or x in self._copied for x in step.calls)
            uses.append(StepUse(peak, moving, self.copies(step)))
        stored = sum(weight.type.nbytes for weight in self._program.held)
        return Footprint(stored, self._loading_bytes, tuple(uses), waits)

    def copies(self, step: Schedule) -> tuple[Work, ...]:
        """Return the work of a step's reshapes and transposes that MLX has to copy for."""
        copied = (x for x in step.calls if x in self._copied or (x in self._scratch and is_view(x)))
        return tuple(Work(traffic(call)) for call in copied)

    def scratch_bytes(self, step: Schedule) -> int:
        """Return the most that one step holds at once, besides its operands and its results."""
        outer = {*map(self._owner, (*step.operands, *step.results))}
        return least_peak(self._events([step], outer, uncounted=outer))

    def weight_scratch_bytes(self, step: Schedule) -> int:
        """Return the scratch that a step makes from weights, and that no strip lessens."""
        made: dict[Node, int] = {}
        for call in step.calls:
            if all(x.is_constant or x in made for x in call.inputs):
                made[call] = self._sizes.get((call, 0), 0)
        return max(made.values(), default=0)

    def excess(self, step: Schedule) -> float:
        """Return how many times too large a step is for one buffer, one launch or its scratch."""
        node, variant, limit = anchor_of(step.node), variant_of(step.node), self._device.threshold
        longest = max((2 * x.multiplies / max(1, x.launches) for x in step.work), default=0)
        found = [longest / max(1, limit("launch.flops"))]
        if kind_of(node) is not Kind.INDEX_MAP:
            found += [x.nbytes / max(1, limit("memory.buffer_bytes")) for x in step.node.types]
        if variant.scratch_limit:
            scratch = self.scratch_bytes(step) - self.weight_scratch_bytes(step)
            found.append(scratch / max(1, limit(variant.scratch_limit)))
        if node.op == "conv" and not variant.is_generated:
            found.append(max(node.size, node.inputs[0].size) / _LIBRARY_ELEMENTS)
        return max(found)

    def _events(
        self, steps: Sequence[Schedule], kept: Iterable[Buffer], uncounted: Collection[Buffer] = ()
    ) -> list[Event]:
        """Return what each call allocates and frees. Buffers that are `kept` are never freed."""
        sizes, needed, events = self._sizes, set(kept), []
        for step in reversed(steps):
            for call in reversed(step.calls):
                made = [(call, i) for i in range(len(call.types))] * (call in self._scratch)
                allocated = freed = self._scratch.get(call, 0)
                for buffer in made:
                    allocated += 0 if buffer in uncounted else sizes[buffer]
                for buffer in (*made, *map(self._owner, call.inputs)):
                    if buffer not in needed:
                        needed.add(buffer)
                        freed += sizes.get(buffer, 0)
                events.append(Event(allocated, freed, bool(made)))
        return events[::-1]

    def _owner(self, node: Node) -> Buffer:
        return self._owners.get(node) or buffer_of(node)

    def _place(self, call: Node, scratch: int) -> None:
        strided = [x for x in call.inputs if x in self._strided]
        if self._is_strided(call, any(x.size >= call.size for x in strided)):
            self._strided.add(call)
        if call.op in ("launch", "conv"):
            self._copied.update(x for x in call.inputs if x.op == "transpose")
        if is_view(call) and (call.op != "reshape" or not strided or only_splits(call)):
            self._owners[call] = self._owner(call.inputs[0])
            return
        if traits(call).in_place:
            self._owners[call] = self._owner(call.inputs[0])
            self._sizes[call, 0] = self._scratch[call] = 0
            return
        allocation = self._device.allocation
        for index, type_ in enumerate(call.types):
            self._sizes[call, index] = allocation(type_.nbytes)
        self._scratch[call] = scratch and allocation(scratch)
        if call.op == "matmul":
            strided = [x for x in strided if not self._is_transposed_matrix(x)]
        if strided and not (is_local(call) or attends_in_place(call, self._device)):
            self._scratch[call] += sum(allocation(x.type.nbytes) for x in strided)

    def _is_transposed_matrix(self, x: Node) -> bool:
        """Whether a product reads it as it lies."""
        swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return x.op == "transpose" and x.attrs["perm"] == swap and x.inputs[0] not in self._strided

    def _is_strided(self, call: Node, inherits: bool) -> bool:
        match call.op:
            case "transpose" if call.rank == 2 and call.inputs[0].is_constant:
                return False  # only a product is given one, and reads it as it lies
            case "reshape":
                return inherits and only_splits(call)
            case "loop_variable" | "loop_result":
                return inherits
            case "slice" | "get_rows":
                leading = math.prod(call.shape[: call.attrs["axis"]])
                return inherits or not leading == call.attrs.get("step", 1) == 1
            case "attention":
                return not attends_in_place(call, self._device)
        keeps_order = inherits and kind_of(call) is Kind.ELEMENTWISE  # as MLX does
        return keeps_order or traits(call).strided
