"""One self-contained HTML page of an inspection. It gets the model's text only as JSON data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlx_kiln.codegen.program import Lowered
from mlx_kiln.compiler.machines import THRESHOLDS
from mlx_kiln.compiler.plan import planned
from mlx_kiln.files import replacing
from mlx_kiln.ir import Graph, Node
from mlx_kiln.report.drawing import Box, boxes
from mlx_kiln.report.dumps import parameters
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.plan import label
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
) -> None:
    data = _data(inspection, steps or {}) | {"title": title, "timing": whole and vars(whole)}
    environment = Environment(
        loader=PackageLoader("mlx_kiln.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = environment.get_template("page.html").render(data=data)
    with replacing(path) as file:
        file.write(text.encode())


def _data(inspection: Inspection, timings: Mapping[Lowered, Timing]) -> dict[str, Any]:
    numbers: dict[Box, int] = {}
    frames = [
        _frame(graphs, numbers)
        for graphs in ([inspection.source], *(each.graphs for each in inspection.passes))
    ]
    rows = {node: row for row, node in enumerate(frames[-1])}
    lowered = [step for stage in inspection.stages for step in planned(stage.program)]
    launches = {launch.kernel.name: launch for step in lowered for launch in step.launches}
    settings, data = inspection.stages[0].settings, inspection.to_dict()
    for fields, step in zip(data["steps"], lowered, strict=True):
        fields["title"] = label(fields["ops"])
        fields["node"] = rows.get(step.node)
        fields["calls"] = list(dict.fromkeys((x.kernel.name, parameters(x)) for x in step.launches))
        fields["timing"] = vars(timings[step]) if step in timings else None
    return data | {
        "precision": settings.precision,
        "defaults": {name: vars(x) for name, x in THRESHOLDS[inspection.plan.target].items()},
        "frames": [list(frame.values()) for frame in frames],
        "boxes": [vars(box) for box in numbers],
        "kernels": {name: complete_source(launch) for name, launch in launches.items()},
    }


def _frame(graphs: Sequence[Graph], numbers: dict[Box, int]) -> dict[Node, list[int]]:
    """For each row, the number of its box and then the rows that it reads."""
    rows: dict[Node, list[int]] = {}
    for graph in graphs:
        start = len(rows)
        for node, (box, reads) in boxes(graph).items():
            rows[node] = [numbers.setdefault(box, len(numbers)), *(start + x for x in reads)]
    return rows
