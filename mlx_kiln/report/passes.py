"""What each pass did, over all the stages of a plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_kiln.ir import Graph
from mlx_kiln.passes.pipeline import PassRecord
from mlx_kiln.report.drawing import operations
from mlx_kiln.report.text import plain_table

_NAMES_SHOWN = 4


def _count(graphs: Iterable[Graph]) -> int:
    return sum(len(operations(graph)) for graph in graphs)


@dataclass(frozen=True)
class NearMiss:
    rule: str
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class PassSummary:
    name: str
    seconds: float
    nodes_before: int
    nodes_after: int
    fired: Counter[str]
    declined: tuple[NearMiss, ...]
    graphs: tuple[Graph, ...]
    """Each stage, as the pass left it."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "seconds": self.seconds,
            "nodes_before": self.nodes_before,
            "nodes_after": self.nodes_after,
            "fired": dict(self.fired.most_common()),
            "declined": [vars(miss) | {"nodes": list(miss.nodes)} for miss in self.declined],
        }


def summarise(
    sources: Sequence[Graph], stages: Sequence[Sequence[PassRecord]]
) -> list[PassSummary]:
    """Stages differ only in that some have a pass more, such as the one that splits tensors."""
    graphs = [records[0].graph for records in stages]
    before, summaries = _count(sources), []
    for name in (record.name for record in max(stages, key=len)):
        ran = {i: x for i, records in enumerate(stages) for x in records if x.name == name}
        graphs = [ran[i].graph if i in ran else graph for i, graph in enumerate(graphs)]
        contexts = [record.context for record in ran.values()]
        misses = (NearMiss(*miss) for context in contexts for miss in context.declined)
        summary = PassSummary(
            name,
            sum(record.seconds for record in ran.values()),
            before,
            _count(graphs),
            sum((context.fired for context in contexts), Counter()),
            tuple(dict.fromkeys(misses)),
            tuple(graphs),
        )
        summaries.append(summary)
        before = summary.nodes_after
    return summaries


def passes_text(passes: Sequence[PassSummary]) -> str:
    rows = [
        [
            each.name,
            f"{1000 * each.seconds:.1f}",
            f"{each.nodes_before} -> {each.nodes_after}",
            ", ".join(f"{rule} x{count}" for rule, count in each.fired.most_common()),
        ]
        for each in passes
    ]
    parts = [plain_table(["pass", "ms", "nodes", "rewrites"], rows)]
    alike: dict[tuple[str, str, str], list[NearMiss]] = defaultdict(list)
    for each in passes:
        for miss in each.declined:
            alike[each.name, miss.rule, miss.reason].append(miss)
    if alike:
        lines = [
            f"  {name}, {rule} x{len(misses)}: {reason}{_places(misses)}"
            for (name, rule, reason), misses in alike.items()
        ]
        parts.append("\n".join(["Near misses:", *lines]))
    return "\n\n".join(parts)


def _places(misses: list[NearMiss]) -> str:
    names = list(dict.fromkeys(name for miss in misses for name in miss.nodes))
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"\n    at {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}" if names else ""
