"""A compiled graph: its program, its memory, and the differentiable function that runs it."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import cached_property

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.autodiff.gradients import Gradient
from mlx_kiln.compiler.autodiff.resampler import BackwardObserver
from mlx_kiln.compiler.autodiff.transforms import differentiable
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.compiler.memory.fitting import Candidate, fitted, program_of
from mlx_kiln.compiler.memory.footprint import footprint
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Graph
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.runtime.executor import Executor, Function
from mlx_kiln.runtime.ranks import in_agreement
from mlx_kiln.runtime.targets.metal import Launcher


class Compiled:
    """Making one needs no device: kernels are built, and checked, at the first `run`."""

    def __init__(
        self, chosen: Candidate, options: Options, observe_backward: BackwardObserver
    ) -> None:
        self.settings, self._whole = chosen.settings, chosen.whole
        self._observe_backward, self._options = observe_backward, options
        self._chosen_graph = chosen.graph
        self._launchers: dict[Launch, Launcher] = {}
        self._is_vetted = not first_use.needs_vetting(self.settings)
        self._adopt(chosen.graph, chosen.program)

    def substituted(self, substitution: Substitution) -> Compiled | None:
        """The same steps and kernels on other weights. None if a failed check has replaced some."""
        if self.graph is not self._chosen_graph:
            return None
        new = copy(self)
        vars(new).pop("run", None)
        new.settings = replace(self.settings, estimates={})
        new._whole = substitution.graph(self._whole)
        new.graph = new._chosen_graph = substitution.graph(self.graph)
        new.program = self.program.substituted(substitution)
        new.memory = self.memory.substituted(substitution)
        return new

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
        if not self._is_vetted:
            self._vet()
            self._is_vetted = True
        target, waits = settings.machine.name, self.memory.waits
        executor = Executor(self.program, target, waits, group, self._launchers)
        return differentiable(
            in_agreement(executor, self.program, group) if group else executor,
            Gradient(self._whole, settings, self._observe_backward),
            (*self._whole.inputs, *self._whole.outputs),
        )
