"""Writes the IR after every pass, and every kernel, into a folder."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.program import Program
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Graph
from mlx_kiln.report.drawing import to_dot
from mlx_kiln.runtime.targets.host import complete_source

_VALUE_NUMBER = re.compile(r'("(?:[^"\\]|\\.)*")|(?<=%)\d+\b')
"""Or a string, which is kept."""


def write_dumps(
    folder: Path, graphs: Sequence[tuple[str, Graph]], program: Program, prefix: str
) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in chain(_graph_files(graphs), _kernel_files(program)):
            with replacing(folder / (prefix + name)) as file:
                file.write(text.encode())
    except OSError as error:
        raise InputError(f"cannot write dumps into {folder}: {error.strerror}") from error


def _graph_files(graphs: Sequence[tuple[str, Graph]]) -> Iterator[tuple[str, str]]:
    # One new node renumbers all that follow it, so diffs leave the numbers out.
    unnumbered = {}
    for number, (name, graph) in enumerate(graphs):
        stem, text = f"{number:02}_{name}", str(graph)
        unnumbered[stem] = _VALUE_NUMBER.sub(r"\1", text).splitlines(keepends=True)
        yield f"{stem}.kir", text
        yield f"{stem}.dot", to_dot(graph)
    for (old, before), (new, after) in pairwise(unnumbered.items()):
        yield f"{new}.diff", "".join(difflib.unified_diff(before, after, old, new))


def _kernel_files(program: Program) -> Iterator[tuple[str, str]]:
    launches: dict[str, list[Launch]] = defaultdict(list)
    for launch in program.launches:
        launches[launch.kernel.name].append(launch)
    for name, uses in launches.items():
        comments = "".join(f"// {parameters(launch)}\n" for launch in dict.fromkeys(uses))
        yield f"{name}.metal", comments + complete_source(uses[0])


def parameters(launch: Launch) -> str:
    def listed(items: Iterable[object]) -> str:
        return ", ".join(map(str, items))

    return (
        f"grid {launch.threads}, threadgroup {launch.threadgroup}, sizes [{listed(launch.sizes)}], "
        f"({listed(launch.operands)}) -> ({listed(launch.results)})"
    )
