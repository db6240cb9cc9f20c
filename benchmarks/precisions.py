"""Runs each workload at full size in every precision, ours and on stock ops, and checks its values.

This is `python -m benchmarks.models --quick`. It has no peers, and so no wait for torch.compile.
"""

import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.workloads import WORKLOADS

LEAST_PSNR = {"float32": 100, "mixed": 50, "float16": 50, "bfloat16": 40}
COLUMNS = ["Precision", "Kernels", "ms", "Modelled", "Peak GiB", "Predicted", "PSNR, dB"]


def is_right(name, precisions, small):
    workload = replace(WORKLOADS[name], dtype=torch.float32)
    model, inputs = workload.model(small), workload.inputs(small)
    expected = measure.in_float32(model, inputs)
    arrays = [measure.to_mlx(x) for x in inputs.values()]
    with tempfile.TemporaryDirectory() as folder:
        graph = kiln.load(workload.export(model, Path(folder, "model.onnx"), small))
    del model
    torch.cuda.empty_cache()

    def row(precision, kernels):
        wanted = "source" if precision == "float32" else precision
        ours = kiln.compile(graph, precision=wanted, kernels=kernels)
        timing = measure.time_mlx(lambda: ours(*arrays), 1 if small else 3)
        plan = ours.plan({key: x.shape for key, x in inputs.items()})
        modelled = 1000 * sum(step.seconds for step in plan.steps)
        peaks = map(measure.gib, (timing.peak_bytes, plan.peak_bytes))
        quality = round(measure.psnr(ours(*arrays), expected), 1)
        return precision, kernels, f"{timing.median:.3g}", f"{modelled:.3g}", *peaks, quality

    rows = [row(*way) for way in product(precisions, ("auto", "stock"))]
    mx.clear_cache()
    print(name, end="\n\n")
    measure.print_table(COLUMNS, rows)
    return all(quality >= LEAST_PSNR[precision] for precision, *_, quality in rows)
