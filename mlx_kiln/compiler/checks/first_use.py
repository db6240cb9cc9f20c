"""Checks each generated kernel on its first use on hardware that the tests have not run on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial

import mlx.core as mx

from mlx_kiln.codegen.emit.writer import starts_buffer
from mlx_kiln.codegen.lower import lower, moments_source
from mlx_kiln.codegen.program import Lowered, Program
from mlx_kiln.compiler.checks.miniature import miniatures
from mlx_kiln.compiler.checks.reference import in_float32, relative_error, tolerance
from mlx_kiln.compiler.excerpts import excerpt, seeded_inputs
from mlx_kiln.errors import FallbackWarning, KernelError
from mlx_kiln.ir import Choice, Graph, Node, Settings
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.cache import cached
from mlx_kiln.runtime.executor import Executor

UNTRIED_TARGETS = {"metal"}
_MARGIN = 4
"""Noise is a harsher input than a model's own values, and a broken kernel is not subtle."""


def needs_vetting(settings: Settings) -> bool:
    return settings.machine.name in UNTRIED_TARGETS & {*targets.available()}


def vetted(graph: Graph, program: Program, settings: Settings) -> Graph:
    """The graph, with each step whose kernels fail their check left to stock MLX."""
    device = targets.device_identity(settings.machine.name)
    steps = {step.node: step for step in program.steps}
    faults: dict[Node, str] = {}
    verdicts: dict[str, str] = {}
    for step in (step for step in program.steps if step.launches):
        source = moments_source(step.node)
        if source in faults:
            continue
        together = [steps[source], step] if source else [step]
        names = " + ".join(_kernel_names(together))
        if names not in verdicts:
            check = partial(_fault, together, settings)
            verdicts[names] = cached("verdicts", f"{device} {names}", check).decode()
            if verdicts[names]:
                message = f"{names} {verdicts[names]}. MLX's own ops run in its place."
                warnings.warn(f"{message} Please report `kiln doctor`.", FallbackWarning, 2)
        if verdicts[names]:
            faults[step.node] = f"{names} {verdicts[names]}"
    return _falling_back(graph, faults) if faults else graph


def _kernel_names(steps: Iterable[Lowered]) -> list[str]:
    return list(dict.fromkeys(launch.kernel.name for step in steps for launch in step.launches))


def trial_graph(together: list[Lowered], settings: Settings) -> Graph:
    """The steps alone, as small as they can be made while their kernels stay the same."""
    holders = {
        operand: holder
        for step in together
        for operand, holder in zip(step.node.inputs, step.operands, strict=True)
    }
    nodes = [step.node for step in together]
    nodes[1:1] = [x for x in nodes[-1].inputs if x.op == "reshape" and x.inputs[0] is nodes[0]]
    whole = excerpt(nodes, nodes[-1:], {x: starts_buffer(holder) for x, holder in holders.items()})
    names = {*_kernel_names(together)}
    same = (x for x in miniatures(whole) if names <= {*_kernel_names(lower(x, settings).steps)})
    return next(same, whole)


def _fault(together: list[Lowered], settings: Settings) -> bytes:
    graph, target = trial_graph(together, settings), settings.machine.name
    with targets.running_on(target):
        inputs = seeded_inputs(graph)
        if together[-1].node.op == "merge_moments":  # counts and squares are never negative
            inputs = list(map(mx.abs, inputs))
        try:
            results = Executor(lower(graph, settings), target)(inputs)
            mx.eval(results)
        except (KernelError, RuntimeError, ValueError) as error:
            return f"does not run ({' '.join(str(error).split())[:300]})".encode()
        error_size = deviation(graph, inputs, results)
    allowed = _MARGIN * tolerance((*graph.inputs, *graph.outputs))
    return f"is off by {error_size:.1e}".encode() if error_size > allowed else b""


def deviation(graph: Graph, inputs: list[mx.array], results: list[mx.array]) -> float:
    """From stock ops, in the graph's own types or in float32: a kernel rounds in between."""
    references = evaluate(graph, inputs), evaluate(in_float32(graph), [widened(x) for x in inputs])
    return min(max(map(relative_error, results, expected)) for expected in references)


def _falling_back(graph: Graph, faults: dict[Node, str]) -> Graph:
    orphans = (node for node in graph.nodes if moments_source(node) in faults)
    reasons = dict.fromkeys(orphans, "the step that gathers its moments fell back") | faults
    return graph.with_choices({node: Choice("stock", reason) for node, reason in reasons.items()})
