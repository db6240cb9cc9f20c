"""What all the plans of one model share, and how one stage is compiled with it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.driver import Experience, compile_graph
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Graph
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.pipeline import PassRecord
from mlx_kiln.passes.specialise import Stage
from mlx_kiln.report.dumps import write_dumps
from mlx_kiln.report.inspection import History

Progress = Callable[[int, int], None]
"""Is told how many parts of a run are done, and how many there are."""


@dataclass
class Setup:
    options: Options
    tuning: dict[str, str] = field(default_factory=dict)
    dump_dir: Path | None = None
    progress: Progress | None = None
    history: History | None = None
    """Each stage's passes, if they are kept."""
    is_in_parts: bool = False
    """Whether the model is several graphs, so that one may lack a name in `keep_float32`."""
    _dumps: int = 0

    def __post_init__(self) -> None:
        self.experience = Experience(self.tuning)
        if self.dump_dir:
            self.history = History()

    def keep_history(self) -> History:
        """From now on, keep each stage's passes. With a `dump_dir` they are kept from the start."""
        if self.history is None:
            self.history = History()
        return self.history

    def compiled(self, source: Graph, wide_names: Mapping[str, str], stage: Stage) -> Compiled:
        dump_dir, context = self.dump_dir, Context(self.options.settings)
        records = [PassRecord("specialise", stage.graph, stage.seconds, context)]

        def observe_backward(graph: Graph, program: Program) -> None:
            if dump_dir:
                prefix = f"backward_{next(backward_dumps)}_"
                write_dumps(dump_dir / subfolder, [("resample", graph)], program, prefix)

        backward_dumps = itertools.count(1)
        observe = None if self.history is None else records.append
        chosen = compile_graph(stage.graph, self.options, self.experience, observe, wide_names)
        compiled = Compiled(chosen, self.options, observe_backward)
        if self.history is not None:
            self.history[compiled] = records
        if dump_dir:
            graphs = [("import", source), *((each.name, each.graph) for each in records)]
            self._dumps += 1
            subfolder = f"plan_{self._dumps}" if self._dumps > 1 else ""
            write_dumps(dump_dir / subfolder, graphs, compiled.program)
        return compiled
