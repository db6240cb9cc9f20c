"""The .kiln artifact: a graph as it was loaded, and its options. See docs/artifact.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_kiln.errors import InputError, KilnError, ModelError
from mlx_kiln.frontends.artifact import container
from mlx_kiln.frontends.artifact.four_bits import as_pairs, from_pairs
from mlx_kiln.frontends.artifact.vocabulary import check_vocabulary
from mlx_kiln.ir import Graph
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.printer import without_constants
from mlx_kiln.ir.types import require

SUFFIX = ".kiln"

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Artifact:
    graph: Graph
    options: Mapping[str, Any] = field(default_factory=dict)
    tuning: Mapping[str, str] = field(default_factory=dict)


def check_destination(path: Path) -> None:
    if path.suffix != SUFFIX:
        raise InputError(f"the name of a saved model must end in {SUFFIX}, and {path} does not")


def save_artifact(path: Path, artifact: Artifact) -> None:
    check_destination(path)
    check_vocabulary(artifact.graph)
    text, constants = without_constants(artifact.graph)
    metadata = {
        "options": json.dumps(dict(artifact.options), sort_keys=True, default=str),
        "tuning": json.dumps(dict(artifact.tuning), sort_keys=True),
        "graph": text,
    }
    nibbles, tensors = as_pairs(constants)
    container.write(path, metadata | nibbles, tensors)


def load_artifact(path: Path) -> Artifact:
    try:
        metadata, tensors = container.read(path)
        graph = parse_graph(metadata["graph"], from_pairs(metadata, tensors))
        check_vocabulary(graph)
        require(graph.output_names and all(x.types for x in graph.inputs), "it has no interface")
        options, tuning = (dict(json.loads(metadata[key])) for key in ("options", "tuning"))
        require(all(isinstance(x, str) for x in tuning.values()), "a tuning result is not text")
    except KilnError as error:
        raise ModelError(f"{path}: {error}") from error
    except _MALFORMED as error:  # the checksum is right, so something else wrote the file
        raise ModelError(f"{path}: it does not follow the format: {error!r}") from error
    return Artifact(graph, options, tuning)
