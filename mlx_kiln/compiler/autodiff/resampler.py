"""A resize whose gradient is another resize, by the transposed tables."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Builder, Graph, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.taps import Taps, resampled
from mlx_kiln.ir.tracing import submit
from mlx_kiln.ir.transforms import with_gradient
from mlx_kiln.ir.types import TypeMismatchError
from mlx_kiln.runtime.executor import Executor


class Resampler:
    """Each direction is compiled when it is first used."""

    def __init__(self, type_: TensorType, by_axis: Mapping[int, Taps], device: Device) -> None:
        self._by_axis, self._device = by_axis, device
        x = input_node("x", type_)
        self.source = Graph((x,), (resampled(Builder(), x, by_axis),))

    def __call__(self, x: mx.array) -> mx.array:
        # So few launches gain nothing from an early start, and under mx.vjp the attempt is slow.
        submit(outputs := self._executor([x], submitting=False))
        back, forth = (lambda _, dy: [self.adjoint(dy[0])]), (lambda _, dx: [self(dx[0])])
        return with_gradient([x], outputs, back, forth)[0]

    @cached_property
    def graph(self) -> Graph:
        return Chooser(self._device).steps(self.source)

    @cached_property
    def program(self) -> Program:
        return emit(scheduled(self.graph, self._device))

    @cached_property
    def adjoint(self) -> Resampler:
        try:
            transposed = {axis: taps.transposed() for axis, taps in self._by_axis.items()}
        except TypeMismatchError as error:
            raise UnsupportedError(f"the gradient of a resize is too large: {error}") from error
        return Resampler(self.source.outputs[0].type, transposed, self._device)

    @cached_property
    def _executor(self) -> Executor:
        program = self.program
        if first_use.needs_vetting(self._device):
            program = emit(
                scheduled(first_use.vetted(self.graph, program, self._device), self._device)
            )
        return Executor(program, self._device.name)
