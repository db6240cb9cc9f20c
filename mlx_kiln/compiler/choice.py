"""The passes that choose each step's variant, and that fuse the graph by those choices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from mlx_kiln.codegen.kernels.conv.epilogue import woven_result
from mlx_kiln.codegen.kernels.norm.variants import group_size
from mlx_kiln.codegen.lower import lower
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.variant import Bound, BoundStep, Variant, variant_of, variants_for
from mlx_kiln.compiler.contests import BEFORE_FUSION, Contest, contests, fusions_of, signature
from mlx_kiln.compiler.cost import modelled_seconds, work_of_step
from mlx_kiln.compiler.excerpts import excerpt
from mlx_kiln.compiler.memory.footprint import Lifetimes, scratch_bytes
from mlx_kiln.ir import Builder, Choice, Graph, Node
from mlx_kiln.ir.ops.fusion import anchor_of, anchor_source, op_of
from mlx_kiln.passes.fusion.fuse import fuse
from mlx_kiln.passes.fusion.open_norms import norm_prologues, with_open_norms
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.pipeline import Pass, run_passes
from mlx_kiln.settings import Fusions, Settings

TIMED = "timed as the fastest on this device"
_COSTLY_SCRATCH_MARGIN = 1.5


@dataclass(frozen=True)
class Estimate:
    """What the cost model makes of one variant in one contest."""

    seconds: float
    """With the neighbours."""
    scratch_bytes: int
    flops: float
    longest_flops: float
    """In any one launch."""


def trial(contest: Contest, variant: Variant) -> Program:
    """The contest's excerpt, compiled with this variant."""
    settings = replace(contest.settings, winners={})
    marked = {contest.node: Choice(variant.name, "")}
    graph = excerpt(contest.nodes, contest.kept, choices=marked)
    if contest.node.op in BEFORE_FUSION:
        graph = run_passes(
            CHOOSING, _prepared(graph, settings), settings, ("select_conv", "select_attention")
        )
    return lower(graph, settings)


def estimate(contest: Contest, variant: Variant) -> Estimate:
    settings, key = contest.settings, (variant, contest.key)
    if key not in settings.estimates:
        program = trial(contest, variant)
        step = next(step for step in program.steps if op_of(step.node) == op_of(contest.node))
        works = work_of_step(step, settings)
        settings.estimates[key] = Estimate(
            modelled_seconds(program.steps, settings, Lifetimes(program, settings).views),
            scratch_bytes(step, settings),
            2 * sum(work.multiplies for work in works),
            max((2 * work.multiplies / max(1, work.launches) for work in works), default=0),
        )
    found: Estimate = settings.estimates[key]
    return found


def _costly_scratch(contest: Contest, variant: Variant) -> Bound | None:
    """The size of a convolution's scratch, if that would set the model's peak."""
    settings, scratch = contest.settings, estimate(contest, variant).scratch_bytes
    if variant.scratch_limit:
        scratch = min(scratch, settings.threshold(variant.scratch_limit))
    bound = Bound(scratch, "bytes of scratch", ">", "conv.cheap_scratch_bytes")
    return bound if contest.node.op == "conv" and bound.holds(settings) else None


def _handicapped(contest: Contest, variant: Variant) -> float:
    margin = _COSTLY_SCRATCH_MARGIN if _costly_scratch(contest, variant) else variant.margin
    return margin * estimate(contest, variant).seconds


def _comparisons(contest: Contest, best: Variant, rivals: list[Variant]) -> Iterator[str]:
    """With the runner-up, and with any faster rival that lost for its scratch."""
    seconds = max(estimate(contest, best).seconds, 1e-9)
    gains = {each: estimate(contest, each).seconds / seconds for each in rivals}
    yield f"modelled at {gains[rivals[0]]:.2f}x the speed of {rivals[0].name}"
    for each, gain in gains.items():
        if gain < 1 and (costly := _costly_scratch(contest, each)):
            yield f"not {each.name}: {costly.describe(contest.settings)}"


def choose(contest: Contest) -> tuple[Variant, str]:
    """The variant for a node, and why.

    A winner of tuning comes first, and then a variant that a threshold of the user's picks. Else
    it is the fastest by the cost model, of those that lie within their bounds.
    """
    settings, node, able = contest.settings, anchor_of(contest.node), contest.candidates
    if winners := settings.winners:
        name = winners.get(signature(contest.node)) or winners.get(op_of(contest.node))
        if timed := next((each for each in able if each.name == name), None):
            return timed, TIMED
    bounds = {each: list(each.bounds(node, settings)) for each in able}
    within = [each for each in able if all(bound.holds(settings) for bound in bounds[each])]
    overridden = settings.machine.overridden
    picked = [x for x in within if any(b.decisive and b.threshold in overridden for b in bounds[x])]
    best, *rivals = picked or within or able
    notes: list[str] = []
    if rivals:
        best, *rivals = sorted([best, *rivals], key=partial(_handicapped, contest))
        notes += _comparisons(contest, best, rivals)
    cited = [b for each in able for b in bounds[each] if b.holds(settings) == (each is best)]
    sizes = dict.fromkeys(bound.describe(settings) for bound in cited)
    if settings.kernels != "auto":
        notes.append(f'kernels="{settings.kernels}"')
    elif not any(each.is_generated for each in able):
        notes += [
            f"not {x.name}: {why}" for x, why in contest.refusals.items() if why and x.is_generated
        ]
    return best, "; ".join(filter(None, (best.summary, ", ".join(sizes), *notes)))


def _chosen(graph: Graph, context: Context, *ops: str) -> Graph:
    choices = {}
    for contest in contests(graph, context.settings, *ops):
        variant, reason = choose(contest)
        choices[contest.node] = Choice(variant.name, reason)
        context.fired[variant.name] += 1
    return graph.with_choices(choices) if choices else graph


def _prepared(graph: Graph, settings: Settings, ops: tuple[str, ...] = BEFORE_FUSION) -> Graph:
    shared = Builder()

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        node = replace(node, inputs=operands)
        # Layers share the work on a mask. Elsewhere, that would merge what strips compute again.
        build = shared if node.op == "attention" else Builder()
        return variant_of(node).prepare(build, node, settings) if node.op in ops else node

    graph = graph.mapped(rebuild)
    # A small norm is one launch as it is, and its statistics alone would be two.
    norms = {
        node
        for conv, prologue in norm_prologues(graph).items()
        if Fusions.GATHERED_PROLOGUE in variant_of(conv).fusions(conv)
        for node in prologue
        if node.op == "group_norm" and group_size(node, ">", settings).holds(settings)
    }
    return with_open_norms(graph, norms) if norms else graph


def _select(ops: tuple[str, ...], graph: Graph, context: Context) -> Graph:
    chosen = _chosen(graph, context, *ops)
    return graph if chosen is graph else _prepared(chosen, context.settings, ops)


def _fuse(graph: Graph, context: Context) -> Graph:
    return fuse(graph, context, partial(fusions_of, context.settings))


def _select_variants(graph: Graph, context: Context) -> Graph:
    """Chooses for the remaining steps, and has convolutions gather the next norm's moments."""
    graph = _chosen(graph, context)
    choices: dict[Node, Choice] = {}
    moments: dict[Node, int] = {}
    for step in graph.nodes:
        given = [
            x for x in variants_for(op_of(step)).values() if x.name_alone == variant_of(step).name
        ]
        wanted = given[0].wants(step) if given and step.op == "fusion" else None
        if step.choice and wanted and (source := _moments_giver(step, wanted[0], context.settings)):
            moments[source] = math.gcd(moments.get(source, 0), wanted[1])
            choices[step] = Choice(given[0].name, f"{step.choice.reason}; {given[0].summary}")
            context.fired.update({given[0].name: 1, step.choice.variant: -1})

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        attrs = {**node.attrs, "moments": moments[node]} if node in moments else node.attrs
        return replace(node, inputs=operands, attrs=attrs, choice=choices.get(node, node.choice))

    return graph.mapped(rebuild) if choices else graph


def _moments_giver(step: Node, kind: Fusions, settings: Settings) -> Node | None:
    """The step that stores the anchor's operand image for image, if it can gather that kind."""
    source = anchor_source(step)
    if source is None or source.op != "fusion":
        return None
    if kind not in variant_of(source).fusions(anchor_of(source)):
        return None
    result, x = woven_result(BoundStep(source, settings)), anchor_of(step).inputs[0]
    is_alike = (result.shape[0], result.size, result.shape[-1]) == (x.shape[0], x.size, x.shape[-1])
    return source if is_alike else None


CHOOSING: dict[str, Pass] = {
    "select_conv": partial(_select, ("conv", "matmul")),
    "select_attention": partial(_select, ("attention",)),
    "fuse": _fuse,
    "select_variants": _select_variants,
}
