"""`kiln doctor --bench`: this machine's rates and times, measured beside modelled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_kiln import api
from mlx_kiln.cli.workloads import TOYS, WORKLOADS, Workload
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.compiler import rates
from mlx_kiln.model.rivals import COMPILED, OURS, PLAIN

_COLUMNS = (
    *("", "Measured", "Modelled", "Plain MLX", "`mx.compile`", "Speed against that"),
    *("Peak GiB", "`mx.compile`'s", "First call, s", "Error", "Runs"),
)


def survey(device: Device) -> None:
    """Print one Markdown table, a row at a time. The simulator has no rates, and gets toys."""
    _print(*_COLUMNS)
    _print(*["---"] * len(_COLUMNS))
    if device.is_present():
        guessed = dict(_figures(device.chip))
        chip = rates.remeasure(device)
        for name, value in _figures(chip):
            _print(name, f"{value:.3g}" if chip.is_measured else "busy", f"{guessed[name]:.3g}")
    for name, workload in (WORKLOADS if device.is_present() else TOYS).items():
        _print(f"`{name}`, ms", *_cells(workload, device.name))
        mx.clear_cache()


def _print(*cells: str) -> None:
    print(f"| {' | '.join([*cells, *[''] * (len(_COLUMNS) - len(cells))])} |", flush=True)


def _figures(chip: Chip) -> Iterator[tuple[str, float]]:
    for unit, (half, wide) in chip.teraflops.items():
        name = unit.name.lower().replace("_", " ")
        yield f"{name}, TFLOP/s", half
        if name.startswith("stock"):
            yield f"{name} in float32, TFLOP/s", wide
    yield "generated pass, GB/s", chip.gigabytes
    yield "stock pass, GB/s", chip.stock_gigabytes
    yield "launch, us", 1e6 * chip.launch_seconds


def _cells(workload: Workload, target: Any) -> list[str]:
    module, x = workload.made()
    found = api.compile(module, target).bench(x)
    ours, compiled = found.rows[OURS], found.rows.get(COMPILED)
    others = (x and x.seconds for x in (found.rows.get(PLAIN), compiled))
    times = ours.seconds, sum(step.seconds for step in found.plan.steps), *others
    peaks = (x and x.peak_bytes for x in (ours, compiled))
    return [
        *(f"{1000 * x:.1f}" if x else "" for x in times),
        f"{compiled.seconds / ours.seconds:.2f}x" if compiled else "",
        *(f"{x / 2**30:.2f}" if x else "" for x in peaks),
        f"{ours.first_call_seconds:.1f}",
        f"{ours.error:.0e}" if PLAIN in found.rows else "",
        "the plan" if found.plan.runs else "MLX",
    ]
