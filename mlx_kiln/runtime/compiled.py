"""One static graph, taken through the passes and codegen to something that runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from mlx_kiln.codegen.lower import Program
from mlx_kiln.ir import Graph, Settings
from mlx_kiln.passes.pipeline import PassRecord
from mlx_kiln.runtime.autodiff.gradients import Gradient
from mlx_kiln.runtime.autodiff.resampler import BackwardObserver
from mlx_kiln.runtime.autodiff.transforms import Function, differentiable
from mlx_kiln.runtime.checks import safety
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.memory.fitting import fit, program_of
from mlx_kiln.runtime.memory.footprint import footprint
from mlx_kiln.runtime.options import Options
from mlx_kiln.runtime.ranks import in_agreement
from mlx_kiln.runtime.tuner import tune


class Compiled:
    """Unless it is tuned, making one needs no device: kernels are built at the first `run`."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        observe: Callable[[PassRecord], None],
        tuning: dict[str, str],
        observe_backward: BackwardObserver,
    ) -> None:
        self.settings: Settings = options.settings
        self._observe_backward, self._options = observe_backward, options
        if options.tune and options.kernels == "auto" and not self.settings.is_exact:
            self.settings = tune(graph, options, tuning)
        fitted = fit(graph, self.settings, options, observe)
        self._whole = fitted.whole
        self._adopt(fitted.graph, fitted.program)

    def _adopt(self, graph: Graph, program: Program) -> None:
        self.graph, self.program = graph, program
        self.memory = footprint(program, self.settings, self._options.limit_bytes)

    @cached_property
    def run(self) -> Function:
        settings, group = self.settings, self._options.group
        if safety.needs_vetting(settings):
            graph = safety.vetted(self.graph, self.program, settings)
            if graph is not self.graph:
                self._adopt(graph, program_of(graph, len(self.program.outputs), settings))
        executor = Executor(self.program, settings.machine.name, self.memory.waits, group)
        return differentiable(
            in_agreement(executor, self.program, group) if group else executor,
            Gradient(self._whole, settings, self._observe_backward),
            (*self._whole.inputs, *self._whole.outputs),
        )
