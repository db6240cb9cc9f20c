"""The .kiln artifact: a graph as it was loaded, or a model's traces, and its options.

See docs/internals/file-format.md.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlx_kiln.errors import InputError, KilnError, ModelError
from mlx_kiln.frontends.artifact import container
from mlx_kiln.frontends.artifact.four_bits import as_pairs, from_pairs
from mlx_kiln.frontends.artifact.metadata import (
    notes_from_metadata,
    notes_to_metadata,
    traces_from_json,
    traces_to_json,
)
from mlx_kiln.frontends.tracing.calls import Traces
from mlx_kiln.ir import Graph
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.printer import without_constants
from mlx_kiln.ir.types import require

SUFFIX = ".kiln"

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Artifact:
    model: Graph | Traces
    options: Mapping[str, Any] = field(default_factory=dict)
    tuning: Mapping[str, str] = field(default_factory=dict)

    @property
    def graphs(self) -> list[Graph]:
        model = self.model
        return [model] if isinstance(model, Graph) else [trace.graph for trace in model.traces]


def check_destination(path: Path) -> None:
    if path.suffix != SUFFIX:
        raise InputError(f"the name of a saved model must end in {SUFFIX}, and {path} does not")


def save_artifact(path: Path, artifact: Artifact) -> None:
    from mlx_kiln.frontends.artifact.vocabulary import check_vocabulary  # and so every frontend

    check_destination(path)
    for graph in artifact.graphs:
        check_vocabulary(graph)
    texts, constants = without_constants(*artifact.graphs)
    metadata = {
        "options": json.dumps(dict(artifact.options), sort_keys=True, default=str),
        "tuning": json.dumps(dict(artifact.tuning), sort_keys=True),
    }
    if isinstance(model := artifact.model, Graph):
        described = {"graph": texts[0], **notes_to_metadata(model.notes)}
    else:
        described = {"traces": traces_to_json(model, texts)}
    nibbles, tensors = as_pairs(constants)
    container.write(path, metadata | described | nibbles, tensors)


def load_artifact(path: Path) -> Artifact:
    from mlx_kiln.frontends.artifact.vocabulary import check_vocabulary

    try:
        metadata, tensors = container.read(path)
        constants = from_pairs(metadata, tensors)

        def parsed(text: str) -> Graph:
            graph = parse_graph(text, constants)
            check_vocabulary(graph)
            has_interface = graph.output_names and all(x.types for x in graph.inputs)
            require(has_interface, "it has no interface")
            return graph

        model = (
            traces_from_json(metadata["traces"], parsed)
            if "traces" in metadata
            else replace(parsed(metadata["graph"]), notes=notes_from_metadata(metadata))
        )
        options, tuning = (dict(json.loads(metadata[key])) for key in ("options", "tuning"))
        require(all(isinstance(x, str) for x in tuning.values()), "a tuning result is not text")
    except KilnError as error:
        raise ModelError(f"{path}: {error}") from error
    except _MALFORMED as error:  # the checksum is right, so something else wrote the file
        raise ModelError(f"{path}: it does not follow the format: {error!r}") from error
    return Artifact(model, options, tuning)
