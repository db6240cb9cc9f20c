"""Writes the IR after every pass, and every kernel, into a folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mlx_kiln.codegen.lower import Program
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Graph
from mlx_kiln.runtime.targets.host import complete_source


def write_dumps(
    folder: Path, graphs: Sequence[tuple[str, Graph]], program: Program, prefix: str = ""
) -> None:
    files = {f"{number:02}_{name}.kir": str(graph) for number, (name, graph) in enumerate(graphs)}
    for launch in (launch for step in program.steps for launch in step.launches):
        name = f"{launch.kernel.name}.metal"
        geometry = (
            f"// grid {launch.threads}, threadgroup {launch.threadgroup}, "
            f"sizes {list(launch.sizes)}\n"
        )
        files[name] = geometry + (files.get(name) or complete_source(launch))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / (prefix + name)).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write dumps into {folder}: {error.strerror}") from error
