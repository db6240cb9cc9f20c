"""`kiln inspect`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from mlx_kiln.cli.models import compiled_file
from mlx_kiln.cli.options import (
    ModelPath,
    PagePath,
    Shapes,
    parse_shapes,
    require_folder_of,
    require_shapes,
    with_compile_options,
)
from mlx_kiln.report.comparison import under_mx_compile
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.page import write_page
from mlx_kiln.report.plan import Plan


@with_compile_options
def inspect(
    path: ModelPath,
    options: dict[str, Any],
    shapes: Shapes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    page: PagePath = None,
) -> None:
    """Show each pass, and what a model compiles to, for any target. Nothing runs."""
    require_folder_of(page)
    runner = compiled_file(path, **options)
    types = runner.input_types()
    history = runner.setup.keep_history()
    given = parse_shapes(shapes, types)
    require_shapes(given, types)
    stages, waiting = runner.planned(given)
    source = runner.shaped(given)[0].graph
    inspection = Inspection([source], stages, history, Plan.of(stages, waiting))
    if page:
        stock = under_mx_compile(runner.on_stock().planned(given)[0])
        write_page(page, path.name, inspection, stock=stock)
    print(json.dumps(inspection.to_dict(), indent=1) if as_json else inspection)
