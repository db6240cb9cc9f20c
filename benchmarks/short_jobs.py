"""Times whole jobs that are too short to repay a plan, with and without `kiln.compile`.

    python -m benchmarks.short_jobs [--toys] [--cold] [--repeats N] [JOB ...]

Each run has a process of its own, and an empty cache of ours. The clock starts once the weights are
loaded. MLX's and the driver's caches are filled first, which leaves our overhead less to hide in.
With `--cold` those are empty too, as they are the first time that a machine runs the job.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import mlx.core as mx
from mlx import nn

import mlx_kiln as kiln
from benchmarks import measure
from mlx_kiln.cli.workloads import TOYS, WORKLOADS

SIZES, STEPS = 20, 28
OTHERS_CACHES = ["MLX_PTX_CACHE_DIR", "CUDA_CACHE_PATH"]


def loaded(name):
    module, x = (WORKLOADS | TOYS)[name].made()
    mx.eval(module.parameters(), x)
    return module, x


def tower(size):
    """A vision tower on pictures of 20 sizes, from a quarter of its workload's up."""
    module, x = loaded("tower-toy" if size == "toy" else "tower-4096")
    tokens = [x.shape[1] * (5 + 7 * n % SIZES) // 24 for n in range(SIZES)]

    def job(compile_):
        model = compile_(module)
        for count in tokens:
            mx.eval(result := model(x[:, :count]))
        return result

    return job


def sampler(size):
    """28 steps of a transformer, and then a decoder."""
    layers, noise = loaded("tower-toy" if size == "toy" else "tower-4096")
    decoder, latent = loaded("vae-toy" if size == "toy" else "vae-1024")
    head = nn.Linear(layers.layers[0].weight.shape[0], noise.shape[-1])
    head.set_dtype(noise.dtype)
    mx.eval(head.parameters())

    def job(compile_):
        step, x = compile_(lambda x, sigma: x - sigma * head(layers(x))), noise
        for number in range(STEPS):
            mx.eval(x := step(x, 0.1 / (1 + number)))
        picked = x.flatten()[: latent.size].reshape(latent.shape).astype(latent.dtype)
        return compile_(decoder)(picked)

    return job


JOBS = {"tower": tower, "sampler": sampler}


def seconds_of(name, size, is_compiled):
    mx.random.seed(0)
    job = JOBS[name](size)
    with measure.turn():
        start = time.perf_counter()
        mx.eval(job(kiln.compile if is_compiled else lambda function: function))
        return time.perf_counter() - start


def warm(name, size):
    mx.eval(JOBS[name](size)(lambda function: function))


def asking_seconds():
    """Only the compiled side asks MLX which GPU it has. On CUDA that starts NVIDIA's NVML."""
    mx.eval(mx.ones(2) + 1)
    start = time.perf_counter()
    mx.device_info()
    return time.perf_counter() - start


def in_a_new_process(empty_caches, function, *arguments):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ |= {name: str(Path(folder, name)) for name in empty_caches}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def row(name, size, repeats, is_cold):
    if not is_cold:
        in_a_new_process([], warm, name, size)
    caches = ["KILN_CACHE_DIR", *OTHERS_CACHES * is_cold]
    runs = [in_a_new_process(caches, seconds_of, name, size, x) for x in [False, True] * repeats]
    plain, ours = min(runs[::2]), min(runs[1::2])
    return (
        name,
        f"{plain:.3f}",
        f"{ours:.3f}",
        f"{ours / plain - 1:+.1%}",
        *(f"{x:.2f}" for x in runs),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--toys", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--cold", action="store_true", help="empty MLX's caches too, on CUDA")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    size = "toy" if options.toys else ""
    rows = (row(name, size, options.repeats, options.cold) for name in options.jobs)
    each = ["Plain", "Compiled"] * options.repeats
    measure.print_table(["Seconds", "Plain MLX, best", "Compiled, best", "Change", *each], rows)
    asking = in_a_new_process([], asking_seconds)
    print(f"Of each compiled run, the first `mx.device_info()` takes {asking:.3f} s.")


if __name__ == "__main__":
    main()
