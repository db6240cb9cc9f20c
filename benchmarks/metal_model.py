"""The cost model on Apple GPUs: beside published timings, and for our plans. It measures nothing.

    python -m benchmarks.metal_model [WORKLOAD ...]

Stock MLX is the model as `mlx.nn` runs it under `mx.compile`: each op in turn, by MLX's own routes.
"""

import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks.measure import gib, print_table
from benchmarks.workloads import WORKLOADS
from mlx_kiln.codegen.conv import routes
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.compiler.cost import CHIPS
from mlx_kiln.ir import Builder, DType, Graph, TensorType
from mlx_kiln.ir.graph import input_node

AS_WRITTEN = {"kernels": "stock", "disable": ("select_conv", "select_attention", "merge_products")}
NN_PASSES = {"group_norm": 3, "silu": 1, "upsample": 1}
"""Over memory. A GroupNorm is a copy, a layer norm and a copy back; its affine joins the SiLU."""


@cache
def workload(name):
    wide = replace(WORKLOADS[name], dtype=torch.float32)  # a CPU is slow to trace in half
    with tempfile.TemporaryDirectory() as folder:
        graph = kiln.load(wide.export(wide.model(), Path(folder, "model.onnx")))
    return graph, {key: tuple(x.shape) for key, x in wide.inputs().items()}


def layer(side, channels):
    build, x = Builder(), input_node("x", TensorType(DType.f16, (1, side, side, channels)))
    weight = build.constant(np.full((channels, 3, 3, channels), 0.01), DType.f16)
    window = dict.fromkeys(("strides", "dilations", "low", "high"), (1, 1))
    y = build.emit("conv", x, weight, **window, groups=1, dtype=DType.f16)
    return Graph((x,), (y,), ("y",)), {}


def compiled_for(chip, graph, **options):
    model = kiln.compile(graph, "metal", "float16", **options)
    settings = model._options.settings
    vars(model._options)["settings"] = replace(
        settings, machine=replace(settings.machine, chip=chip)
    )
    return model


def ours_ms(chip, graph, shapes):
    return 1000 * sum(step.seconds for step in compiled_for(chip, graph).plan(shapes).steps)


def stock_ms(chip, graph, shapes):
    (stage,), _ = compiled_for(chip, graph, **AS_WRITTEN)._planned(shapes)

    def works(call):
        if call.op in NN_PASSES:
            return [Work(traffic(call))] * NN_PASSES[call.op]
        if call.op == "conv" and call.rank > 2:  # as it is, even where that is inexact
            return routes.on_metal(call, stage.settings)
        return work_of(call, stage.settings)

    return 1000 * sum(CHIPS[chip].seconds(works(call)) for call in stage.program.calls)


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


def predicted(name):
    graph, shapes = workload(name)
    cells = []
    for chip in ("M1", "M4 Max", "M5 Max"):
        ours, stock = ours_ms(chip, graph, shapes), stock_ms(chip, graph, shapes)
        cells.append(f"{ours:,.0f}, {stock:,.0f} ({stock / ours:.2f}x)")
    plans = [kiln.compile(graph, "metal", kind).plan(shapes) for kind in ("float16", "mixed")]
    return name, *cells, *(gib(plan.peak_bytes) for plan in plans)


if __name__ == "__main__":
    print_table(["Timing", "Chip", "Published, ms", "Modelled, ms", "Error"], published())
    print_table(
        ["ms: mlx-kiln, stock MLX", "M1", "M4 Max", "M5 Max", "Peak GiB", 'In "mixed"'],
        map(predicted, sys.argv[1:] or ["vae-1024", "unet3d-128"]),
    )
