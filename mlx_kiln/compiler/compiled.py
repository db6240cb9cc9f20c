"""A compiled graph: its program, its memory, and the differentiable function that runs it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.autodiff.gradients import Gradient
from mlx_kiln.compiler.autodiff.resampler import BackwardObserver
from mlx_kiln.compiler.autodiff.transforms import differentiable
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.compiler.memory.fitting import Candidate, fitted, program_of
from mlx_kiln.compiler.memory.footprint import footprint
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Graph
from mlx_kiln.runtime.executor import Executor, Function
from mlx_kiln.runtime.ranks import in_agreement


class Compiled:
    """Making one needs no device: kernels are built, and checked, at the first `run`."""

    def __init__(
        self, chosen: Candidate, options: Options, observe_backward: BackwardObserver
    ) -> None:
        self.settings, self._whole = chosen.settings, chosen.whole
        self._observe_backward, self._options = observe_backward, options
        self._adopt(chosen.graph, chosen.program)

    def _adopt(self, graph: Graph, program: Program) -> None:
        self.graph, self.program = graph, program
        self.memory = footprint(program, self.settings, self._options.limit_bytes)

    def _vet(self) -> None:
        graph = first_use.vetted(self.graph, self.program, self.settings)
        if graph is self.graph:
            return
        program = program_of(graph, len(self.program.outputs), self.settings)
        if footprint(program, self.settings, limit=0).peak_bytes > self._options.limit_bytes:
            # Stock ops need more memory, and the strips were cut for kernels.
            stock = fitted(
                self._whole, replace(self.settings, kernels="stock", estimates={}), self._options
            )
            graph, program = stock.graph, stock.program
        self._adopt(graph, program)

    @cached_property
    def run(self) -> Function:
        settings, group = self.settings, self._options.group
        if first_use.needs_vetting(settings):
            self._vet()
        executor = Executor(self.program, settings.machine.name, self.memory.waits, group)
        return differentiable(
            in_agreement(executor, self.program, group) if group else executor,
            Gradient(self._whole, settings, self._observe_backward),
            (*self._whole.inputs, *self._whole.outputs),
        )
