"""Compiles each workload's mlx.nn port directly, beside its ONNX file; and replaces its weights.

    python -m benchmarks.frontends [--small] [--plans TARGET] [WORKLOAD ...]

With --plans nothing runs: it compares the two plans for that target, and times the host's work.
"""

import argparse
import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks import measure, precisions
from benchmarks.mlx_ports import PORTS
from benchmarks.workloads import WORKLOADS


def seconds(work):
    start = time.perf_counter()
    if isinstance(result := work(), mx.array):
        mx.eval(result)
    return time.perf_counter() - start


def tracing_costs(traced, arrays):
    """Seconds to trace, and milliseconds that a warm call spends before its plan runs."""

    def call():
        return traced._call(traced._by_name(arrays, {}))

    first = seconds(lambda: traced._runner._tracer.trace(call(), None))
    traced.plan(*arrays)
    warm = min(timeit.repeat(lambda: traced._planned_for(call()), number=50, repeat=20)) / 50
    return f"{first:.2f}", f"{1000 * warm:.3f}"


def other_weights(model):
    random = np.random.default_rng(0)
    return {
        name: random.normal(w.ndim == 1, w[0].numel() ** -0.5, w.shape).astype(np.float16)
        for name, w in model.named_parameters()
    }


@torch.no_grad()
def benchmark(name, small, target):
    workload = WORKLOADS[name]
    model, inputs = workload.model(small), workload.inputs(small)
    arrays = [measure.to_mlx(x) for x in inputs.values()]

    def result_or_plan(compiled):
        return compiled.plan(*arrays) if target else compiled(*arrays)

    with tempfile.TemporaryDirectory() as folder:
        path = workload.export(model, Path(folder, "model.onnx"), small)
        first = seconds(lambda: result_or_plan(kiln.compile(path, target)))
        result_or_plan(imported := kiln.compile(path, target))
    traced = kiln.compile(PORTS[workload.build](model), target)
    costs = tracing_costs(traced, arrays)
    rows = []
    for route, compiled in {"ONNX": imported, "mlx.nn": traced}.items():
        steps = compiled.plan(*arrays).steps
        taken = "" if target else measure.time_mlx(lambda run=compiled: run(*arrays))
        modelled = f"{1000 * sum(step.seconds for step in steps):.4g}"
        variants = Counter(step.variant for step in steps if step.op == "conv")
        rows.append([route, taken, modelled, sum(x.launches for x in steps), dict(variants)])
    measure.print_table([name, "ms", "modelled ms", "launches", "convolutions"], rows)
    print("Tracing takes {} s, and adds {} ms to a warm call.".format(*costs))
    if not target:
        quality = measure.psnr(traced(*arrays), measure.in_float32(model, inputs))
        if not quality >= precisions.LEAST_PSNR[str(workload.dtype).removeprefix("torch.")]:
            sys.exit(f"{name}: the port's output does not match PyTorch's in float32")
    weights = other_weights(model)
    update = seconds(lambda: result_or_plan(imported.update(weights, strict=False)))
    what = "plan" if target else "result"
    print(f"From the file to the first {what}, {first:.2f} s; from new weights, {update:.2f} s.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["vae-1024", "unet3d-128", "tower-4096"])
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--plans", choices=["metal", "cuda"], help="plan for it, and run nothing")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    for name in options.workloads:
        benchmark(name, options.small, options.plans)


if __name__ == "__main__":
    main()
