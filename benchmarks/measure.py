"""Timing, memory and error measures that every benchmark shares."""

import contextlib
import copy
import fcntl
import gc
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"


@dataclass(frozen=True)
class Timing:
    """Milliseconds of wall time for one synchronised call, and the framework's peak memory."""

    median: float
    low: float
    high: float
    peak_bytes: int

    def __str__(self):
        return f"{self.median:.3g} ({self.low:.3g} to {self.high:.3g})"


@contextlib.contextmanager
def turn():
    """Wait until no other benchmark is being timed, so that several can compile side by side."""
    with Path(tempfile.gettempdir(), "kiln-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@turn()
def _time(call, repeats, warm_ups=2):
    for _ in range(warm_ups):
        call()
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        samples.append(1000 * (time.perf_counter() - start))
    return statistics.median(samples), min(samples), max(samples)


def time_mlx(function, repeats=12, in_a_row=1):
    """With `in_a_row`, that many calls share one wait, which hides the cost of waiting."""

    def call():
        for _ in range(in_a_row - 1):
            mx.async_eval(function())
        mx.eval(function())

    gc.collect()
    mx.synchronize()
    mx.clear_cache()  # cached buffers that were read back may be in slower, managed memory
    call()
    mx.synchronize()
    mx.reset_peak_memory()
    return Timing(*(ms / in_a_row for ms in _time(call, repeats)), mx.get_peak_memory())


@torch.no_grad()
def time_torch(function, repeats=12, in_a_row=1, warm_ups=2):
    def call():
        for _ in range(in_a_row):
            function()
        getattr(torch, TORCH_DEVICE).synchronize()

    call()
    if TORCH_DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = _time(call, repeats, warm_ups)
    peak = torch.cuda.max_memory_allocated() if TORCH_DEVICE == "cuda" else 0
    return Timing(*(ms / in_a_row for ms in times), peak)


def to_mlx(tensor):
    """A PyTorch tensor as an MLX array of the same type, in the device's own memory."""
    dtype = getattr(mx, str(tensor.dtype).removeprefix("torch."))
    values = tensor.detach().cpu()
    array = mx.array((values.float() if values.is_floating_point() else values).numpy())
    resident = mx.pad(array.astype(dtype).flatten(), (0, 0)).reshape(array.shape)
    mx.eval(resident)
    return resident


def to_numpy(values):
    if isinstance(values, mx.array):
        return np.array(values.astype(mx.float32))
    return values.detach().float().cpu().numpy() if isinstance(values, torch.Tensor) else values


@torch.no_grad()
def in_float32(model, inputs):
    """A PyTorch model's output, with no half values and no TF32."""
    wide = (x.float() if x.is_floating_point() else x for x in inputs.values())
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return to_numpy(copy.deepcopy(model).float()(*wide))


def psnr(result, reference):
    """In decibels, with the reference's range as the peak."""
    result, reference = to_numpy(result), to_numpy(reference)
    error = np.sqrt(np.mean(np.square(result - reference), dtype=np.float64))
    return float(20 * np.log10(np.ptp(reference) / max(error, 1e-30)))


def gib(count):
    return f"{count / 2**30:.2f}"


def print_table(columns, rows):
    """Each row as it comes, so that a run which is cut short keeps those that it has."""
    for cells in chain((columns, ["---"] * len(columns)), rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print(flush=True)


def describe_machine():
    name = mx.device_info().get("device_name", "CPU")
    return f"{name}, MLX {mx.__version__}, PyTorch {torch.__version__}"
