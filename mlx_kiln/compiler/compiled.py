"""A compiled graph: its program, its memory, and the function that runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import Scheduler
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.compiler.driver import searched_again
from mlx_kiln.compiler.memory.fitting import ordered
from mlx_kiln.compiler.memory.needs import Need
from mlx_kiln.compiler.memory.thrift import with_plain_weights
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.races import Doubts
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.runtime.executor import Executor, Function
from mlx_kiln.runtime.pacing import CEILING
from mlx_kiln.runtime.ranks import in_agreement
from mlx_kiln.runtime.targets.metal import Launcher


class Compiled:
    """A solution that can run. Its kernels are built, and checked, at the first `run`."""

    def __init__(self, solution: Solution, options: Options) -> None:
        self.solution, self._chosen, self.options = solution, solution, options
        self._own_options = options
        """The model's, with only that part of the limit which other stages leave."""
        self._launchers: dict[Launch, Launcher] = {}
        self._is_vetted = not first_use.needs_vetting(solution.device)

    @property
    def program(self) -> Program:
        return self.solution.program

    def substituted(self, substitution: Substitution) -> Compiled | None:
        """Return the same kernels on other weights; None if a check or a race has replaced some."""
        if self.solution is not self._chosen:
            return None
        new = Compiled(self.solution.substituted(substitution), self.options)
        new._launchers, new._is_vetted = self._launchers, self._is_vetted
        return new

    def _vetted(self) -> Solution:
        old, options = self.solution, self._own_options
        if not first_use.has_sound_tensor_tile(old.program, old.device):
            chip = old.device.chip.without_tensor_tile()
            old = self._refitted(old.device.with_chip(chip), options)
        device, graph = old.device, first_use.vetted(old.graph, old.program, old.device)
        if graph is old.graph:
            return old
        program, memory, least_bytes = ordered(graph, len(old.whole.outputs), Scheduler(device))
        if least_bytes > options.limit_bytes:
            # Stock ops need more memory, and the strips were cut for kernels.
            return self._refitted(device.with_settings(kernels="stock"), options)
        footprint = memory.footprint(program.steps, options.limit_bytes)
        return replace(old, graph=graph, program=emit(program), memory=footprint)

    def _refitted(
        self, device: Device, options: Options, pinned: Mapping[str, str] | None = None
    ) -> Solution:
        old = self.solution
        best = searched_again(old.whole, device, options, pinned)
        new = best.emitted(old.whole, options.limit_bytes)
        return replace(new, kept_wide=old.kept_wide, modules=old.modules)

    def run(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        if self._doubts and self._doubts.are_due():
            self.settle_doubts()
        return self._function(arrays)

    def settle_doubts(self) -> None:
        """Race the doubtful kernels, and plan again if MLX's own ops have beaten any."""
        self._vet()
        doubts, self._doubts = self._doubts, None
        if doubts and self.solution is self._chosen and (winners := doubts.winners()):
            self._plan_again(self.solution.device, self._own_options, winners)

    @property
    def need(self) -> Need:
        return Need.of(self.program, self.solution.memory.peak_bytes)

    def fit_in(self, room: int) -> None:
        """Plan again, under a lower limit than the user's."""
        self._plan_again(self.solution.device, replace(self.options, memory_limit=max(1, room)))

    def keep_plain_weights(self) -> None:
        """Plan again, and keep no large weight in a form that takes more memory."""
        device = with_plain_weights(self.solution.whole, self.solution.device)
        self._plan_again(device, self.options)

    def _plan_again(
        self, device: Device, options: Options, pinned: Mapping[str, str] | None = None
    ) -> None:
        self.solution, self._own_options = self._refitted(device, options, pinned), options
        self._is_vetted = not first_use.needs_vetting(self.solution.device)
        vars(self).pop("_function", None)

    @cached_property
    def _doubts(self) -> Doubts | None:
        return Doubts.of(self.solution, self.options)

    def _vet(self) -> None:
        if not self._is_vetted:
            self.solution, self._is_vetted = self._vetted(), True

    @cached_property
    def _function(self) -> Function:
        self._vet()
        whole, device, group = self.solution.whole, self.solution.device, self.options.group
        waits = self.solution.memory.waits
        executor = Executor(self.program, device.name, waits, group, self._launchers)
        run: Function = in_agreement(executor, self.program, group) if group else executor
        if self.options.memory_limit is not None:
            held = self.solution.memory.weight_bytes + sum(x.type.nbytes for x in whole.inputs)
            run = CEILING.leaving(max(0, self._own_options.limit_bytes - held))(run)
        return run
