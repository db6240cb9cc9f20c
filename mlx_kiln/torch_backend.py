"""`torch.compile(module, backend="kiln")`. PyTorch finds this through an entry point."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mlx_kiln.api import compile
from mlx_kiln.errors import InputError
from mlx_kiln.frontends.pytorch.backend import compiled_graph, configure_dynamo
from mlx_kiln.model.base import runner_of
from mlx_kiln.model.pytorch import Planner

_OPTIONS = [x for x in inspect.signature(compile).parameters if x not in ("source", "static")]
_planners: list[tuple[Mapping[str, Any], Planner]] = []
"""Graphs with equal options share their tuning results and the numbering of their dumps."""

configure_dynamo()  # PyTorch imports this before it traces, and calls `backend` only after


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `kiln.compile`. The mode "max-autotune" means `tune=True`."""
    given = dict(options or {"tune": (mode or "").startswith("max-autotune")})
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise InputError(f"there is no option {unknown[0]!r}, only {', '.join(_OPTIONS)}")
    planner = next((x for known, x in _planners if known == given), None)
    if planner is None:
        planner = Planner(runner_of(compile(torch.nn.Identity(), **given)).setup)
        _planners.append((given, planner))
    return compiled_graph(module, planner)
