"""The JSON in which a file keeps a graph's notes, and the calls of a traced model."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_kiln.frontends.tracing.calls import Parameters, Trace, Traces
from mlx_kiln.frontends.tracing.forms import from_json, to_json
from mlx_kiln.ir import Graph
from mlx_kiln.ir.notes import Notes
from mlx_kiln.ir.parser import parse_type
from mlx_kiln.ir.types import require


def notes_to_metadata(notes: Notes) -> dict[str, str]:
    tables = {field: {k: str(x) for k, x in table.items()} for field, table in vars(notes).items()}
    return {"notes": json.dumps(tables)} if any(tables.values()) else {}


def notes_from_metadata(metadata: Mapping[str, str]) -> Notes:
    saved = json.loads(metadata.get("notes", "{}"))

    def table(field: str, read: Callable[[str], Any]) -> dict[str, Any]:
        return {name: read(text) for name, text in saved.get(field, {}).items()}

    return Notes(
        table("overridable", parse_type),
        table("output_types", parse_type),
        table("torch_names", str),
        table("folded", str),
        table("doubtful", str),
    )


def traces_to_json(model: Traces, texts: Sequence[str]) -> str:
    calls = [
        {
            "graph": text,
            "arguments": dict(trace.arguments),
            "results": to_json(trace.results),
            "assigned": trace.assigned,
            "draws": trace.draws,
        }
        for trace, text in zip(model.traces, texts, strict=True)
    ]
    positional, static = model.parameters.positional, sorted(model.parameters.static)
    return json.dumps({"positional": positional, "static": static, "calls": calls})


def traces_from_json(text: str, parsed: Callable[[str], Graph]) -> Traces:
    saved = json.loads(text)
    traces = tuple(
        Trace(
            parsed(call["graph"]),
            dict(call["arguments"]),
            from_json(call["results"]),
            tuple(call["assigned"]),
            bool(call["draws"]),
        )
        for call in saved["calls"]
    )
    require(traces, "it holds no trace")
    return Traces(Parameters(tuple(saved["positional"]), frozenset(saved["static"])), traces)
