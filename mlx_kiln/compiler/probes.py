"""The small programs that are timed to learn a GPU's rates, and how one is timed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.codegen.work import Unit
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.ir import Builder, Constant, DType, Graph, Node, Shape, TensorType
from mlx_kiln.ir.graph import constant_node, input_node
from mlx_kiln.ir.interpret import evaluate, stock_function
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Executor

MOST_BYTES = 2**30
"""A bound on what timing takes."""
_OPERAND_BYTES, _COPIED_BYTES = 64 * 2**20, 96 * 2**20
"""The second is more than a GPU's caches hold."""
_PROBE_SECONDS, _WARMING_SECONDS = 0.002, 0.1
_IN_A_ROW, _ROUNDS, _WAITS = 4, 7, 20
_LAUNCHES, _SIDE = 48, 32


def _noise(type_: TensorType, deviation: float = 1) -> mx.array:
    """Draw noise, leaving the caller's random state alone. Zeros would multiply faster."""
    row = deviation * mx.random.normal(type_.shape[1:], key=mx.random.key(0))
    return mx.contiguous(mx.broadcast_to(row.astype(type_.dtype.mlx), type_.shape))


def _weight(dtype: DType, shape: Shape) -> Node:
    values = _noise(TensorType(dtype, shape), math.prod(shape[1:]) ** -0.5)
    return constant_node(Constant.borrowed(values, "probe"))


def _convolved(x: Node, weight: Node) -> Node:
    window = dict.fromkeys(WINDOW_ATTRS, (1, 1))
    groups = x.shape[-1] // weight.shape[-1]
    return Builder().emit("conv", x, weight, **window, groups=groups, dtype=x.dtype)


def _program(device: Device, x: Node, y: Node, variant: str) -> Program:
    device = device.with_settings(kernels="stock" if variant == "stock" else "generated")
    chooser = Chooser(device, pinned={"conv": variant})
    return emit(scheduled(chooser.steps(Graph((x,), (y,))), device))


def launches(device: Device) -> Program:
    """Return a chain of kernels that have next to no work."""
    x = y = input_node("x", TensorType(DType.f16, (1, 4, 4, 8)))
    weight = _weight(DType.f16, (8, 3, 3, 1))
    for _ in range(_LAUNCHES):
        y = _convolved(y, weight)
    return _program(device, x, y, "direct")


def one_pass(device: Device, variant: str) -> Program:
    """Return the addition of a bias, which is as fast as memory."""
    x = input_node("x", TensorType(DType.f16, (_COPIED_BYTES // 512, 256)))
    y = Builder().emit("add", x, _weight(DType.f16, (1, 256)))
    return _program(device, x, y if variant == "stock" else Builder().emit("abs", y), variant)


class Product(NamedTuple):
    """A layer that is bound by one unit's multiplies."""

    unit: Unit
    variant: str
    dtype: DType
    weight: Shape
    is_tf32: bool = False

    def program(self, device: Device) -> Program:
        """Return the layer on as many images as the chip is expected to do in a moment.

        They are enough to keep every core busy.
        """
        rate = device.chip.teraflops[self.unit][not self.dtype.is_half]
        rate = device.chip.tf32_teraflops[self.unit] if self.is_tf32 else rate
        positions = _PROBE_SECONDS * 1e12 * rate / (2 * math.prod(self.weight))
        positions = min(positions, _OPERAND_BYTES / self.dtype.itemsize / self.weight[-1])
        positions = max(positions, 2 * device.threshold("conv.wave_results") / self.weight[0])
        shape = (max(1, int(positions) // _SIDE**2), _SIDE, _SIDE, self.weight[-1])
        x, weight = input_node("x", TensorType(self.dtype, shape)), _weight(self.dtype, self.weight)
        y = Builder().emit("matmul", x, weight) if weight.rank == 2 else _convolved(x, weight)
        return _program(device.with_settings(allows_tf32=self.is_tf32), x, y, self.variant)


def products(device: Device) -> list[Product]:
    """Return a layer for each unit and type."""
    chip, square, wide = device.chip, (3072, 3072), (256, 3, 3, 256)
    direct = (256, 5, 5, 256) if device.has_stock_winograd else wide  # 5x5 has no such route
    tile = Unit.TENSOR_TILE if chip.has_tensor_tile else Unit.SIMDGROUP_TILE
    shortened = [Product(Unit.STOCK_MATMUL, "stock", DType.f32, square, is_tf32=True)]
    return [
        *(Product(Unit.STOCK_MATMUL, "stock", x, square) for x in (DType.f16, DType.f32)),
        *shortened * bool(chip.tf32_teraflops),
        *(Product(Unit.STOCK_CONV, "stock", x, direct) for x in (DType.f16, DType.f32)),
        Product(Unit.SIMDGROUP_TILE, "implicit_gemm", DType.f32, wide),
        Product(tile, "implicit_gemm", DType.f16, wide),
        Product(Unit.HALO_TILE, "halo", DType.f16, (32, 3, 3, 32)),
    ]


def _seconds_of(submit: Callable[[], Any]) -> float:
    mx.synchronize()
    start = time.perf_counter()
    mx.eval(submit())
    return time.perf_counter() - start


class Stopwatch:
    """Times programs on one target. Their kernels are built first, side by side."""

    def __init__(self, target: str, programs: list[Program]) -> None:
        every = [launch for program in programs for launch in program.launches]
        self._target = target
        self._built = dict(zip(every, targets.launchers(target, every), strict=True))
        self._warm_at: float | None = None

    def __call__(self, program: Program) -> list[float]:
        """Return several timings of one run, without the wait that ends it."""
        with targets.running_on(self._target), targets.with_tf32(any(program.tf32.values())):
            inputs = [_noise(x.type) for x in program.inputs]
            mx.eval(inputs, [weight.resident for weight in program.weights])
            timed = self._timer(program, inputs)
            timed()
            # A cold GPU can run at a quarter of its rate.
            self._warm_at = self._warm_at or time.perf_counter() + _WARMING_SECONDS
            while time.perf_counter() < self._warm_at:
                timed()
            wait = min(_seconds_of(partial(mx.abs, inputs[0].flatten()[:1])) for _ in range(_WAITS))
            return [(timed() - wait) / _IN_A_ROW for _ in range(_ROUNDS)]

    def _timer(self, program: Program, inputs: list[mx.array]) -> Callable[[], float]:
        """Return a function that times it. Python's share counts only for a chain of launches."""
        if len(program.steps) > 1:
            executor = Executor(program, self._target, built=self._built)
            return partial(_seconds_of, lambda: [executor(inputs) for _ in range(_IN_A_ROW)])
        graph = Graph(program.inputs, program.outputs)

        def function_of(node: Node) -> Callable[..., Any]:
            is_launch = node.op == "launch"
            return self._built[node.attrs["launch"]] if is_launch else stock_function(node)

        def timed() -> float:
            lazy = [evaluate(graph, inputs, function_of=function_of) for _ in range(_IN_A_ROW)]
            return _seconds_of(lambda: lazy)

        return timed
