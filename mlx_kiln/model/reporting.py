"""Inspects the plans of a model that kept no history, by making them again."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from pathlib import Path

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.ir import Graph
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.runner import Arguments, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.report.comparison import under_mx_compile
from mlx_kiln.report.inspection import History, Inspection
from mlx_kiln.report.page import write_page
from mlx_kiln.report.plan import Plan


def write_report(path: Path, runner: Runner, given: Arguments) -> None:
    with runner.lock:
        segments = runner.segments(given)
        setup = copy(runner.setup)  # with its experience, so that it chooses as the model did
        setup.history, setup.dump_dir = History(), None
        sources, stages, waiting = _planned_again(segments, setup)
        plan = runner.annotated(Plan.of(stages, waiting))
        stock = replace(setup, options=setup.options.on_stock(), tuning={}, history=None)
        _, stock_stages, _ = _planned_again(segments, stock)
    inspection = Inspection(sources, stages, setup.history, plan)
    write_page(path, runner.name, inspection, stock=under_mx_compile(stock_stages))


def _planned_again(
    segments: list[tuple[Plans, Shapes]], setup: Setup
) -> tuple[list[Graph], list[Compiled], tuple[str, ...]]:
    again = {plans: plans.planned_again(shapes, setup) for plans, shapes in dict(segments).items()}
    sources = [graph for graphs, _, _ in again.values() for graph in graphs]
    stages = [stage for plans, _ in segments for stage in again[plans][1]]
    return sources, stages, again[segments[-1][0]][2]
