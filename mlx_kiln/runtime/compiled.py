"""One static graph, taken through the passes and codegen to something that runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

from mlx_kiln.codegen.lower import lower
from mlx_kiln.ir import Graph, Settings
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.passes.pipeline import PassRecord, optimise
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.memory import footprint
from mlx_kiln.runtime.options import Options
from mlx_kiln.runtime.transforms import Function, differentiable


class Compiled:
    """Making one runs nothing and needs no device: kernels are built when `run` is first used."""

    def __init__(
        self, graph: Graph, options: Options, observe: Callable[[PassRecord], None]
    ) -> None:
        self.settings: Settings = options.settings
        self.graph = optimise(graph, self.settings, options.disable, observe)
        self.program = lower(self.graph, self.settings)
        self.memory = footprint(self.program, self.settings)

    @cached_property
    def run(self) -> Function:
        lag = self.settings.threshold("memory.window_bytes") > 0
        executor = Executor(self.program, self.settings.machine.name, self.memory.checkpoints, lag)
        return differentiable(executor, partial(evaluate, self.graph))
