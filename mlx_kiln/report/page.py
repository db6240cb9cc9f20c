"""One self-contained HTML page of an inspection. It gets the model's text only as JSON data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlx_kiln.codegen.program import Schedule
from mlx_kiln.compiler.plan import plan_rows
from mlx_kiln.files import replacing
from mlx_kiln.report.comparison import stock_shares
from mlx_kiln.report.drawing import OPS_IN_A_TITLE
from mlx_kiln.report.dumps import parameters
from mlx_kiln.report.graph_data import GraphData
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.plan import Plan
from mlx_kiln.report.text import label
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
    steps: Mapping[Schedule, Timing] | None = None,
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
    inspection: Inspection, timings: Mapping[Schedule, Timing], stock: Plan | None
) -> dict[str, Any]:
    graphs = GraphData([inspection.sources, *(each.graphs for each in inspection.passes)])
    schedules = [step for stage in inspection.stages for step in plan_rows(stage.solution)]
    launches = {launch.kernel.name: launch for step in schedules for launch in step.launches}
    plan, data = inspection.plan, inspection.to_dict()
    shares = stock_shares(plan.steps, stock.steps if stock else ())
    for fields, step, share in zip(data["steps"], schedules, shares, strict=True):
        fields["title"] = label(fields["ops"], OPS_IN_A_TITLE)
        fields["node"] = graphs.final_index(step.node)
        fields["calls"] = list(dict.fromkeys((x.kernel.name, parameters(x)) for x in step.launches))
        fields["timing"] = vars(timings[step]) if step in timings else None
        fields["stock"] = share and vars(share)
    device = inspection.stages[0].solution.device
    return data | {
        "precision": device.settings.precision,
        "notes": plan.notes(),
        "peak_step": plan.peak_step,
        "totals": _totals(plan),
        "stock": stock and _totals(stock),
        "defaults": {name: vars(x) for name, x in device.defaults.items()},
        "graphs": graphs.to_dict(),
        "kernels": {name: complete_source(launch) for name, launch in launches.items()},
    }


def _totals(plan: Plan) -> dict[str, float]:
    summed = ("launches", "flops", "bytes_moved", "seconds")
    totals = {name: sum(getattr(step, name) for step in plan.steps) for name in summed}
    return totals | {"memory_bytes": plan.peak_bytes}
