"""The cost model on Apple GPUs: beside published timings, and for our plans. It measures nothing.

    python -m benchmarks.metal_model [--zoo] [--exports DIR] [WORKLOAD ...]

Stock MLX is the model as `mlx.nn` runs it under `mx.compile`: each op in turn, by MLX's own routes,
with each chain of elementwise ops as one kernel.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks import zoo_models
from benchmarks.measure import TORCH_DEVICE, gib, print_table
from benchmarks.workloads import WORKLOADS
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.ir import Builder, DType, Graph, Kind, TensorType, kind_of
from mlx_kiln.ir.graph import input_node

AS_WRITTEN = {"kernels": "stock", "disable": ("select_conv", "select_attention", "merge_products")}
NN_PASSES = {"group_norm": 3, "l2_norm": 2}
NN_PASSES |= dict.fromkeys(("layer_norm", "rms_norm", "upsample", "reduce", "pool"), 1)
"""Over memory. A GroupNorm is a copy, a layer norm and a copy back; its affine joins the SiLU."""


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


def layer(side, channels):
    build, x = Builder(), input_node("x", TensorType(DType.f16, (1, side, side, channels)))
    weight = build.constant(np.full((channels, 3, 3, channels), 0.01), DType.f16)
    window = dict.fromkeys(("strides", "dilations", "low", "high"), (1, 1))
    y = build.emit("conv", x, weight, **window, groups=1, dtype=DType.f16)
    return Graph((x,), (y,), ("y",)), {}


def compiled_for(chip, graph, **options):
    model = kiln.compile(graph, "metal", "float16", **options)
    options = model._runner.setup.options
    (named,) = (each for each in options.device.chips if each.name == chip)
    vars(options)["device"] = replace(options.device, chip=named)
    return model


def ours_ms(chip, graph, shapes):
    return 1000 * sum(step.seconds for step in compiled_for(chip, graph).plan(shapes).steps)


def compiled_chains(program):
    """The work of the kernels that `mx.compile` makes of a program's elementwise ops."""
    users = Graph(program.inputs, program.outputs).users
    chains = {}
    for call in (x for x in reversed(program.calls) if kind_of(x) is Kind.ELEMENTWISE):
        ends = {chains.get(user) if user.size == call.size else None for user in users[call]}
        is_inner = len(ends) == 1 and None not in ends and call not in program.outputs
        chains[call] = ends.pop() if is_inner else call
    read = {end: {end} for end in chains.values()}
    for call, end in chains.items():
        read[end] |= {x for x in call.inputs if chains.get(x) is not end}
    return [Work(sum(x.type.nbytes for x in values)) for values in read.values()]


def stock_ms(chip, graph, shapes):
    (stage,), _ = compiled_for(chip, graph, **AS_WRITTEN)._runner.planned(shapes)
    program, device = stage.program, stage.solution.device

    def works(call):
        if kind_of(call) is Kind.ELEMENTWISE:
            return []
        if call.op in NN_PASSES:
            return [Work(traffic(call))] * NN_PASSES[call.op]
        if call.op == "conv" and call.rank > 2:  # as it is, even where that is inexact
            return device.conv_general_work(call)
        if call.op == "attention":  # with no care for rows that are wholly masked
            call = replace(call, attrs={**call.attrs, "masked_rows": "none"})
        return work_of(call, device)

    copies = [work for step in stage.solution.memory.steps for work in step.copies]
    ops = [work for call in program.calls for work in works(call)]
    return 1000 * device.chip.seconds([*ops, *copies, *compiled_chains(program)])


def published():
    """The sources are named in docs/performance.md."""
    for name, chip, subject, model, (low, high) in (
        ("The decoder at 1024 px", "M5 Max", workload("vae-1024"), stock_ms, (431, 454)),
        ("The decoder at 512 px", "M1 Max", workload("vae-512"), stock_ms, (286, 352)),
        ("3x3 on 128 channels of 256^2", "M1 Pro", layer(256, 128), stock_ms, (4.0, 4.0)),
        ("3x3 on 256 channels of 128^2", "M1 Pro", layer(128, 256), stock_ms, (3.05, 3.05)),
        ("The first by a custom Winograd", "M1 Pro", layer(256, 128), ours_ms, (2.1, 2.1)),
        ("The second by a custom Winograd", "M1 Pro", layer(128, 256), ours_ms, (2.0, 2.0)),
    ):
        ms, timed = model(chip, *subject), " to ".join(map(str, sorted({low, high})))
        yield name, chip, timed, f"{ms:.3g}", f"{2 * ms / (low + high) - 1:+.0%}"


def beside_stock(ours, stock):
    return f"{ours:,.0f}, {stock:,.0f} ({stock / ours:.2f}x)"


def predicted(name):
    graph, shapes = workload(name)
    cells = [
        beside_stock(ours_ms(chip, graph, shapes), stock_ms(chip, graph, shapes))
        for chip in ("M1", "M4 Max", "M5 Max")
    ]
    plans = [kiln.compile(graph, "metal", kind).plan(shapes) for kind in ("float16", "mixed")]
    return name, *cells, *(gib(plan.peak_bytes) for plan in plans)


def predicted_zoo(names, folder):
    ratios = []
    for name in names:
        subject = zoo_model(name, folder)
        times = [(ours_ms(x, *subject), stock_ms(x, *subject)) for x in ("M1", "M4 Max")]
        ratios.append([stock / ours for ours, stock in times])
        steps = compiled_for("M4 Max", subject[0]).plan().steps
        yield name, *(beside_stock(*pair) for pair in times), sum(x.launches for x in steps)
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("The least", min)):
        yield title, *(f"{summary(column):.2f}x" for column in zip(*ratios, strict=True)), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--zoo", action="store_true", help="the ten models of benchmarks.zoo")
    parser.add_argument("--exports", help="a folder in which to keep their exports between runs")
    options = parser.parse_args()
    if options.zoo:
        with tempfile.TemporaryDirectory() as scratch:
            rows = predicted_zoo(options.workloads or zoo_models.MODELS, options.exports or scratch)
            print_table(["ms: mlx-kiln, stock MLX", "M1", "M4 Max", "Launches"], rows)
        return
    print_table(["Timing", "Chip", "Published, ms", "Modelled, ms", "Error"], published())
    print_table(
        ["ms: mlx-kiln, stock MLX", "M1", "M4 Max", "M5 Max", "Peak GiB", 'In "mixed"'],
        map(predicted, options.workloads or ["vae-1024", "unet3d-128"]),
    )


if __name__ == "__main__":
    main()
