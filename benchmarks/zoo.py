"""Times ten models that the compiler was not designed around beside torch.compile, in float16.

    python -m benchmarks.zoo [--quick] [--no-peers] [--threshold NAME=VALUE] [MODEL ...]

Each model has a process of its own. They export and compile side by side, and then take turns to
have the machine to themselves, since a busy host slows torch.compile's launches.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import tee
from pathlib import Path

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.zoo_models import MODELS, built, export

MODES = ("default", "reduce-overhead")
LEAST_PSNR, PSNR_MARGIN = 50, 6
"""A result is right above the first, or within the second of what PyTorch reaches in half."""
PEAK_FACTOR, PEAK_SLACK = 1.25, 128 * 2**20
COLUMNS = [
    "Model",
    "mlx-kiln, ms",
    "Modelled",
    "Launches",
    "torch.compile, ms",
    "Its mode",
    "Ratio",
]
COLUMNS += [
    "Peak GiB",
    "torch.compile's",
    "PSNR, dB",
    "PyTorch's",
    "First call, s",
    "torch.compile's",
]


@dataclass(frozen=True)
class Run:
    timing: measure.Timing
    first_seconds: float


@dataclass(frozen=True)
class Result:
    name: str
    ours: Run
    peers: dict[str, Run]
    modelled_ms: float
    launches: int
    psnr: float
    eager_psnr: float

    @property
    def is_right(self):
        return self.psnr >= min(LEAST_PSNR, self.eager_psnr - PSNR_MARGIN)

    @property
    def best_mode(self):
        return min(self.peers, key=lambda mode: self.peers[mode].timing.median)

    @property
    def ratio(self):
        return self.peers[self.best_mode].timing.median / self.ours.timing.median

    @property
    def peer_peak(self):
        """The default mode's. PyTorch does not count what a CUDA graph's own pool holds."""
        return self.peers["default"].timing.peak_bytes

    @property
    def is_lean(self):
        allowed = max(PEAK_FACTOR * self.peer_peak, self.peer_peak + PEAK_SLACK)
        return self.ours.timing.peak_bytes <= allowed

    def row(self):
        ms = mode = ratio = peak = first = ""
        if self.peers:
            mode, ratio, peak = self.best_mode, f"{self.ratio:.2f}x", measure.gib(self.peer_peak)
            ms, first = self.peers[mode].timing, f"{self.peers['default'].first_seconds:.1f}"
        speed = [self.ours.timing, f"{self.modelled_ms:.3g}", self.launches, ms, mode, ratio]
        peaks = [measure.gib(self.ours.timing.peak_bytes), peak]
        quality = [f"{self.psnr:.1f}", f"{self.eager_psnr:.1f}"]
        return [self.name, *speed, *peaks, *quality, f"{self.ours.first_seconds:.1f}", first]


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def channels_last(model, inputs):
    """A copy of the model and its inputs, in the layout in which torch.compile is fastest."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}

    def moved(x):
        return x.contiguous(memory_format=layouts[x.ndim]) if x.ndim in layouts else x

    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = moved(weight.data)
    return model, [*map(moved, inputs.values())]


class Subject:
    """One model, exported and compiled, with all that is needed to time it."""

    def __init__(self, name, options, folder):
        self.name, self.repeats = name, 1 if options.quick else 12
        model, inputs = built(name, measure.TORCH_DEVICE, torch.float16, options.quick)
        path = export(name, model, inputs, Path(folder, f"{name}.onnx"))
        self.expected = measure.in_float32(model, inputs)
        self.eager_psnr = measure.psnr(model(*inputs.values()), self.expected)
        self.arrays = [measure.to_mlx(x) for x in inputs.values()]
        self.first = {"ours": seconds_of(partial(self._compile, path, dict(options.threshold)))}
        model, inputs = channels_last(model, inputs)  # and only this copy counts in the peak
        self.peers = {}
        for mode in () if options.no_peers else MODES:
            compiled = torch.compile(model, mode=mode, disable=options.quick)
            self.peers[mode] = partial(compiled, *inputs)
            self.first[mode] = seconds_of(self.peers[mode])
        torch.cuda.empty_cache()
        mx.clear_cache()

    def _compile(self, path, thresholds):
        self.ours = kiln.compile(path, thresholds=thresholds)
        mx.eval(self.ours(*self.arrays))

    def timed(self):
        peers = {
            mode: Run(measure.time_torch(call, self.repeats), self.first[mode])
            for mode, call in self.peers.items()
        }
        ours = partial(self.ours, *self.arrays)
        run = Run(measure.time_mlx(ours, self.repeats), self.first["ours"])
        steps, psnr = self.ours.plan().steps, measure.psnr(ours(), self.expected)
        modelled, launches = 1000 * sum(x.seconds for x in steps), sum(x.launches for x in steps)
        mx.clear_cache()
        return Result(self.name, run, peers, modelled, launches, psnr, self.eager_psnr)


SUBJECTS = {}
"""In each worker, its one model."""


@torch.no_grad()
def prepare(name, options, folder):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    SUBJECTS[name] = Subject(name, options, folder)


@torch.no_grad()
def timed(name):
    return SUBJECTS[name].timed()


def side_by_side(names, options):
    """The results of those that ran. A failure or a crash is printed, and spares the others."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        prepared = {name: workers[name].submit(prepare, name, options, folder) for name in names}
        wait(prepared.values())
        for name, worker in workers.items():
            outcome = prepared[name] if prepared[name].exception() else worker.submit(timed, name)
            if error := outcome.exception():
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
            else:
                yield outcome.result()


def summary(results):
    slowest = min(results, key=lambda result: result.ratio)
    mean = statistics.geometric_mean(result.ratio for result in results)
    heavy = [result.name for result in results if not result.is_lean]
    return [
        ["Geometric mean", f"{mean:.2f}x", "1.45x"],
        ["The slowest", f"{slowest.ratio:.2f}x, {slowest.name}", "1.0x"],
        [f"Peaks over {PEAK_FACTOR}x and 128 MiB more", ", ".join(heavy) or "None", "None"],
    ]


def threshold(text):
    name, value = text.split("=")
    return name, int(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--quick", action="store_true", help="toy sizes, and peers not compiled")
    parser.add_argument("--no-peers", action="store_true", help="leave torch.compile out")
    parser.add_argument("--threshold", type=threshold, action="append", default=[])
    parser.add_argument("--at-once", type=int, help="how many processes; default: one a model")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    names, count = options.models, options.at_once or (2 if options.quick else len(options.models))
    groups = (names[start : start + count] for start in range(0, len(names), count))
    printed, kept = tee(result for group in groups for result in side_by_side(group, options))
    measure.print_table(COLUMNS, (result.row() for result in printed))
    results = list(kept)
    counted = [result for result in results if result.name in MODELS]
    if counted and not options.no_peers and not options.quick:
        measure.print_table(["Against torch.compile", "Measured", "Target"], summary(counted))
    right = {result.name for result in results if result.is_right}
    if wrong := [name for name in names if name not in right]:
        sys.exit(f"no output that matches PyTorch's in float32: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
