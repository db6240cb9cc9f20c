"""`kiln demo`."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path
from typing import Any

import onnx
import typer

from mlx_kiln.cli.arrays import gather_inputs
from mlx_kiln.cli.check import check
from mlx_kiln.cli.demo_model import small_decoder
from mlx_kiln.cli.models import compiled_file
from mlx_kiln.cli.options import with_compile_options
from mlx_kiln.report.plan import Plan


@with_compile_options
def demo(options: dict[str, Any]) -> None:
    """Write a small decoder of Flux's shape as ONNX, then compile, run and check it."""
    path, decoder = Path(tempfile.mkdtemp(prefix="kiln-demo-"), "decoder.onnx"), small_decoder()
    onnx.save(decoder, path)
    print(f"A Flux-shaped decoder with seeded weights: {len(decoder.graph.node)} ONNX nodes.\n")
    runner = compiled_file(path, **options)
    print(f"{Plan.of(*runner.planned({}))}\n\nBuilding its kernels and running it...", flush=True)
    has_passed = check(runner, gather_inputs(None, {}, runner.input_types()))
    print("\nThe model is kept. To see its layers, passes and kernels:")
    print(shlex.join(["kiln", "inspect", str(path), "--html", "report.html"]))
    if not has_passed:
        raise typer.Exit(1)
