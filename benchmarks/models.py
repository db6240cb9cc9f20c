"""Times whole models beside PyTorch eager, torch.compile and an mlx.nn port under mx.compile.

    python -m benchmarks.models [--precision P] [--quick] [--small] [WORKLOAD ...]

Each workload has a process of its own. They export and run torch.compile side by side, and then
take turns to have the machine to themselves.
"""

import argparse
import copy
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

import mlx_kiln as kiln
from benchmarks import measure, precisions
from benchmarks.mlx_ports import PORTS
from benchmarks.workloads import WORKLOADS

CACHE_VARIABLES = ("KILN_CACHE_DIR", "MLX_PTX_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPYCACHEPREFIX")


def channels_last(model, inputs):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs["x"].ndim)
    if layout is None:
        return model, list(inputs.values())
    moved = {**inputs, "x": inputs["x"].contiguous(memory_format=layout)}
    return copy.deepcopy(model).to(memory_format=layout), list(moved.values())


def first_results(path, inputs):
    """Seconds for each phase of a new process's first result: caches empty, and then filled."""
    np.savez(path.with_suffix(".npz"), **{name: measure.to_numpy(x) for name, x in inputs.items()})
    caches = {name: str(path.parent / name) for name in CACHE_VARIABLES}
    environment = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}  # containers often set it
    command = [sys.executable, "-m", "benchmarks.first_result", path, path.with_suffix(".npz")]
    return [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]


def floor_ms(plan, dtype, small):
    """Each step of the plan at this machine's rate of multiplying or of copying, the slower."""
    side = 256 if small else 8192
    matrix = measure.to_mlx(torch.randn(side, side, dtype=dtype))
    product = measure.time_mlx(lambda: matrix @ matrix, in_a_row=4).median / (2 * side**3)
    copy = measure.time_mlx(lambda: -matrix, in_a_row=20).median / (2 * matrix.nbytes)
    floor = sum(max(step.flops * product, step.bytes_moved * copy) for step in plan.steps)
    return floor, f"{1e-9 / product:.3g} TFLOP/s and {1e-9 / copy:.3g} TB/s"


@torch.no_grad()
def benchmark(name, precision, small, everyone_ready, turn):
    workload = WORKLOADS[name]
    precision = precision or str(workload.dtype).removeprefix("torch.")
    if precision != "mixed":  # for which the file and the peers stay in half
        workload = replace(workload, dtype=getattr(torch, precision))
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    with tempfile.TemporaryDirectory() as folder:
        try:
            model, inputs = workload.model(small), workload.inputs(small)
            path = workload.export(model, Path(folder, "model.onnx"), small)
            moved, moved_inputs = channels_last(model, inputs)
            compiled, start = torch.compile(moved, disable=small), time.perf_counter()
            compiled(*moved_inputs)
            compile_seconds = time.perf_counter() - start
            torch.cuda.empty_cache()
        finally:
            everyone_ready.wait()
        with turn:
            peers = {
                "PyTorch eager": (lambda: model(*inputs.values()), ""),
                "torch.compile": (lambda: compiled(*moved_inputs), f"{compile_seconds:.0f}"),
            }
            compare(name, workload, precision, (model, inputs, path), peers, small)


def time_port(workload, model, arrays, repeats):
    port = mx.compile(PORTS[workload.build](model))
    return measure.time_mlx(lambda: port(*arrays), repeats), measure.to_numpy(port(*arrays)), ""


def compare(name, workload, precision, subject, torch_peers, small):
    (model, inputs, path), repeats = subject, 1 if small else 12
    reference = measure.in_float32(model, inputs)
    results = {}
    for peer, (call, first) in torch_peers.items():
        results[peer] = (measure.time_torch(call, repeats), call(), first)
    torch.cuda.empty_cache()

    arrays = [measure.to_mlx(x) for x in inputs.values()]
    if not (precision == "float32" and mx.cuda.is_available()):  # where cuDNN's FFT crashes it
        results["mx.compile"] = time_port(workload, model, arrays, repeats)
    ours = kiln.compile(path, precision="mixed" if precision == "mixed" else "source")
    timing = measure.time_mlx(lambda: ours(*arrays), repeats)
    cold, warm = first_results(path, inputs)
    first = f"{sum(cold.values()):.1f}; {sum(warm.values()):.1f} cached"
    results["mlx-kiln"] = (timing, ours(*arrays), first)

    quality = {peer: measure.psnr(output, reference) for peer, (_, output, _) in results.items()}
    plan = ours.plan({key: x.shape for key, x in inputs.items()})
    floor, ceilings = floor_ms(plan, workload.dtype, small)
    mx.clear_cache()
    print(f"{name}: {timing.median / floor:.2f}x its floor of {floor:.3g} ms, at {ceilings}")
    print(f"The cost model gives {1000 * sum(step.seconds for step in plan.steps):.3g} ms.\n")
    measure.print_table(
        [name, "ms", "over mlx-kiln", "peak GiB", "PSNR, dB", "first result, s"],
        [
            [
                peer,
                taken,
                f"{taken.median / timing.median:.2f}x",
                measure.gib(taken.peak_bytes),
                f"{quality[peer]:.1f}",
                first,
            ]
            for peer, (taken, _, first) in results.items()
        ],
    )
    measure.print_table(
        ["first result, s", "caches empty", "cached"],
        [[phase, f"{cold[phase]:.2f}", f"{warm[phase]:.2f}"] for phase in cold],
    )
    if not quality["mlx-kiln"] >= precisions.LEAST_PSNR[precision]:
        sys.exit(f"{name}: the output does not match PyTorch's in float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--precision", choices=precisions.LEAST_PSNR, help="default: half")
    parser.add_argument("--quick", action="store_true", help="every precision, with no peers")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    if options.quick:
        chosen = [options.precision] if options.precision else list(precisions.LEAST_PSNR)
        wrong = [x for x in options.workloads if not precisions.is_right(x, chosen, options.small)]
        sys.exit(f"the output does not match PyTorch's: {', '.join(wrong)}" if wrong else 0)
    spawn = multiprocessing.get_context("spawn")
    shared = (options.precision, options.small, spawn.Barrier(len(options.workloads)), spawn.Lock())
    workers = [spawn.Process(target=benchmark, args=(name, *shared)) for name in options.workloads]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
