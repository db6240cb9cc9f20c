"""One self-contained HTML page of an inspection. It gets the model's text only as JSON data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlx_kiln.codegen.program import Lowered
from mlx_kiln.compiler.machines import THRESHOLDS
from mlx_kiln.compiler.plan import planned
from mlx_kiln.files import replacing
from mlx_kiln.ir import Graph, Node
from mlx_kiln.report.alignment import side_by_side
from mlx_kiln.report.comparison import stock_shares
from mlx_kiln.report.drawing import Box, boxes
from mlx_kiln.report.dumps import parameters
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.plan import Plan, label
from mlx_kiln.runtime.targets.host import complete_source


@dataclass(frozen=True)
class Timing:
    seconds: float
    stock_seconds: float
    """Of the same work in MLX's own ops."""


def write_page(
    path: Path,
    title: str,
    inspection: Inspection,
    steps: Mapping[Lowered, Timing] | None = None,
    whole: Timing | None = None,
    stock: Plan | None = None,
) -> None:
    """`steps` and `whole` are measured times, and `stock` is the plan in MLX's own ops."""
    data = _data(inspection, steps or {}, stock)
    data |= {"title": title, "timing": whole and vars(whole)}
    environment = Environment(
        loader=PackageLoader("mlx_kiln.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = environment.get_template("page.html").render(data=data)
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


def _data(
    inspection: Inspection, timings: Mapping[Lowered, Timing], stock: Plan | None
) -> dict[str, Any]:
    numbers: dict[Box, int] = {}
    versions = [(inspection.source,), *(each.graphs for each in inspection.passes)]
    frames = {graphs: _Frame(graphs, numbers) for graphs in dict.fromkeys(versions)}
    lowered = [step for stage in inspection.stages for step in planned(stage.program)]
    launches = {launch.kernel.name: launch for step in lowered for launch in step.launches}
    plan, data = inspection.plan, inspection.to_dict()
    shares = stock_shares(plan.steps, stock.steps if stock else ())
    for fields, step, share in zip(data["steps"], lowered, shares, strict=True):
        fields["title"] = label(fields["ops"])
        fields["node"] = frames[versions[-1]].index_of(step.node)
        fields["calls"] = list(dict.fromkeys((x.kernel.name, parameters(x)) for x in step.launches))
        fields["timing"] = vars(timings[step]) if step in timings else None
        fields["stock"] = share and vars(share)
    for fields, (before, after) in zip(data["passes"], pairwise(versions), strict=True):
        fields["rows"] = [
            (frames[before].index_of(old), frames[after].index_of(new))
            for old, new in side_by_side(before, after)
        ]
    return data | {
        "precision": inspection.stages[0].settings.precision,
        "peak_step": plan.peak_step,
        "totals": _totals(plan),
        "stock": stock and _totals(stock),
        "defaults": {name: vars(x) for name, x in THRESHOLDS[plan.target].items()},
        "frames": [frames[graphs].entries for graphs in versions],
        "boxes": [vars(box) for box in numbers],
        "kernels": {name: complete_source(launch) for name, launch in launches.items()},
    }


def _totals(plan: Plan) -> dict[str, float]:
    summed = ("launches", "flops", "bytes_moved", "seconds")
    totals = {name: sum(getattr(step, name) for step in plan.steps) for name in summed}
    return totals | {"steps": len(plan.steps), "memory_bytes": plan.peak_bytes}


class _Frame:
    """The nodes of every stage, as one pass left them."""

    def __init__(self, graphs: Sequence[Graph], numbers: dict[Box, int]) -> None:
        self.entries: list[list[int]] = []
        """For each node, the number of its box and then the indices of those that it reads."""
        self._indices: dict[Node | None, int] = {}
        for graph in graphs:
            start = len(self.entries)
            for node, (box, reads) in boxes(graph).items():
                self._indices[node] = len(self.entries)
                number = numbers.setdefault(box, len(numbers))
                self.entries.append([number, *(start + x for x in reads)])

    def index_of(self, node: Node | None) -> int | None:
        return self._indices.get(node)
