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
        self, sources: Sequence[Graph], stages: Sequence[Compiled], history: History, plan: Plan
    ) -> None:
        self.sources, self.stages, self.plan = tuple(sources), list(dict.fromkeys(stages)), plan
        self.passes = summarise(sources, [history[stage] for stage in self.stages])

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {"passes": [each.to_dict() for each in self.passes]}

    def __str__(self) -> str:
        return f"{self.plan}\n\n{passes_text(self.passes)}"
