"""Checks each generated kernel on its first use on hardware that the tests have not run on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from functools import partial

import mlx.core as mx

from mlx_kiln._version import __version__
from mlx_kiln.cache import cached
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import starts_buffer
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.program import Program, Schedule
from mlx_kiln.codegen.scheduling import moments_source, scheduled
from mlx_kiln.codegen.work import Unit
from mlx_kiln.compiler.checks.miniature import miniatures
from mlx_kiln.compiler.checks.reference import deviation, tolerance
from mlx_kiln.compiler.excerpts import excerpt, seeded_inputs
from mlx_kiln.errors import FallbackWarning, KernelError, UnsupportedError
from mlx_kiln.ir import Choice, Graph, Node
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Executor

UNTRIED_TARGETS = {"metal"}
_MARGIN = 4
"""Noise is a harsher input than a model's own values, and a broken kernel is not subtle."""
_GROSS = 0.1


def needs_vetting(device: Device) -> bool:
    return device.name in UNTRIED_TARGETS & {*targets.available()}


def vetted(graph: Graph, program: Program, device: Device) -> Graph:
    """Return the graph with each step whose kernels fail their check left to stock MLX."""
    faults = dict(_faults(program, program.steps, device))
    for fault in dict.fromkeys(faults.values()):
        _warn(f"{fault}. MLX's own ops run in its place.")
    return _falling_back(graph, faults) if faults else graph


def has_sound_tensor_tile(program: Program, device: Device) -> bool:
    """Whether all the kernels on tensor units pass their check. If not, none of them should run."""
    steps = (x for x in program.steps if any(work.unit is Unit.TENSOR_TILE for work in x.work))
    for _, fault in _faults(program, steps, device):
        _warn(f"{fault}. The plan is made again without the tile for tensor units.")
        return False
    return True


def _warn(message: str) -> None:
    warnings.warn(f"{message} Please report `kiln doctor`.", FallbackWarning, 3)


def _faults(
    program: Program, checked: Iterable[Schedule], device: Device
) -> Iterator[tuple[Node, str]]:
    """Yield each of these steps whose kernels fail their check, with the reason."""
    identity = targets.device_identity(device.name)
    steps = {step.node: step for step in program.steps}
    failed: set[Node] = set()
    verdicts: dict[str, str] = {}
    for step in (step for step in checked if step.launches):
        source = moments_source(step.node)
        if source in failed:
            continue
        together = [steps[source], step] if source else [step]
        names = " + ".join(_kernel_names(together))
        if names not in verdicts:
            verdicts[names] = _fault(together, device, f"{__version__} {identity} {names}")
        if verdicts[names]:
            failed.add(step.node)
            yield step.node, f"{names} {verdicts[names]}"


def _kernel_names(steps: Iterable[Schedule]) -> list[str]:
    return list(dict.fromkeys(launch.kernel.name for step in steps for launch in step.launches))


def trial_graph(together: list[Schedule], device: Device) -> Graph:
    """Return the steps alone, as small as they can be made while their kernels stay the same."""
    holders = {
        operand: holder
        for step in together
        for operand, holder in zip(step.node.inputs, step.operands, strict=True)
    }
    nodes = [step.node for step in together]
    nodes[1:1] = [x for x in nodes[-1].inputs if x.op == "reshape" and x.inputs[0] is nodes[0]]
    aligned = {x: starts_buffer(holder) for x, holder in holders.items()}
    whole = excerpt(nodes, nodes[-1:], aligned)
    names = {*_kernel_names(together)}
    same = (
        x for x in miniatures(whole) if names <= {*_kernel_names(emit(scheduled(x, device)).steps)}
    )
    return next(same, whole)


def _fault(together: list[Schedule], device: Device, key: str) -> str:
    """Return why the steps' kernels must not run; empty if they may."""
    try:
        return cached("verdicts", key, partial(_verdict, together, device)).decode()
    except (KernelError, RuntimeError, ValueError, MemoryError) as error:
        # Not remembered, since it may pass, as a failed allocation does.
        return f"could not be run and checked ({' '.join(str(error).split())[:300]})"


def _verdict(together: list[Schedule], device: Device) -> bytes:
    graph = trial_graph(together, device)
    allowed = _MARGIN * tolerance((*graph.inputs, *graph.outputs))

    def error_of(lowered: Graph) -> float:
        return measured_error(graph, emit(scheduled(lowered, device)), device.name, allowed)

    if (error := error_of(graph)) <= allowed:
        return b""
    stock = _falling_back(graph, {step: "" for step in graph.nodes if step.choice})
    if min(error, stock_error := error_of(stock)) > max(allowed, _GROSS):
        raise UnsupportedError(
            f"this device gets a step wrong both ways: {' + '.join(_kernel_names(together))} by "
            f"{error:.1e}, and MLX's own ops by {stock_error:.1e}. Please report `kiln doctor`."
        )
    is_the_steps_nature = allowed < stock_error and error < _GROSS  # it magnifies any rounding
    return b"" if is_the_steps_nature else f"is off by {error:.1e}".encode()


def measured_error(graph: Graph, program: Program, target: str, allowed: float) -> float:
    """Return how far a program's results on seeded noise are from the yardstick for its graph."""
    with targets.running_on(target):
        inputs = seeded_inputs(graph)

        def run() -> list[mx.array]:
            results = Executor(program, target)(inputs)
            mx.eval(results)
            mx.synchronize()  # which frees the launches' copies of the noise
            return results

        return deviation(graph, inputs, run, allowed)


def _falling_back(graph: Graph, faults: dict[Node, str]) -> Graph:
    orphans = (node for node in graph.nodes if moments_source(node) in faults)
    reasons = dict.fromkeys(orphans, "the step that gathers its moments fell back") | faults
    return graph.with_choices({node: Choice("stock", reason) for node, reason in reasons.items()})
