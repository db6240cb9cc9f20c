"""The `kiln` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from mlx_kiln import __version__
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
    app.command(short_help=command.__doc__)(command)  # left to itself, Typer cuts a summary short


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"mlx-kiln {__version__}")
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The options that come before a command."""


def main() -> None:
    try:
        app()
    except KilnError as error:
        print(f"kiln: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(f"kiln: out of memory. {error}", file=sys.stderr)
        sys.exit(2)
