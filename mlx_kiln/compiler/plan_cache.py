"""Keeps emitted plans in the user's cache, so that a later process neither searches nor writes.

An entry holds no weights. It has the recipes by which constants follow from the graph's, and what
planning learnt of their values, which is checked again before the entry is used.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from mlx_kiln import cache as disk
from mlx_kiln._version import __version__
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernel import Kernel, Launch
from mlx_kiln.codegen.program import Program, Schedule
from mlx_kiln.codegen.variant import all_variants
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.compiler.encoding import Decoder, Encoder, UnstorableError
from mlx_kiln.compiler.memory.footprint import Footprint, StepUse
from mlx_kiln.compiler.precedents import Precedents, Ruling
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import Choice, Constant, DType, Graph, TensorType
from mlx_kiln.ir.builder import last_step
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.facts import Facts, ask, recording
from mlx_kiln.ir.graph import ancestors, constants_of
from mlx_kiln.runtime.batches import Checkpoint, Waits
from mlx_kiln.runtime.targets import MLX_VERSION

MOST_BYTES, MOST_ENTRIES = 256 * 2**20, 512
_SHELF = "plans"
_RECORDS = (
    *(Checkpoint, Choice, DType, Footprint, Graph, Kernel, Launch, Program),
    *(Ruling, Schedule, StepUse, TensorType, Unit, Waits, Work),
)


def is_usable() -> bool:
    """Whether every variant is our own, since our version says nothing of another's."""
    return all(type(x).__module__.startswith("mlx_kiln.") for x in all_variants())


class PlanEntry:
    """The place in the cache for a normalised graph. `options` is whatever else steers planning."""

    def __init__(self, whole: Graph, device: Device, options: object) -> None:
        self._whole, self._device = whole, device
        self._constants = list(ancestors(constants_of(whole), operands_of=_seen_behind))
        settings = replace(device.settings, overridden=frozenset(), wide_names={})
        parts = (_code_version(), device.identity, settings, sorted(device.settings.overridden))
        with recording(None):
            numbers = {x: number for number, x in enumerate(self._constants)}
            weights = [_outline(x, numbers) for x in self._constants]
        self._key = f"{parts} {options} {weights} {whole.spelling(numbers.__getitem__)}"

    def load(self) -> tuple[Solution, Precedents] | None:
        """Return the stored plan; None if it is missing or damaged, or the weights rule it out."""
        if (content := disk.read(_SHELF, self._key)) is None:
            return None
        with suppress(ValueError, TypeError, LookupError, AttributeError, ImportError):
            entries, root = json.loads(content)
            stored = Decoder(entries, self._given, _RECORDS).value(root)
            graph, program, memory, changes, rulings, read, answers = stored
            holds = all(_digest(constant) == digest for constant, digest in read)
            if holds and all(repr(ask(*question)) == answer for question, answer in answers):
                device = self._device.with_settings(**changes)
                return Solution(self._whole, graph, program, memory, device), Precedents(rulings)
        return None

    def store(self, solution: Solution, precedents: Precedents, facts: Facts) -> None:
        """Keep a plan, with the facts that making it relied on, if it can be written as data."""
        settings, encoder = solution.device.settings, Encoder(self._given, _RECORDS)
        changes = {"thresholds": dict(settings.thresholds), "is_frugal": settings.is_frugal}
        with recording(None), suppress(UnstorableError):
            read = tuple((constant, _digest(constant)) for constant in facts.read)
            answers = tuple(((f, *given), repr(x)) for (f, given), x in facts.answers.items())
            plan = (solution.graph, solution.program, solution.memory, changes, precedents.rulings)
            root = encoder.data((*plan, read, answers))
            content = json.dumps(
                [encoder.entries, root], separators=(",", ":"), check_circular=False
            )
            disk.write(_SHELF, self._key, content.encode())
            disk.trim(_SHELF, MOST_BYTES, MOST_ENTRIES)

    @property
    def _given(self) -> list[object]:
        return [*self._whole.inputs, *self._constants]


def _seen_behind(constant: Constant) -> tuple[Constant, ...]:
    """Return a recipe's operands if a plan may read those instead, as it does a module's own."""
    return last_step(constant)[1] if constant.is_transposed or constant.is_remade else ()


def _outline(constant: Constant, numbers: Mapping[Constant, int]) -> tuple[object, ...]:
    """Return all that planning can know of a constant without noting a fact.

    That includes the values of those which are identified by them, as a pass may make the same.
    """
    type_ = constant.type
    is_table = constant.is_known and not (constant.name or constant.lineage)
    is_tiny = type_.size <= (1 if type_.dtype.is_float else SMALL)
    values = _digest(constant) if is_table or is_tiny else ""
    sharing = constant.is_borrowed, constant.is_transposed, constant.is_remade
    traits = constant.is_known, sharing, constant.steps, constant.making_bytes
    behind = [numbers[x] for x in _seen_behind(constant)]
    recipe = behind and (behind, (step := last_step(constant)[0]).op, step.attrs)
    originals = [(str(x.type), numbers.get(x)) for x in constant.shared]
    kind = type(constant).__name__
    return str(type_), bool(constant.name), kind, traits, values, recipe, originals


def _digest(constant: Constant) -> str:
    return hashlib.sha256(constant.numpy().tobytes()).hexdigest()


@cache
def _code_version() -> str:
    """Return our version and MLX's, with the state of our files, which a checkout may edit."""
    states = []
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        found = (os.stat(f"{folder}/{name}") for name in sorted(names))  # noqa: PTH116 (quicker)
        states += [(x.st_size, x.st_mtime_ns) for x in found]
    return f"{__version__} {MLX_VERSION} {states}"
