"""Times plans from the table of rates, from measured rates, and from rates that are wrong.

    python -m benchmarks.rates [MODEL ...]

A model is a workload of `kiln doctor --bench`, as an MLX module, or one of benchmarks.zoo, from its
ONNX file. Rates are measured from a guess that is a third of the table's, so that they owe it
nothing. A plan that is the table's, kernel for kernel, is not timed again.

Wrong rates have generated kernels three times as fast as they are, or a third as fast. Such a model
is timed as it ends up, once it has run long enough to repay its plan and its races. Its baseline is
the module under `mx.compile`, or for a file that of `Model.bench`.

Models are made and called as a user would. Only the machine that they find is staged.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure, zoo_models
from mlx_kiln.cli.workloads import TOYS, WORKLOADS
from mlx_kiln.codegen.work import Unit
from mlx_kiln.compiler import accounts, races, rates
from mlx_kiln.compiler.options import Options
from mlx_kiln.model.base import runner_of
from mlx_kiln.model.rivals import COMPILED

STOCK = (Unit.STOCK_MATMUL, Unit.STOCK_CONV)
COLUMNS = ["ms", "Table", "Measured", "Change", "Ours 3x too fast", "Ours 3x too slow"]
COLUMNS += ["`mx.compile`", "Slower of the two over that", "Its race"]
RACING_CALLS, ROUNDS, IN_A_ROUND = 12, 3, 3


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


def in_a_turn(timing):
    """Run it once to build its kernels, and again while no other benchmark is at work."""
    return lambda *arguments: (timing(*arguments), measure.turn()(timing)(*arguments))[1]


def measured_chip(device):
    cores = device.chip.cores // 3 if device.is_binned else device.chip.cores
    guess = replace(scaled(device.chip, 1 / 3, 1 / 3), cores=cores)
    return in_a_turn(rates.measured)(device.with_chip(guess))


@contextmanager
def machine_with(chip, has_run_long):
    """One with these rates and no history, on which either all or nothing has been repaid."""
    with tempfile.TemporaryDirectory() as shelf, ExitStack() as stack:
        for owner, name, value in [
            (rates, "_kept", lambda _: chip),
            (accounts, "_SHELF", shelf),
            (accounts.Account, "repays", lambda self, *_: has_run_long and self.saving > 0),
            (races, "_raced", in_a_turn(races._raced)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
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


def under_mx_compile(module):
    return mx.compile(lambda *arrays: module(*arrays))


def baseline(source, arguments):
    if callable(source):
        return partial(under_mx_compile(source), *arguments)
    return runner_of(kiln.compile(source)).rivals(arguments, {})[COMPILED]


def planned(source, arguments, chip):
    """A model whose plan always runs, as it does given a `progress`, and that plan's kernels.

    A module's is put under `mx.compile`, so that reading its graph is no part of its time.
    """
    with machine_with(chip, has_run_long=False):
        model = kiln.compile(source, progress=lambda done, total: None)
        kernels = [(x.variant, x.kernels) for x in model.plan(*arguments).steps]
    return under_mx_compile(model) if callable(source) else model, kernels


def settled(source, arguments, chip):
    with machine_with(chip, has_run_long=True):
        model = kiln.compile(source)
        mx.eval(model(*arguments))
        if callable(source):
            mx.eval(model(*arguments))  # which is planned, as the first was only looked at
            mx.eval(source(*arguments))  # so that MLX builds no kernel during the turn
            with measure.turn():
                for _ in range(RACING_CALLS):
                    mx.eval(model(*arguments))
    return model


def medians(calls):
    """In milliseconds. The calls alternate within one turn, so that they meet the same machine."""

    def milliseconds(call):
        start = time.perf_counter()
        mx.eval(call())
        return 1000 * (time.perf_counter() - start)

    times = {name: [] for name in calls}
    for call in [*calls.values()] * 3:
        mx.eval(call())
    with measure.turn():
        for name, call in [*calls.items()] * ROUNDS:
            times[name] += [milliseconds(call) for _ in range(1 + IN_A_ROUND)][1:]
    return {name: statistics.median(each) for name, each in times.items()}


def row(name, table, measured):
    with tempfile.TemporaryDirectory() as folder:
        source, arguments = subject(name, folder)
        mx.eval((compiled := baseline(source, arguments))())
        (by_table, kernels), (by_rates, others) = (
            planned(source, arguments, chip) for chip in (table, measured)
        )
        models = {} if kernels == others else {"table": by_table, "measured": by_rates}
        wrong = {"fast": scaled(measured, 3), "slow": scaled(measured, 1 / 3)}
        models |= {key: settled(source, arguments, chip) for key, chip in wrong.items()}
        calls = {key: partial(model, *arguments) for key, model in models.items()}
        with machine_with(measured, has_run_long=False):
            ms = medians(calls | {"compiled": compiled})
            worse = max(wrong, key=ms.get)
            verdict = models[worse].plan(*arguments).why
    change = f"{ms['measured'] / ms['table'] - 1:+.1%}" if "table" in ms else "the same plan"
    cells = [f"{ms[key]:.3g}" if key in ms else "" for key in ("table", "measured")]
    cells += [change, *(f"{ms[key]:.3g}" for key in ("fast", "slow", "compiled"))]
    return f"`{name}`", *cells, f"{ms[worse] / ms['compiled']:.2f}", verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*WORKLOADS, *zoo_models.MODELS])
    mx.set_cache_limit(2 * 2**30)  # or five versions of a model fill the GPU
    names, device = parser.parse_args().models, Options().device
    measured = measured_chip(device) if device.is_present() else device.chip
    print(f"{measure.describe_machine()}\n{measured}\n", flush=True)
    measure.print_table(COLUMNS, (row(name, device.chip, measured) for name in names))


if __name__ == "__main__":
    main()
