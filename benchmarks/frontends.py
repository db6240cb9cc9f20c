"""Compiles each workload's mlx.nn port directly, beside its ONNX file; and replaces its weights.

    python -m benchmarks.frontends [--small] [--float32] [--plans TARGET] [WORKLOAD ...]

With --plans nothing runs: it compares the two plans for that target.
"""

import argparse
import statistics
import sys
import tempfile
import time
import timeit
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks import measure, precisions
from benchmarks.mlx_ports import PORTS
from benchmarks.workloads import WORKLOADS
from mlx_kiln.model.plans import Plans


def seconds(work):
    start = time.perf_counter()
    if isinstance(result := work(), mx.array):
        mx.eval(result)
    return time.perf_counter() - start


def host_costs(port, compiled, arrays):
    """Median milliseconds for MLX to build the graph, and for a warm call apart from its plan."""
    run, running = Plans.run, []

    def timed_run(*arguments):
        start = time.perf_counter()
        results = run(*arguments)
        running.append(time.perf_counter() - start)
        return results

    def warm_call():
        start = time.perf_counter()
        result = compiled(*arrays)
        taken = time.perf_counter() - start - running.pop()
        mx.eval(result)
        return taken

    with mock.patch.object(Plans, "run", timed_run):
        ours = statistics.median(warm_call() for _ in range(15))
    building = statistics.median(timeit.repeat(lambda: port(*arrays), number=1, repeat=50))
    return 1000 * building, 1000 * ours


def other_weights(model):
    random = np.random.default_rng(0)
    return {
        name: random.normal(w.ndim == 1, w[0].numel() ** -0.5, w.shape).astype(np.float16)
        for name, w in model.named_parameters()
    }


@torch.no_grad()
def benchmark(name, small, target, is_wide):
    workload = replace(WORKLOADS[name], dtype=torch.float32) if is_wide else WORKLOADS[name]
    model, inputs = workload.model(small), workload.inputs(small)
    arrays = [measure.to_mlx(x) for x in inputs.values()]

    def result_or_plan(compiled):
        return compiled.plan(*arrays) if target else compiled(*arrays)

    with tempfile.TemporaryDirectory() as folder:
        path = workload.export(model, Path(folder, "model.onnx"), small)
        first = seconds(lambda: result_or_plan(kiln.compile(path, target)))
        result_or_plan(imported := kiln.compile(path, target))
    # With an option set, the plan runs even where MLX would be faster.
    traced = kiln.compile(port := PORTS[workload.build](model), target, progress=lambda *_: None)
    rows = []
    for route, compiled in {"ONNX": imported, "mlx.nn": traced}.items():
        steps = compiled.plan(*arrays).steps
        taken = "" if target else measure.time_mlx(lambda run=compiled: run(*arrays))
        modelled = f"{1000 * sum(step.seconds for step in steps):.4g}"
        variants = Counter(step.variant for step in steps if step.op == "conv")
        rows.append([route, taken, modelled, sum(x.launches for x in steps), dict(variants)])
    if mx.default_device() == mx.gpu and not (target or is_wide):  # it would turn TF32 on
        outer = mx.compile(traced)
        rows.append(["mlx.nn, in mx.compile", measure.time_mlx(lambda: outer(*arrays)), "", "", ""])
    measure.print_table([name, "ms", "modelled ms", "launches", "convolutions"], rows)
    if not target:
        building, ours = host_costs(port, traced, arrays)
        print(f"MLX builds the graph in {building:.2f} ms; a warm call takes the host {ours:.2f}.")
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
    parser.add_argument("--float32", action="store_true", help="and not half precision")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    for name in options.workloads:
        benchmark(name, options.small, options.plans, options.float32)


if __name__ == "__main__":
    main()
