"""CPU seconds of `kiln.compile(file, "metal").plan(...)`, and the kernels that the plans need.

    python -m benchmarks.compile_time [--beside CHECKOUT] [--small] [TABLE ...]

Nothing runs, so no GPU is needed. Each figure has a new process, and an empty cache unless it says
otherwise. A short one is the least of three. With --beside, another checkout of the project takes
turns with this one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from torch import nn

from benchmarks import measure, zoo_models
from benchmarks.workloads import WORKLOADS
from mlx_kiln.cli.demo_model import small_decoder

HERE = Path(__file__).parent
RUNS, LONG_SECONDS = 3, 10


class Planned(NamedTuple):
    seconds: float
    kernels: list[str]


class Planner:
    """Plans in each checkout. Every result is a list, with this checkout's first."""

    def __init__(self, checkouts, folder, small):
        self.checkouts, self.folder, self.small = checkouts, Path(folder), small

    def plans(self, path, *shapes, processes=1, **options):
        """Return the plans of the last of some processes that share a cache, by shape."""
        arguments = [path, *map(json.dumps, (options, *shapes))]
        found = [self._in(checkout, arguments, processes) for checkout in self.checkouts]
        for _ in range(0 if self.small else RUNS - 1):
            for index, checkout in enumerate(self.checkouts):
                if found[index][0].seconds < LONG_SECONDS:
                    again = self._in(checkout, arguments, processes)
                    found[index] = list(map(min, found[index], again))
        return [list(each) for each in zip(*found, strict=True)]

    def _in(self, checkout, arguments, processes):
        paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-P", HERE / "planning.py", *arguments]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"PYTHONPATH": paths, "KILN_CACHE_DIR": cache}
            texts = [subprocess.check_output(command, env=environment) for _ in range(processes)]
        return [Planned(*each) for each in json.loads(texts[-1])]

    def saved(self, proto):
        onnx.save(proto, path := self.folder / "model.onnx")
        return path

    def exported(self, module, example, *free_axes):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module.eval(),
                (torch.zeros(example),),
                path := self.folder / "model.onnx",
                input_names=["x"],
                dynamic_axes={"x": {axis: f"axis{axis}" for axis in free_axes}},
                opset_version=20,
                dynamo=False,
            )
        return path


def seconds(plans):
    ours, *others = (each.seconds for each in plans)
    return [f"{ours:.2f}", *(f"{other:.2f} ({other / ours:.1f}x)" for other in others)]


def kernels(plans):
    return [len(each.kernels) for each in plans]


def decoder(planner):
    workload, small = WORKLOADS["vae-1024"], planner.small
    path = workload.export(workload.model(small), planner.folder / "model.onnx", small)
    shape = workload.small_shape if small else workload.shape
    for limit in (None, "0.6GiB"):
        name = f"`vae-1024`, {f'under {limit}' if limit else 'with no limit'}"
        (plans,) = planner.plans(path, shape, memory_limit=limit)
        yield f"{name}: s", *seconds(plans)
        yield "Its distinct kernels", *kernels(plans)
        (plans,) = planner.plans(path, shape, memory_limit=limit, processes=2)
        yield "In a second process: s", *seconds(plans)
    yield "Refusing 100MiB: s", *seconds(planner.plans(path, shape, memory_limit="100MiB")[0])


def unet(planner):
    """It is exported in float32, since a CPU can be very slow to trace it in float16."""
    model, inputs = zoo_models.built("sd15_unet", "cpu", torch.float32, planner.small)
    path = zoo_models.export("sd15_unet", model, inputs, planner.folder / "model.onnx")
    (plans,) = planner.plans(path, precision="float16")
    yield "`sd15_unet`: s", *seconds(plans)
    yield "Its distinct kernels", *kernels(plans)


def new_sizes(planner):
    from transformers import Dinov2Config, Dinov2Model, SpeechT5HifiGan, SpeechT5HifiGanConfig

    dino = Dinov2Model(Dinov2Config(num_hidden_layers=1 if planner.small else 12))
    tower = zoo_models.Call(dino, lambda model, x: model(x).last_hidden_state)
    vocoder = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    subjects = {
        "DINOv2": (tower, (1, 3, 28, 28), (2, 3), [(1, 3, 448, 448), (1, 3, 392, 588)]),
        "HiFi-GAN": (vocoder, (1, 4, 80), (1,), [(1, 400, 80), (1, 531, 80)]),
    }
    for name, (module, example, axes, shapes) in subjects.items():
        first, second = planner.plans(planner.exported(module, example, *axes), *shapes)
        pairs = zip(first, second, strict=True)
        yield f"{name} at a new size: s", *seconds(second)
        yield "Its new kernels", *(len({*new.kernels} - {*old.kernels}) for old, new in pairs)


def chain(blocks, side=8):
    block = "c{0} = Conv<pads=[1,1,1,1]>(x{0}, w) s{0} = Relu(c{0}) x{1} = Add(s{0}, x{0}) "
    image, hundredths = f"float[1,1,{side},{side}]", lambda count: ", ".join(["0.01"] * count)
    blocks_text = "".join(block.format(i, i + 1) for i in range(blocks))
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 20]> chain ({image} x) => ({image} y)'
        f"<float[8,8,3,3] w = {{{hundredths(576)}}}, float[8,1,1,1] v = {{{hundredths(8)}}},"
        f" float[1,8,1,1] u = {{{hundredths(8)}}}>"
        f"{{ x0 = Conv(x, v) {blocks_text} y = Conv(x{blocks}, u) }}"
    )


def growth(planner):
    def transformer(layers):
        stack = (nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(layers))
        return planner.exported(nn.Sequential(*stack), (1, 50, 64))

    subjects = {
        "A chain": (lambda n: planner.saved(chain(n)), 20, None),
        "A decoder": (lambda n: planner.saved(small_decoder(n)), 40, None),
        "A transformer": (transformer, 20, None),
        "A chain in strips": (lambda n: planner.saved(chain(n, 1024)), 4, "64MiB"),
    }
    for name, (make, blocks, limit) in subjects.items():
        blocks = 1 if planner.small else blocks
        (short,), (long,) = (
            planner.plans(make(n), memory_limit=limit) for n in (blocks, 10 * blocks)
        )
        if not all(each.kernels for each in long):
            sys.exit(f"{name} was refused")
        pairs = ((a.seconds, b.seconds) for a, b in zip(short, long, strict=True))
        cells = (f"{a:.2f}, {b:.2f} ({b / a:.1f} times)" for a, b in pairs)
        yield f"{name}, of {blocks} blocks and of {10 * blocks}: s", *cells


TABLES = {table.__name__: table for table in (decoder, new_sizes, growth, unet)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--beside", type=Path, action="append", default=[], metavar="CHECKOUT")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    options = parser.parse_args()
    for name in options.tables:
        with tempfile.TemporaryDirectory() as folder:
            planner = Planner([HERE.parent, *options.beside], folder, options.small)
            measure.print_table([name, "This checkout", *options.beside], TABLES[name](planner))


if __name__ == "__main__":
    main()
