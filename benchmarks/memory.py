"""Predicted and measured peak memory, and time, under each memory limit.

    python -m benchmarks.memory [--small] [WORKLOAD ...]

Every result is compared with that of the first limit in its table.
"""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.workloads import WORKLOADS

CASES = {
    "vae-1024": ("vae-1024", 1, (None, "3GiB", "1.5GiB", "1GiB", "0.6GiB")),
    "vae-4096": ("vae-1024", 4, ("20GiB", "12GiB")),
    "unet3d-128": ("unet3d-128", 1, (None, "2GiB")),
}
"""The workload, how many times larger each side of its input is, and the limits."""
LEAST_PSNR = 50
LEAST_SHARE_OF_PREDICTION = 0.8


def run(graph, inputs, limit, repeats):
    """The peak counts the inputs and the weights, and nothing that was there before."""
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    arrays = {name: measure.to_mlx(x) for name, x in inputs.items()}
    model = kiln.compile(graph, memory_limit=limit)
    plan = model.plan({name: x.shape for name, x in arrays.items()})
    timing = measure.time_mlx(lambda: model(**arrays), repeats)
    return plan, timing, timing.peak_bytes - before, measure.to_numpy(model(**arrays))


def benchmark(name, graph, small):
    workload, scale, limits = CASES[name]
    inputs = WORKLOADS[workload].inputs(small)
    sizes = [scale * size for size in inputs["x"].shape[2:]]
    inputs["x"] = torch.randn(*inputs["x"].shape[:2], *sizes, dtype=inputs["x"].dtype)
    if small:
        plan = kiln.compile(graph).plan({key: x.shape for key, x in inputs.items()})
        limits = (None, plan.peak_bytes - (plan.peak_bytes - plan.weight_bytes) // 8)
    rows, faults, first = [], [], None
    for limit in limits:
        plan, timing, peak, output = run(graph, inputs, limit, 1 if small or scale > 1 else 12)
        first = first or (timing, output)
        quality = measure.psnr(output, first[1])
        rows.append(
            [
                limit or "none",
                f"{plan.peak_bytes / 2**20:.0f}",
                f"{peak / 2**20:.0f}",
                f"{peak / plan.peak_bytes:.2f}",
                timing,
                f"{timing.median / first[0].median:.2f}x",
                sum(step.launches for step in plan.steps),
                f"{quality:.1f}" if quality < 200 else "identical",
            ]
        )
        if not quality >= LEAST_PSNR:
            faults.append(f"{name} under {limit}: the output differs")
        if not (0 if small else LEAST_SHARE_OF_PREDICTION) <= peak / plan.peak_bytes <= 1:
            faults.append(f"{name} under {limit}: the peak is not the one predicted")
    columns = ["predicted MiB", "measured MiB", "ratio", "ms", "slowdown", "launches", "PSNR, dB"]
    measure.print_table([f"{name}, limit", *columns], rows)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["vae-1024", "vae-4096"], metavar="WORKLOAD")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    graphs, faults = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            key = CASES[name][0]
            if key not in graphs:
                workload, path = WORKLOADS[key], Path(folder, f"{key}.onnx")
                graphs[key] = kiln.load(
                    workload.export(workload.model(options.small), path, options.small)
                )
            faults += benchmark(name, graphs[key], options.small)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
