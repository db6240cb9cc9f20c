"""The `kiln` command."""

from __future__ import annotations

import sys

import typer

from mlx_kiln.cli import bench, compile, demo, doctor, inspect, run
from mlx_kiln.errors import KilnError

app = typer.Typer(
    help="A graph compiler for MLX: ONNX in, fused Metal kernels out.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, run.run, compile.compile, inspect.inspect, bench.bench, doctor.doctor):
    app.command()(command)


def main() -> None:
    try:
        app()
    except KilnError as error:
        print(f"kiln: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(f"kiln: out of memory. {error}", file=sys.stderr)
        sys.exit(2)
