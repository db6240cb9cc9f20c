"""Conditions on sizes, by which named thresholds confine a variant."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple

from mlx_kiln.settings import Settings

_RELATIONS = {
    "<": (operator.lt, ">="),
    "<=": (operator.le, ">"),
    ">": (operator.gt, "<="),
    ">=": (operator.ge, "<"),
}


class Bound(NamedTuple):
    """A condition on a size, such as that a group's elements are at most a named threshold."""

    size: int
    what: str
    relation: Literal["<", "<=", ">", ">="]
    threshold: str
    decisive: bool = True
    """Whether a user who sets the threshold so that this holds thereby picks the variant."""

    def holds(self, settings: Settings) -> bool:
        return bool(_RELATIONS[self.relation][0](self.size, settings.thresholds[self.threshold]))

    def is_idle(self, settings: Settings) -> bool:
        """Whether any size would pass, by default."""
        is_zero = (
            not settings.thresholds[self.threshold] and self.threshold not in settings.overridden
        )
        return is_zero and self.relation == ">="

    def describe(self, settings: Settings) -> str:
        relation = self.relation if self.holds(settings) else _RELATIONS[self.relation][1]
        return f"{self.size} {self.what} {relation} {settings.cite(self.threshold)}"
