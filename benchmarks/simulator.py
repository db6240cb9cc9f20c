"""How fast the host target runs a wide convolution, with every check on.

    python -m benchmarks.simulator

Times are CPU time, so other work on the machine matters less. Exits 1 below the target.
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable

import mlx.core as mx
import numpy as np
import onnx
import onnx.parser

import mlx_kiln as kiln

CHANNELS, SIDE = 256, 64
GFLOP = 2 * SIDE**2 * CHANNELS**2 * 3**2 / 1e9
TARGET_GFLOPS = 5
RUNS = 9


def convolution(weight: np.ndarray) -> onnx.ModelProto:
    tensor = f"float[1, {CHANNELS}, {SIDE}, {SIDE}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        wide ({tensor} x) => ({tensor} y) {{ y = Conv <pads = [1, 1, 1, 1]> (x, weight) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    return model


def reference(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    padded = np.pad(x[0].astype(np.float64), ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.einsum("chwij,ocij->ohw", windows, weight, optimize=True)[None]


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of this process and of the compilers that it starts."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def main() -> int:
    random = np.random.default_rng(0)
    weight = random.standard_normal((CHANNELS, CHANNELS, 3, 3), np.float32)
    image = random.standard_normal((1, CHANNELS, SIDE, SIDE), np.float32)
    model = kiln.compile(convolution(weight), target="host", kernels="generated")
    x = mx.array(image)

    first = cpu_seconds(lambda: mx.eval(model(x)))
    rates = [GFLOP / cpu_seconds(lambda: mx.eval(model(x))) for _ in range(RUNS)]
    median = statistics.median(rates)

    expected = reference(image, weight)
    error = np.abs(np.array(model(x)) - expected).max() / np.abs(expected).max()
    print(f"3x3 convolution, {CHANNELS} to {CHANNELS} channels at {SIDE}x{SIDE}: {GFLOP:.2f} GFLOP")
    print(f"first call   {first:.2f} s (builds from a cold cache, and runs in both thread orders)")
    spread = f"{min(rates):.1f} to {max(rates):.1f}"
    print(f"later calls  {median:.1f} GFLOP/s (median of {RUNS}; {spread})")
    print(f"error        {error:.1e} of the largest value, against float64")
    return int(median < TARGET_GFLOPS or not error < 1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["KILN_CACHE_DIR"] = cold_cache
        sys.exit(main())
