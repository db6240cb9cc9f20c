"""A cost model of our plans and of stock MLX's on Apple GPUs. It measures nothing.

    python -m benchmarks.metal_model [WORKLOAD ...]

A launch takes a fixed time, and then its multiplies or its bytes at the chip's rate, whichever is
longer. Where the two sides differ, the assumption favours stock MLX: its products reach 80% of the
chip's peak and ours 60%; every elementwise chain is fused, as under mx.compile; and its 3-D
convolutions are padded in depth by hand, so that they reach Winograd.
"""

import math
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import mlx_kiln as kiln
from benchmarks.measure import gib, print_table
from benchmarks.workloads import WORKLOADS
from mlx_kiln.codegen.tiles import simdgroup_tile
from mlx_kiln.ir import Kind, kind_of
from mlx_kiln.ir.ops.attention import score_bytes
from mlx_kiln.ir.ops.fused import anchor_of
from mlx_kiln.ir.ops.linear import multiplies, reaches_winograd
from mlx_kiln.runtime.plan import bytes_moved, flops

CHIPS = {"M1": (2.6e12, 68e9), "M4 Max": (17e12, 546e9)}
"""FLOP/s and bytes/s."""
LAUNCH_SECONDS = 10e-6
WINOGRAD_SAVING, WINOGRAD_GROWTH = 36 * 9 / 64, 64 / 36
WINOGRAD_CHANNELS = 256
AS_WRITTEN = {"kernels": "stock", "disable": ("select_conv", "select_attention", "merge_products")}


@dataclass(frozen=True)
class Launch:
    bytes: float
    multiplies: float = 0
    efficiency: float = 0.8

    def seconds(self, flop_rate, byte_rate):
        arithmetic = 2 * self.multiplies / (self.efficiency * flop_rate)
        return LAUNCH_SECONDS + max(arithmetic, self.bytes / byte_rate)


def winograd(conv):
    """For each depth tap: a padded copy, two transforms and a batched product; then the sum."""
    x, weight = conv.inputs
    taps = weight.shape[1] if conv.rank == 5 else 1
    x_bytes, y_bytes = x.type.nbytes, conv.type.nbytes
    tiled = math.prod(-(-size // 6) * 6 / size for size in conv.shape[-3:-1])
    each = [
        Launch(2 * x_bytes),
        Launch((1 + WINOGRAD_GROWTH) * x_bytes),
        Launch(
            WINOGRAD_GROWTH * (x_bytes + y_bytes), tiled * multiplies(conv) / taps / WINOGRAD_SAVING
        ),
        Launch((1 + WINOGRAD_GROWTH) * y_bytes),
    ]
    depth_padding = [Launch(2 * x_bytes)] if conv.rank == 5 and conv.attrs["low"][0] else []
    return depth_padding + each * taps + [Launch(3 * y_bytes)] * (taps - 1)


def stock_launches(node, graph, settings):
    def is_chained(x):
        users = graph.users.get(x, ())
        fusable = kind_of(x) is Kind.ELEMENTWISE and len(users) == 1
        return fusable and kind_of(users[0]) is Kind.ELEMENTWISE

    is_wide = node.op == "conv" and node.shape[-1] + node.inputs[0].shape[-1] >= WINOGRAD_CHANNELS
    if is_wide and reaches_winograd(node, settings):
        return winograd(node)
    if node.op == "group_norm":  # a transposing copy, a layer norm and a copy back
        return [Launch(2 * node.type.nbytes)] * 3
    if node.op == "attention" and node.shape[3] not in settings.machine.attention_heads:
        product = Launch(score_bytes(node), flops(node) / 4)
        return [product, Launch(2 * score_bytes(node)), product]
    stored = (x.type.nbytes for x in (node, *node.inputs) if not is_chained(x))
    moved = sum(stored) if kind_of(node) is Kind.ELEMENTWISE else bytes_moved(node)
    return [Launch(moved, flops(node) / 2)] if moved > node.type.nbytes / 100 else []


def generated_multiplies(step):
    conv = anchor_of(step.node.attrs["body"]) if step.node.op == "fused" else None
    if conv is None or conv.op != "conv":
        return 0
    columns = simdgroup_tile(conv.shape[-1]).columns
    return multiplies(conv) * -(-conv.shape[-1] // columns) * columns / conv.shape[-1]


def row(name, label, model, shapes):
    plan = model.plan(shapes)
    _, compiled = model._first_stage(tuple(shapes.values()))
    launches, views = [], compiled.memory.views
    for step in compiled.program.steps:
        for work in (work for work in step.work if work.inputs and work not in views):
            if work.op == "launch":
                launches.append(Launch(bytes_moved(work), generated_multiplies(step), 0.6))
            else:
                same = step.node if step.work == (work,) else work
                launches += stock_launches(same, compiled.graph, compiled.settings)
    return [
        name,
        label,
        f"{sum(launch.multiplies for launch in launches) / 1e12:.2f}",
        gib(sum(launch.bytes for launch in launches)),
        len(launches),
        gib(plan.peak_bytes),
        *(f"{sum(launch.seconds(*chip) for launch in launches):.2f}" for chip in CHIPS.values()),
    ]


def rows(name):
    workload = replace(WORKLOADS[name], dtype=torch.float32)  # a CPU is slow to trace in half
    shapes = {key: tuple(x.shape) for key, x in workload.inputs().items()}
    with tempfile.TemporaryDirectory() as folder:
        graph = kiln.load(workload.export(workload.model(), Path(folder, "model.onnx")))
    for label, options in (("mlx-kiln", {}), ("stock MLX", AS_WRITTEN)):
        yield row(name, label, kiln.compile(graph, "metal", "float16", **options), shapes)


if __name__ == "__main__":
    columns = ["Workload", "Plan", "Multiplies, 10^12", "GiB moved", "Launches", "Peak GiB"]
    names = sys.argv[1:] or ["vae-1024", "unet3d-128"]
    print_table([*columns, *(f"{chip}, s" for chip in CHIPS)], [r for n in names for r in rows(n)])
