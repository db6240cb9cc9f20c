"""`kiln inspect`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from mlx_kiln import api
from mlx_kiln.cli.options import ModelPath, Shapes, parse_shapes, with_compile_options


@with_compile_options
def inspect(
    path: ModelPath,
    options: dict[str, Any],
    shapes: Shapes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a model compiles to, for any target. Nothing runs."""
    plan = api.compile(path, **options).plan(parse_shapes(shapes))
    print(json.dumps(plan.to_dict(), indent=1) if as_json else plan)
