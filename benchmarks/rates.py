"""Times plans from the table of rates, from measured rates, and from rates that are wrong.

    python -m benchmarks.rates [MODEL ...]

A model is a workload of `kiln doctor --bench`, or one of benchmarks.zoo from its ONNX file. Rates
are measured from a guess that is a third of the table's, so that they owe it nothing. Wrong rates
have generated kernels three times as fast as they are, or a third as fast. Those plans are timed
once their races are over, beside stock MLX under `mx.compile`.
"""

import argparse
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure, zoo_models
from mlx_kiln.cli.workloads import TOYS, WORKLOADS
from mlx_kiln.codegen.work import Unit
from mlx_kiln.compiler import accounts, probes, rates, tuning
from mlx_kiln.compiler.options import Options
from mlx_kiln.model.rivals import COMPILED, OURS

STOCK = (Unit.STOCK_MATMUL, Unit.STOCK_CONV)
COLUMNS = ["ms", "Table", "Measured", "Ours 3x too fast", "Ours 3x too slow", "`mx.compile`"]


def scaled(chip, ours, stock=1):
    return replace(
        chip,
        teraflops={
            unit: tuple(x * (stock if unit in STOCK else ours) for x in pair)
            for unit, pair in chip.teraflops.items()
        },
        tf32_teraflops={unit: stock * x for unit, x in chip.tf32_teraflops.items()},
        gigabytes=ours * chip.gigabytes,
        stock_gigabytes=stock * chip.stock_gigabytes,
        instructions=ours * chip.instructions,
    )


def measured_chip(device):
    def stopwatch(*arguments):
        timer = probes.Stopwatch(*arguments)
        return lambda program: timer(program) and measure.turn()(timer)(program)

    return rates.measured(device.with_chip(scaled(device.chip, 1 / 3, 1 / 3)), stopwatch)


@contextmanager
def believing(chip):
    """As on a machine with these rates, and with no history."""
    race = tuning.race

    def taking_turns(*rivals):
        mx.eval([rival() for rival in rivals])
        return measure.turn()(race)(*rivals)

    with ExitStack() as stack:
        shelf = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.object(accounts, "_SHELF", shelf))
        stack.enter_context(mock.patch.object(rates, "_kept", lambda _: chip))
        stack.enter_context(mock.patch.object(tuning, "race", taking_turns))
        yield


@torch.no_grad()
def subject(name, folder):
    """A source and its arguments."""
    if name in WORKLOADS | TOYS:
        module, x = (WORKLOADS | TOYS)[name].made()
        mx.eval(module.parameters(), x)
        return module, [x]
    model, inputs = zoo_models.built(name, measure.TORCH_DEVICE, torch.float16)
    zoo_models.export(name, model, inputs, path := Path(folder, "model.onnx"))
    return kiln.load(path), [measure.to_mlx(x) for x in inputs.values()]


def rivals(source, arguments, settles):
    runner = kiln.compile(source)._runner
    stages, _ = runner.planned(runner.by_name(arguments, {}))
    found = runner.rivals(arguments, {})
    mx.eval(found[OURS]())
    for stage in stages if settles else ():
        stage.settle_doubts()
    mx.eval(found[OURS]())
    while runner.is_racing:
        with measure.turn():
            mx.eval(found[OURS]())
    return found


def row(name, table, measured):
    with tempfile.TemporaryDirectory() as folder:
        source, arguments = subject(name, folder)
        times = []
        for chip in (table, measured, scaled(measured, 3), scaled(measured, 1 / 3)):
            with believing(chip):
                found = rivals(source, arguments, settles=len(times) > 1)
                times.append(measure.time_mlx(found[OURS]).median)
        times.append(measure.time_mlx(found[COMPILED]).median)
    return f"`{name}`", *(f"{ms:.3g}" for ms in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*WORKLOADS, *zoo_models.MODELS])
    mx.set_cache_limit(4 * 2**30)  # or five versions of a model fill the GPU
    names, device = parser.parse_args().models, Options().device
    measured = measured_chip(device) if device.is_present() else device.chip
    print(f"{measure.describe_machine()}\n{measured}\n", flush=True)
    measure.print_table(COLUMNS, (row(name, device.chip, measured) for name in names))


if __name__ == "__main__":
    main()
