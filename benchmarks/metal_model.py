"""Our plans beside stock MLX on Apple's GPUs, by the cost model. It measures nothing.

python -m benchmarks.metal_model [--zoo] [--exports DIR] [WORKLOAD ...]
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import mlx_kiln as kiln
from benchmarks import zoo_models
from benchmarks.measure import TORCH_DEVICE, gib, print_table
from benchmarks.stock_model import as_written, stock_work
from benchmarks.workloads import WORKLOADS

CHIPS = ("M1", "M4 Max", "M5 Max")


@cache
def workload(name):
    wide = replace(WORKLOADS[name], dtype=torch.float32)  # a CPU is slow to trace in half
    with tempfile.TemporaryDirectory() as folder:
        graph = kiln.load(wide.export(wide.model(), Path(folder, "model.onnx")))
    return graph, {key: tuple(x.shape) for key, x in wide.inputs().items()}


def zoo_model(name, folder):
    """It is exported unless the folder has it."""
    if not (path := Path(folder, f"{name}.onnx")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        zoo_models.export(name, *zoo_models.built(name, TORCH_DEVICE, torch.float32), path)
    return kiln.load(path), {}


def planned(chip, graph, shapes, precision="float16"):
    return kiln.compile(graph, "metal", precision, chip=chip).plan(shapes)


def ours_ms(chip, graph, shapes):
    return 1000 * sum(step.seconds for step in planned(chip, graph, shapes).steps)


def stock_ms(chip, graph, shapes):
    stage = as_written(graph, *shapes.values(), precision="float16", chip=chip)
    device = stage.solution.device
    return 1000 * device.chip.seconds(stock_work(stage, device))


def beside_stock(ours, stock):
    return f"{ours:,.0f}, {stock:,.0f} ({stock / ours:.2f}x)"


def predicted(name):
    graph, shapes = workload(name)
    cells = [
        beside_stock(ours_ms(chip, graph, shapes), stock_ms(chip, graph, shapes)) for chip in CHIPS
    ]
    plans = [planned("M4 Max", graph, shapes, kind) for kind in ("float16", "mixed")]
    return name, *cells, *(gib(plan.peak_bytes) for plan in plans)


def predicted_zoo(names, folder):
    ratios = []
    for name in names:
        subject = zoo_model(name, folder)
        times = [(ours_ms(x, *subject), stock_ms(x, *subject)) for x in CHIPS]
        ratios.append([stock / ours for ours, stock in times])
        yield name, *(beside_stock(*pair) for pair in times)
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("The least", min)):
        yield title, *(f"{summary(column):.2f}x" for column in zip(*ratios, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--zoo", action="store_true", help="the ten models of benchmarks.zoo")
    parser.add_argument("--exports", help="a folder in which to keep their exports between runs")
    options = parser.parse_args()
    if options.zoo:
        with tempfile.TemporaryDirectory() as scratch:
            rows = predicted_zoo(options.workloads or zoo_models.MODELS, options.exports or scratch)
            print_table(["ms: mlx-kiln, stock MLX", *CHIPS], rows)
        return
    print_table(
        ["ms: mlx-kiln, stock MLX", *CHIPS, "Peak GiB", 'In "mixed"'],
        map(predicted, options.workloads or ["vae-1024", "unet3d-128"]),
    )


if __name__ == "__main__":
    main()
