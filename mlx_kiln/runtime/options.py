"""The options of `compile`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Settings
from mlx_kiln.ir.settings import Kernels, Precision
from mlx_kiln.passes.pipeline import PASSES
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.machines import machine

Target = Literal["auto", "metal", "cuda", "host"]


@dataclass(frozen=True)
class Options:
    target: Target = "auto"
    precision: Precision = "source"
    kernels: Kernels = "auto"
    thresholds: Mapping[str, int] = field(default_factory=dict)
    tune: bool = False
    disable: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, kind in {"target": Target, "precision": Precision, "kernels": Kernels}.items():
            _require_one_of(name, getattr(self, name), get_args(kind))
        for name in self.disable:
            _require_one_of("a pass to disable", name, tuple(PASSES))
        _ = self.settings  # checks the thresholds

    @cached_property
    def settings(self) -> Settings:
        target = targets.available()[0] if self.target == "auto" else self.target
        return Settings(machine(target, self.thresholds), self.precision, self.kernels)


def _require_one_of(what: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"{what} must be one of {', '.join(allowed)}; not {value!r}")
