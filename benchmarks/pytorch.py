"""Compiles PyTorch modules directly, beside their ONNX files.

    python -m benchmarks.pytorch [--small] [--plans TARGET] [MODEL ...]

It times a workload on this device's tensors, and its first result beside Inductor's. Each first
result has a new process and empty caches. With --plans nothing runs: it compares the two plans of
every workload and zoo model.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import mlx_kiln as kiln
from benchmarks import measure, precisions, zoo_models
from benchmarks.workloads import WORKLOADS
from mlx_kiln.torch_backend import backend

PLANNED = ["vae-1024", "unet3d-128", "tower-4096", *zoo_models.MODELS]
CACHES = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MLX_PTX_CACHE_DIR")


def built(name, small):
    """The module, its inputs, and a function that exports it to a path."""
    if name in WORKLOADS:
        model = (workload := WORKLOADS[name]).model(small)
        return model, workload.inputs(small), partial(workload.export, model, small=small)
    model, inputs = zoo_models.built(name, measure.TORCH_DEVICE, torch.float16, small)
    return model, inputs, partial(zoo_models.export, name, model, inputs)


def plans(name, small, target):
    """From the ONNX file and from the module, and the ops that the module leaves to PyTorch."""
    model, inputs, export = built(name, small)
    with tempfile.TemporaryDirectory() as folder:
        path = export(Path(folder, "model.onnx"))
        imported = kiln.compile(path, target).plan(*inputs.values())
    compiled = kiln.compile(model, target)
    return imported, compiled.plan(*inputs.values()), compiled.left_to_pytorch


def compared_plans(name, small, target):
    *both, left = plans(name, small, target)
    onnx, module = (1000 * sum(step.seconds for step in plan.steps) for plan in both)
    launches = (sum(step.launches for step in plan.steps) for plan in both)
    return [
        name,
        f"{onnx:.4g}",
        f"{module:.4g}",
        f"{module / onnx:.3f}",
        *launches,
        ", ".join(left) or "none",
    ]


@torch.no_grad()
def first_result(name, small, is_ours):
    """Seconds from `torch.compile`."""
    model, inputs, _ = built(name, small)
    start = time.perf_counter()
    torch.compile(model, backend=backend if is_ours else "inductor")(*inputs.values()).cpu()
    return time.perf_counter() - start


def in_a_new_process(function, *arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, {x: f"{folder}/{x}" for x in CACHES}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()


@torch.no_grad()
def warm_calls(name, small):
    model, inputs, export = built(name, small)
    arrays = [measure.to_mlx(x) for x in inputs.values()]
    with tempfile.TemporaryDirectory() as folder:
        imported = kiln.compile(export(Path(folder, "model.onnx")))
        yield "The ONNX file, on MLX arrays, ms", measure.time_mlx(lambda: imported(*arrays))
    reference = measure.in_float32(model, inputs)
    least = precisions.LEAST_PSNR[str(WORKLOADS[name].dtype).removeprefix("torch.")]
    routes = {
        "torch.compile": torch.compile(model, backend=backend),
        "kiln.compile": kiln.compile(model),
    }
    for route, compiled in routes.items():
        call = partial(compiled, *inputs.values())
        if not measure.psnr(call(), reference) >= least:
            sys.exit(f"{name}: the result of {route} does not match PyTorch's in float32")
        yield f"`{route}`, on tensors, ms", measure.time_torch(call)


def timings(name, small):
    yield from warm_calls(name, small)
    for who, is_ours in (("Our", True), ("Inductor's", False)):
        seconds = in_a_new_process(first_result, name, small, is_ours)
        yield f"{who} first result, s", f"{seconds:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--plans", choices=["metal", "cuda"], help="plan for it, and run nothing")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    if options.plans:
        columns = [
            "Model",
            "ONNX, ms",
            "Module, ms",
            "Ratio",
            "ONNX's launches",
            "The module's",
            "Left to PyTorch",
        ]
        rows = (compared_plans(x, options.small, options.plans) for x in options.models or PLANNED)
        measure.print_table(columns, rows)
    else:
        for name in options.models or ["vae-1024"]:
            measure.print_table([name, ""], timings(name, options.small))


if __name__ == "__main__":
    main()
