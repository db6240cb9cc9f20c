"""A plan together with the passes that led to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.ir import Graph
from mlx_kiln.passes.pipeline import PassRecord
from mlx_kiln.report.passes import passes_text, summarise
from mlx_kiln.report.plan import Plan

History = WeakKeyDictionary[Compiled, list[PassRecord]]


class Inspection:
    def __init__(
        self,
        source: Graph,
        stages: Sequence[Compiled],
        history: History,
        waiting: tuple[str, ...] = (),
    ) -> None:
        self.source, self.stages = source, stages
        self.plan = Plan.of(stages, waiting)
        self.passes = summarise(source, [history[stage] for stage in stages])

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {"passes": [each.to_dict() for each in self.passes]}

    def __str__(self) -> str:
        return f"{passes_text(self.passes)}\n\n{self.plan}"
