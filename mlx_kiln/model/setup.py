"""What all the plans of one model share, and how one stage is compiled with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_kiln.compiler.attribution import modules_of
from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.compiler.autodiff.pullbacks import with_open_pullbacks
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.driver import Experience, compile_graph
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import Graph
from mlx_kiln.ir.notes import Notes
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.pipeline import NORMALISING, PassRecord, run_passes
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
    _gradients: int = 0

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
        records = [self._record("specialise", stage.graph, stage.seconds)]
        return self._compiled(source, records, self.options, wide_names)

    def halves(self, wide_names: Mapping[str, str], joint: Graph) -> Halves:
        """Normalise a function with its gradient, so that both agree on what passes between."""
        options = self.options.for_gradients()
        records = [self._record("gradient", with_open_pullbacks(joint), 0)]
        settings = replace(options.settings, wide_names=wide_names)
        whole = run_passes(NORMALISING, records[0].graph, settings, options.disable, records.append)
        self._gradients += 1
        number = self._gradients

        def compiled(name: str, half: Graph) -> Compiled:
            own = [*records, self._record("halve", half, 0)]
            return self._compiled(joint, own, self._for_halves(), {}, f"{name}_{number}_")

        return Halves(whole, self.options, compiled)

    def half_again(self, half: Solution) -> Compiled:
        """Compile a half that another setup has normalised."""
        records = [self._record("halve", half.whole, 0)]
        source = replace(half.whole, notes=Notes(torch_names=half.modules))
        return self._compiled(source, records, self._for_halves(), {})

    def _for_halves(self) -> Options:
        return replace(self.options.for_gradients(), disable=(*self.options.disable, *NORMALISING))

    def _record(self, name: str, graph: Graph, seconds: float) -> PassRecord:
        return PassRecord(name, graph, seconds, Context(self.options.settings))

    def _compiled(
        self,
        source: Graph,
        records: list[PassRecord],
        options: Options,
        wide: Mapping[str, str],
        prefix: str = "",
    ) -> Compiled:
        """Compile the graph that the last record holds. `prefix` starts the names of its dumps."""
        observe = None if self.history is None else records.append
        solution = compile_graph(records[-1].graph, options, self.experience, observe, wide)
        compiled = Compiled(replace(solution, modules=modules_of(source)), options)
        if self.history is not None:
            self.history[compiled] = records
        if self.dump_dir:
            graphs = [("import", source), *((each.name, each.graph) for each in records)]
            self._dumps += not prefix
            subfolder = f"plan_{self._dumps}" if self._dumps > 1 else ""
            write_dumps(self.dump_dir / subfolder, graphs, compiled.program, prefix)
        return compiled
