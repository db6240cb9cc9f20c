"""One static graph, taken through the passes and codegen to something that runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from mlx_kiln.codegen.lower import lower
from mlx_kiln.ir import Graph, Settings
from mlx_kiln.passes.pipeline import PassRecord, optimise
from mlx_kiln.runtime import safety, targets
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.gradients import Gradient
from mlx_kiln.runtime.memory import footprint
from mlx_kiln.runtime.options import Options
from mlx_kiln.runtime.resampler import BackwardObserver
from mlx_kiln.runtime.transforms import Function, differentiable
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
        self._observe_backward = observe_backward
        if options.tune and options.kernels == "auto":
            self.settings = tune(graph, self.settings, options.disable, tuning)
        self._adopt(optimise(graph, self.settings, options.disable, observe))

    def _adopt(self, graph: Graph) -> None:
        self.graph = graph
        self.program = lower(graph, self.settings)
        self.memory = footprint(self.program, self.settings)

    @cached_property
    def run(self) -> Function:
        if self.settings.machine.name in safety.UNTRIED_TARGETS & {*targets.available()}:
            self._adopt(safety.vetted(self.graph, self.program, self.settings))
        lag = self.settings.threshold("memory.window_bytes") > 0
        executor = Executor(self.program, self.settings.machine.name, self.memory.checkpoints, lag)
        return differentiable(executor, Gradient(self.graph, self.settings, self._observe_backward))
