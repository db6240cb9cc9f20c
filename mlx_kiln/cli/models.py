"""Compiles the model that a command is given, with its weights and adapters."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Any

from mlx_kiln import api
from mlx_kiln.model.base import runner_of
from mlx_kiln.model.runner import FileRunner


def compiled_file(path: Path, weights: list[Path], loras: list[str], **options: Any) -> FileRunner:
    model = api.compile(path, **options)
    for file in weights:
        model.update(file)
    for number, text in enumerate(loras):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.apply_lora(*_with_scale(text), name=str(number))
        for warning in caught or ():
            print(f"warning: {warning.message}", file=sys.stderr)
    runner = runner_of(model)
    assert isinstance(runner, FileRunner)
    return runner


def _with_scale(text: str) -> tuple[str, float]:
    """FILE or FILE=SCALE. A file's own name may hold the sign too."""
    file, _, scale = text.rpartition("=")
    try:
        return (file, float(scale)) if file else (text, 1.0)
    except ValueError:
        return text, 1.0
