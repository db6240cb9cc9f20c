"""Peak memory while a model with external weights is loaded, compiled and run once.

python -m benchmarks.loading [--gigabytes 2.5]
"""

from __future__ import annotations

import math
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import onnx
import typer
from onnx import TensorProto, helper

import mlx_kiln as kiln

WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH
TARGET = 1.5


def write_model(folder: Path, layers: int) -> np.ndarray:
    """A stack of linear layers, written one at a time. Returns its output for an input of ones."""
    rng, state = np.random.default_rng(0), np.ones((1, WIDTH), np.float32)
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=(WIDTH, WIDTH))
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(file.tell()))
            values = rng.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
            values.tofile(file)
            state = state @ values.T
            weights.append(weight)
            operands = [f"x{index}", weight.name]
            nodes.append(helper.make_node("Gemm", operands, [f"x{index + 1}"], transB=1))
    x, y = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, state.shape) for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    return state


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main(gigabytes: float = 2.5) -> None:
    layers = math.ceil(gigabytes * 1e9 / LAYER_BYTES)
    size = layers * LAYER_BYTES

    def report(stage: str) -> None:
        elapsed, peak = time.perf_counter() - start, peak_bytes()
        print(
            f"{stage:8} {elapsed:5.1f} s   peak {peak / 1e9:.2f} GB   {peak / size:.2f}x the model"
        )

    with tempfile.TemporaryDirectory() as folder:
        with multiprocessing.get_context("spawn").Pool(1) as writer:  # its memory is not counted
            expected = writer.apply(write_model, (Path(folder), layers))
        print(f"{size / 1e9:.2f} GB of weights; the target is a peak of {TARGET}x")
        start = time.perf_counter()
        model = kiln.compile(Path(folder) / "model.onnx")
        model.plan()
        report("planned")
        result = model(np.ones((1, WIDTH), np.float32))
        mx.eval(result)
        report("ran")
    error = np.abs(np.array(result) - expected).max() / np.abs(expected).max()
    print(f"error against NumPy: {error:.1e}")
    if peak_bytes() > TARGET * size or not error < 1e-2:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
