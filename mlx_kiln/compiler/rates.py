"""Measures the rates of the GPU at hand, once for each machine, so that plans come from those."""

from __future__ import annotations

import json
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_kiln import cache
from mlx_kiln._version import __version__
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.compiler import probes
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import KernelError
from mlx_kiln.ir.facts import recording
from mlx_kiln.runtime import targets

Timer = Callable[[Program], Sequence[float]]
"""Returns several timings of a program."""

_SHELF = "rates"
_UNSTEADY, _MOST_UNSTEADY = 1.5, 3
"""A probe's median over its best, and the probes with such a spread that mean a busy GPU."""
_ATTEMPTS = 3
_known: dict[str, Chip] = {}
_measuring = threading.Lock()


def is_for_this_gpu(options: Options) -> bool:
    """Whether plans follow this machine's rates. Ranks must plan alike, and so keep the table's."""
    is_fixed = options.chip or options.group or options.settings.is_exact
    return options.device.is_present() and not is_fixed


def as_known(options: Options) -> Device:
    """Return the device with its measured rates if there are any yet, and else with a guess."""
    device = options.device
    chip = _kept(device) if is_for_this_gpu(options) else None
    return device.with_chip(chip) if chip else device


def rated(options: Options) -> Device:
    """Return the device to plan for, after measuring it if that is due and memory allows."""
    device = options.device
    has_room = options.limit_bytes - mx.get_active_memory() >= probes.MOST_BYTES
    if has_room and is_for_this_gpu(options):
        with _measuring:
            if not _kept(device):
                remeasure(device)
    return as_known(options)


def remeasure(device: Device) -> Chip:
    """Measure and keep the rates. On a busy GPU the guess stands, but only for this process."""
    with recording(None):
        chip = measured(type(device).under({}, device.chip))
    mx.clear_cache()
    if chip.is_measured:
        cache.write(_SHELF, _key(device), _encoded(chip))
    _known[_key(device)] = chip
    return chip


def measured(
    device: Device, timer_for: Callable[[str, list[Program]], Timer] | None = None
) -> Chip:
    """Return the chip with the rates that explain the probes' times; or as it is, if they vary."""
    chip, layers = device.chip, probes.products(device)
    passes = [probes.one_pass(device, variant) for variant in ("generated", "stock")]
    programs = [*(layer.program(device) for layer in layers), *passes, probes.launches(device)]
    timer = (timer_for or probes.Stopwatch)(device.name, programs)
    timings = [_timings(timer, program) for program in programs]
    if sum(not _is_steady(x) for x in timings if x) >= _MOST_UNSTEADY or not all(timings[-3:]):
        return chip
    *products, ours, stock, chain = (min(x, default=0) for x in timings)

    modelled = sum(chip.seconds(step.work) for step in programs[-1].steps)
    slowness = chain / modelled if _is_steady(timings[-1]) else 1  # a busy host slows only this
    # One kernel, replayed, is the host's best case. It says nothing for a library's calls.
    host = {unit: seconds * max(1, slowness) for unit, seconds in chip.host_seconds.items()}
    chip = replace(chip, launch_seconds=chip.launch_seconds * slowness, host_seconds=host)
    ours, stock = (
        (main := _main_work(program)).bytes_moved / _working(chip, program, main, seconds) / 1e9
        for program, seconds in zip(passes, (ours, stock), strict=True)
    )
    chip = replace(chip, gigabytes=ours, stock_gigabytes=stock, is_measured=True)
    for layer, program, seconds in zip(layers, programs, products, strict=False):
        if seconds:
            main = _main_work(program)
            rate = 2 * main.multiplies / main.utilisation / _working(chip, program, main, seconds)
            chip = _with_rate(chip, layer, rate / 1e12)
        elif layer.unit is Unit.TENSOR_TILE:
            chip = chip.without_tensor_tile()
    if device.is_binned:
        wide, guessed = (x.teraflops[Unit.STOCK_MATMUL][1] for x in (chip, device.chip))
        chip = replace(chip, cores=max(1, round(chip.cores * wide / guessed)))
    return chip


def _timings(timer: Timer, program: Program) -> list[float]:
    """Time a probe, again while its timings vary. One that does not build has none."""
    timings: list[float] = []
    with suppress(KernelError, RuntimeError):
        for _ in range(_ATTEMPTS):
            timings = [
                seconds for seconds in (*sorted(timings)[:1], *timer(program)) if seconds > 0
            ]
            if timings and _is_steady(timings):
                break
    return timings


def _is_steady(timings: Sequence[float]) -> bool:
    return statistics.median(timings) <= _UNSTEADY * min(timings)


def _main_work(program: Program) -> Work:
    works = (work for step in program.steps for work in step.work)
    return max(works, key=lambda work: (work.multiplies, work.bytes_moved))


def _working(chip: Chip, program: Program, main: Work, seconds: float) -> float:
    """Return the part of a probe's time that its main work took."""
    others = [work for step in program.steps for work in step.work if work is not main]
    rest = replace(chip, host_seconds={}).seconds(others) + chip.launch_seconds
    return max(seconds - rest, seconds / 2)


def _with_rate(chip: Chip, layer: probes.Product, rate: float) -> Chip:
    """Set a unit's rate, and those that have no probe of their own and move with it."""
    rates, unit = dict(chip.teraflops), layer.unit
    half, wide = rates[unit]
    if layer.is_tf32:
        gain = rate / chip.tf32_teraflops[unit]
        return replace(chip, tf32_teraflops={x: gain * y for x, y in chip.tf32_teraflops.items()})
    if unit in (Unit.STOCK_MATMUL, Unit.STOCK_CONV):
        rates[unit] = (rate, wide) if layer.dtype.is_half else (half, rate)
    else:
        is_second = unit is Unit.SIMDGROUP_TILE and layer.dtype.is_half
        rates[unit] = (rate, wide if is_second else rate)
    if unit is Unit.HALO_TILE:
        rates[Unit.SCALAR] = (rates[Unit.SCALAR][0] * rate / half,) * 2
        chip = replace(chip, instructions=chip.instructions * rate / half)
    return replace(chip, teraflops=rates)


def _key(device: Device) -> str:
    return f"{__version__} {targets.device_identity(device.name)} {device.chip}"


def _kept(device: Device) -> Chip | None:
    key = _key(device)
    if key not in _known and (content := cache.read(_SHELF, key)):
        with suppress(ValueError, TypeError, LookupError):
            _known[key] = _decoded(content)
    return _known.get(key)


def _encoded(chip: Chip) -> bytes:
    def plain(value: Any) -> Any:
        return {unit.name: x for unit, x in value.items()} if isinstance(value, dict) else value

    return json.dumps({name: plain(value) for name, value in vars(chip).items()}).encode()


def _decoded(content: bytes) -> Chip:
    def by_unit(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {Unit[name]: tuple(x) if isinstance(x, list) else x for name, x in value.items()}

    return Chip(**{name: by_unit(value) for name, value in json.loads(content).items()})
