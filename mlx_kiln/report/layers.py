"""A plan's steps by the layer that they work for, as figures and as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from mlx_kiln.compiler.plan import Step
from mlx_kiln.report.text import WIDTH, in_units, label, wrapped

_LAYERS_SHOWN = 8
_LAYER_ROW = "{:<44} {:>5} {:>9} {:>5} {:>10} {}"
_STEP_ROW = "{:>4} {:<33} {:<21} {:<14} {:>8} {:>10} {}"


@dataclass(frozen=True)
class Layer:
    """What the steps of one module cost, without those of the modules in it."""

    name: str
    steps: int
    launches: int
    seconds: float
    memory_bytes: int
    """The most that the whole model holds during one of them."""
    variant: str
    """That of its slowest step."""


def slowest_layers(steps: Sequence[Step]) -> list[Layer]:
    """Return every layer, the slowest first."""
    by_name: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        by_name[step.layer].append(step)
    layers = (
        Layer(
            name,
            len(own),
            sum(step.launches for step in own),
            sum(step.seconds for step in own),
            max(step.memory_bytes for step in own),
            max(own, key=lambda step: step.seconds).variant,
        )
        for name, own in by_name.items()
    )
    return sorted(layers, key=lambda layer: -layer.seconds)


def layer_lines(layers: Sequence[Layer]) -> Iterator[str]:
    total = sum(layer.seconds for layer in layers) or 1

    def line(name: str, group: Sequence[Layer], variant: str) -> str:
        seconds, memory = sum(x.seconds for x in group), max(x.memory_bytes for x in group)
        figures = f"{1000 * seconds:.2f}", f"{seconds / total:.0%}", in_units(memory)
        return wrapped(_LAYER_ROW.format(name, sum(x.steps for x in group), *figures, variant))

    yield _LAYER_ROW.format("slowest layers", "steps", "ms", "share", "memory", "variant")
    yield from (line(x.name or "the model", [x], x.variant) for x in layers[:_LAYERS_SHOWN])
    if others := layers[_LAYERS_SHOWN:]:
        yield line(f"the other {len(others)}", others, "")


def step_lines(steps: Sequence[Step]) -> Iterator[str]:
    """The steps in order, under their layers. Each distinct reason is a numbered note."""
    notes = {why: n for n, why in enumerate(dict.fromkeys(step.reason for step in steps), 1)}
    yield _STEP_ROW.format("#", "step", "result", "variant", "ms", "memory", "why")
    for place, own in groupby(enumerate(steps, 1), lambda x: (x[1].layer, x[1].part)):
        yield wrapped(", ".join(filter(None, place)) or "the model")
        for number, step in own:
            what = label(step.ops) + f" (x{step.turns})" * (step.turns > 1)
            time = f"{1000 * step.seconds:.3f}" if step.seconds else ""
            cells = what, step.results[-1], step.variant, time, in_units(step.memory_bytes)
            yield _fitted(_STEP_ROW.format(number, *cells, notes[step.reason]))
    yield ""
    yield from (wrapped(f"{number:>4} {why}", 5) for why, number in notes.items())


def _fitted(row: str) -> str:
    """Long cells take the padding of the others before the row is broken."""
    while len(row) > WIDTH and (gap := row.find("  ", 5)) > 0:
        row = row[:gap] + row[gap + 1 :]
    return wrapped(row, 5)
