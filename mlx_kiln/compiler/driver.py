"""The compiler from top to bottom: one static graph in, and a program that fits its memory out."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field, replace

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler import plan_cache
from mlx_kiln.compiler.autodiff.pullbacks import with_open_pullbacks
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.checkpoints import with_checkpoints
from mlx_kiln.compiler.memory.fitting import Candidate, candidate, fitted
from mlx_kiln.compiler.memory.slowdown import warn_if_slow
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.precedents import Precedents, family_of
from mlx_kiln.compiler.progress import Progress
from mlx_kiln.compiler.rates import rated
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.compiler.tuning import tune
from mlx_kiln.ir import Graph
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.facts import Facts, note, recording
from mlx_kiln.passes.pipeline import NORMALISING, Observer, PassRecord, run_passes


@dataclass
class Experience:
    """What one model's plans pass on to each other."""

    tuning: MutableMapping[str, str] = field(default_factory=dict)
    """The winners of timings, which a .kiln file keeps."""
    pinned: dict[str, str] = field(default_factory=dict)
    """Variants to take wherever they can run, by op. Tests and examples set them."""
    precedents: dict[int, Precedents] = field(default_factory=dict)
    """By the family of the normalised graph."""
    has_warned: bool = False
    """Whether the user has been told what the memory limit costs."""


@building_in_bulk()
def compile_graph(
    graph: Graph,
    options: Options,
    experience: Experience | None = None,
    observe: Observer | None = None,
    wide_names: Mapping[str, str] | None = None,
) -> Solution:
    """Normalise a graph, and find its plan: in the cache, or by searching and then emitting.

    With an observer, every pass is run, whatever the cache holds.
    """
    device = rated(options).with_settings(wide_names=wide_names or {})
    experience = experience or Experience()
    progress, records = Progress(), list[PassRecord]()

    def normalised(record: PassRecord) -> None:
        records.append(record)
        progress.report(f"planning, {record.name} is done")

    graph = graph if "gradients" in options.disable else with_open_pullbacks(graph)
    whole = run_passes(NORMALISING, graph, device.settings, options.disable, normalised)
    earlier = experience.precedents.setdefault(family_of(whole), Precedents())
    limit = options.limit_bytes, options.memory_limit is None
    steering = limit, options.disable, experience.pinned
    # Timings have a cache of their own, and ranks must each plan alike.
    is_cached = plan_cache.is_usable() and not (options.tune or options.group)
    entry = plan_cache.PlanEntry(whole, device, steering) if is_cached else None
    if entry and not observe and (found := entry.load()):
        solution, precedents = found
    else:
        with recording(facts := Facts()):
            best = _searched(whole, device, options, experience, earlier, progress)
            progress.report("planning, writing kernels")
            solution = best.emitted(whole, options.limit_bytes)
        note(facts)
        precedents, records = best.precedents, records + best.records
        if entry:
            entry.store(solution, precedents, facts)
    earlier.update(precedents)
    if options.memory_limit is not None and not experience.has_warned:
        experience.has_warned = warn_if_slow(solution, options.memory_limit)
    if observe:
        for record in records:
            observe(record)
    kept_wide = {name: why for x in records for name, why in x.context.kept_wide.items()}
    return replace(solution, kept_wide=kept_wide)


def searched_again(
    whole: Graph, device: Device, options: Options, pinned: Mapping[str, str] | None = None
) -> Candidate:
    """Choose and fit once more, after a check, a race or a shared limit has overruled a plan."""
    experience, untuned = Experience(pinned=dict(pinned or {})), replace(options, tune=False)
    return _searched(whole, device, untuned, experience, Precedents(), Progress())


def _searched(
    whole: Graph,
    device: Device,
    options: Options,
    experience: Experience,
    earlier: Precedents,
    progress: Progress,
) -> Candidate:
    """Choose and fit; then, if asked, choose again by timings."""
    # What fits a limit, and what ranks agree on, must not depend on the sizes that came before.
    earlier = earlier if options.memory_limit is None and not options.group else Precedents()
    chooser = Chooser(device, options.disable, experience.pinned, earlier)
    whole = with_checkpoints(whole, chooser, options.limit_bytes)
    best = fitted(whole, chooser, options, progress)
    if not options.tune or options.kernels != "auto" or device.settings.is_exact:
        return best
    room = max(0, options.limit_bytes - best.least_bytes)
    strips = best.split.graph if best.split else whole
    tuned = candidate(whole, best.split, tune(strips, best.chooser, room, experience.tuning))
    return tuned if tuned.least_bytes <= best.least_bytes + room else best
