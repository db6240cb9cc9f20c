"""Times the candidates for each step on the device at hand, and remembers the winners."""

from __future__ import annotations

from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import replace
from functools import partial

import mlx.core as mx
from rich.console import Console
from rich.progress import track

from mlx_kiln.codegen.variant import Variant, variant_of
from mlx_kiln.compiler.choice import CHOOSING, choose, estimate, trial
from mlx_kiln.compiler.contests import BEFORE_FUSION, Contest, contests, signature
from mlx_kiln.compiler.excerpts import seeded_inputs
from mlx_kiln.ir import Graph
from mlx_kiln.ir.ops.fusion import op_of
from mlx_kiln.passes.pipeline import run_passes
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.cache import cached
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.stepping import race
from mlx_kiln.settings import Settings

_SAVED_NAMES = {"products": ("whole", "chunked"), "stock": ("winograd", "stock")}
"""The variants that a name stood for before names were saved with their op, as "conv.stock"."""


def tune(
    graph: Graph,
    settings: Settings,
    disable: Collection[str],
    room: int,
    known: MutableMapping[str, str],
) -> Settings:
    """Settings with a winner for each step of a graph that is ready for the choosing passes.

    A rival may need `room` bytes more than the untuned choice. `known` gains the new winners.
    """
    settings = _tuned(contests(graph, settings, *BEFORE_FUSION), settings, room, known)
    fused = run_passes(CHOOSING, graph, settings, disable)
    # A norm that is given its moments was timed together with the convolution that gives them.
    steps = (x for x in contests(fused, settings) if not variant_of(x.node).takes_moments)
    return _tuned(steps, settings, room, known)


def _tuned(
    found: Iterable[Contest], settings: Settings, room: int, known: MutableMapping[str, str]
) -> Settings:
    device, winners = targets.device_identity(settings.machine.name), dict(settings.winners)
    # Noise is no stand-in for a table that is computed at run time, such as a neighbour map.
    distinct = {
        signature(contest.node): contest
        for contest in found
        if all(x.dtype.is_float or x.is_constant for node in contest.nodes for x in node.inputs)
    }
    for key, contest in track(distinct.items(), "Tuning", console=Console(stderr=True)):
        most = room + estimate(contest, choose(contest)[0]).scratch_bytes
        rivals = {
            x.name: x for x in contest.candidates if estimate(contest, x).scratch_bytes <= most
        }
        saved = known.get(entry := f"{device} {key}", "")
        name = next(
            (x for x in _SAVED_NAMES.get(saved, saved.split(".")[-1:]) if x in rivals), None
        )
        if name is None and len(rivals) > 1:
            timing = partial(_fastest, contest, list(rivals.values()))
            name = cached("tuning", f"{entry} {tuple(rivals)}", timing).decode()
            known[entry] = f"{op_of(contest.node)}.{name}"
        winners |= {key: name} if name else {}
    return replace(settings, winners=winners)


def _fastest(contest: Contest, rivals: list[Variant]) -> bytes:
    target = contest.settings.machine.name
    programs = [trial(contest, variant) for variant in rivals]
    with targets.running_on(target):
        # Copies, so that no rival is timed gathering the noise, or fetching it from the host.
        inputs = [mx.pad(x, 0) for x in seeded_inputs(Graph(programs[0].inputs, ()))]
        mx.eval(inputs)
    times = race(*(partial(Executor(program, target), inputs) for program in programs))
    return rivals[times.index(min(times))].name.encode()
