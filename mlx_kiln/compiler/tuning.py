"""Times the candidates for each step on the device at hand, and remembers the winners."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from functools import partial

import mlx.core as mx

from mlx_kiln.cache import cached
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.variant import Variant, variant_of, variants_for
from mlx_kiln.compiler.candidates import BEFORE_FUSION, Candidates
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.excerpts import seeded_inputs, signature
from mlx_kiln.compiler.progress import Progress
from mlx_kiln.ir import Graph
from mlx_kiln.ir.ops.fusion import op_of
from mlx_kiln.passes.fusion.regions import Region
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.stepping import race


def tune(graph: Graph, chooser: Chooser, room: int, known: MutableMapping[str, str]) -> Chooser:
    """Return a chooser that takes the fastest variant for each step of a normalised graph.

    A rival may need `room` bytes more than the untuned choice. `known` gains the new winners.
    """
    early = map(chooser.regions(graph), (x for x in graph.nodes if x.op in BEFORE_FUSION))
    chooser = _tuned(early, chooser, room, known)
    steps = chooser.steps(graph)
    # A norm that is given its moments was timed together with the convolution that gives them.
    late = (
        x for x in steps.nodes if op_of(x) not in BEFORE_FUSION and not variant_of(x).takes_moments
    )
    return _tuned(map(chooser.regions(steps), late), chooser, room, known)


def _tuned(
    regions: Iterable[Region | None], chooser: Chooser, room: int, known: MutableMapping[str, str]
) -> Chooser:
    device, winners = targets.device_identity(chooser.device.name), dict[str, str]()
    distinct = {
        signature(region.anchor): region for region in regions if region and is_timeable(region)
    }
    progress, is_first = Progress(), True
    for number, (key, region) in enumerate(distinct.items(), 1):
        op, able = op_of(region.anchor), Candidates(region.anchor, chooser.device).able
        untuned = chooser.choose(region.anchor, {region.anchor: region}.get)
        usual = variants_for(op)[untuned.variant] if untuned else able[0]
        most = room + chooser.price(region, usual).scratch_bytes
        rivals = {x.name: x for x in able if chooser.price(region, x).scratch_bytes <= most}
        name = known.get(entry := f"{device} {key}", "")
        if name not in rivals and len(rivals) > 1:
            progress.report(f"tuning step {number} of {len(distinct)}", at_once=is_first)
            is_first = False
            timing = partial(_fastest, region, chooser, list(rivals.values()))
            name = known[entry] = cached("tuning", f"{entry} {tuple(rivals)}", timing).decode()
        winners |= {key: name} if name in rivals else {}
    return chooser.pinning(winners)


def is_timeable(region: Region) -> bool:
    """Whether noise can stand in for its inputs, as it cannot for a computed neighbour map."""
    return all(x.dtype.is_float or x.is_constant for y in region.nodes for x in y.inputs)


def _fastest(region: Region, chooser: Chooser, rivals: list[Variant]) -> bytes:
    times = times_of(region, chooser, rivals)
    return rivals[times.index(min(times))].name.encode()


def times_of(region: Region, chooser: Chooser, rivals: list[Variant]) -> list[float]:
    """Return the seconds that the region takes under each variant."""
    target = chooser.device.name
    programs = [emit(chooser.program(region, variant)) for variant in rivals]
    with targets.running_on(target):
        # Copies, so that no rival is timed gathering the noise, or fetching it from the host.
        inputs = [mx.pad(x, 0) for x in seeded_inputs(Graph(programs[0].inputs, ()))]
        mx.eval(inputs)
    return race(*(partial(Executor(program, target), inputs) for program in programs))
