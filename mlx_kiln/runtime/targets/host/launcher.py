"""Launches a kernel on MLX's own buffers, and checks what only the finished results can show."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlx_kiln.codegen.kernel import SIZES, Launch
from mlx_kiln.errors import KernelError
from mlx_kiln.ir.buffers import byte_offset
from mlx_kiln.ir.tracing import reading_values
from mlx_kiln.runtime.targets.host.binary import MAX_THREADS, Binary, Bytes, Memory
from mlx_kiln.runtime.targets.host.source import complete_source
from mlx_kiln.runtime.targets.metal import Launcher, sizes_buffer
from mlx_kiln.settings import MAX_BUFFERS

MAX_GRID = 2**31 - 1

_NO_TRACING = 'target="host" cannot run under mx.compile or mx.vmap, since it reads its operands'

_binaries: dict[str, Binary] = {}
_order_checked: set[Launch] = set()


def launchers(launches: Sequence[Launch]) -> list[Launcher]:
    for launch in launches:
        with _blaming(launch):
            _check_limits(launch)
    sources = [complete_source(launch) for launch in launches]
    missing = {s: launch for s, launch in zip(sources, launches, strict=True) if s not in _binaries}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        _binaries.update(zip(missing, pool.map(_load, missing, missing.values()), strict=True))
    return [
        _HostLauncher(launch, _binaries[source])
        for launch, source in zip(launches, sources, strict=True)
    ]


class _HostLauncher:
    def __init__(self, launch: Launch, binary: Binary) -> None:
        self._launch = launch
        self._binary = binary
        self._sizes = sizes_buffer(launch)

    def __call__(self, *operands: mx.array) -> list[mx.array]:
        launch = self._launch
        with _blaming(launch):
            _check_operands(launch, operands)
            results = [mx.zeros(result.shape, result.dtype.mlx) for result in launch.results]
            with reading_values(_NO_TRACING):
                mx.eval(operands, results)
                inputs = list(map(_input, _buffer_names(launch), (*operands, self._sizes)))
            outputs = self._run(inputs, [_bytes_of(result) for result in results], reverse=False)
            if launch not in _order_checked:
                self._check_order(inputs, outputs)
                _order_checked.add(launch)
        return results

    def _run(self, inputs: list[Memory], targets: list[Bytes], reverse: bool) -> list[Memory]:
        launch = self._launch
        outputs = [
            Memory(name, result.dtype.itemsize, data, np.zeros(data.size, np.uint8))
            for name, result, data in zip(
                launch.kernel.outputs, launch.results, targets, strict=True
            )
        ]
        self._binary.run([*inputs, *outputs], launch.threads, launch.threadgroup, reverse)
        for output in outputs:
            assert output.written is not None
            if np.count_nonzero(output.written) < output.written.size:
                raise KernelError(
                    f"unwritten output {output.element(int(output.written.argmin()))}"
                )
        return outputs

    def _check_order(self, inputs: list[Memory], outputs: list[Memory]) -> None:
        again = self._run(inputs, [np.empty_like(output.data) for output in outputs], reverse=True)
        for first, second in zip(outputs, again, strict=True):
            differs = first.data != second.data
            if differs.any():
                element = first.element(int(differs.argmax()))
                raise KernelError(f"data race: {element} changes with thread order")


@contextmanager
def _blaming(launch: Launch) -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise KernelError(f"kernel {launch.kernel.name}: {error}") from None


def _buffer_names(launch: Launch) -> tuple[str, ...]:
    return (*launch.kernel.inputs, SIZES, *launch.kernel.outputs)


def _load(source: str, launch: Launch) -> Binary:
    with _blaming(launch):
        return Binary(source, _buffer_names(launch))


def _check_limits(launch: Launch) -> None:
    if not 1 <= launch.threads <= MAX_GRID:
        raise KernelError(f"a grid of {launch.threads} threads; it must have 1 to {MAX_GRID}")
    if not 1 <= launch.threadgroup <= MAX_THREADS:
        raise KernelError(
            f"a threadgroup of {launch.threadgroup} threads; it must have 1 to {MAX_THREADS}"
        )
    if (buffers := len(_buffer_names(launch))) > MAX_BUFFERS:
        raise KernelError(f"{buffers} buffers; the limit is {MAX_BUFFERS}")
    if launch.shared_bytes:
        raise KernelError("it asks for dynamic threadgroup memory, which MLX cannot give on Metal")


def _check_operands(launch: Launch, operands: Sequence[mx.array]) -> None:
    """The text was compiled for these element types, and shapes reach it only through `sizes`."""
    expected = [(operand.dtype.mlx, operand.size) for operand in launch.operands]
    given = [(operand.dtype, operand.size) for operand in operands]
    if given != expected:
        raise KernelError(f"its operands' types and sizes are {given}, not {expected}")


def _input(name: str, array: mx.array) -> Memory:
    """As on Metal, a strided array is copied and a contiguous slice is read where it lies."""
    if not _view(array).c_contiguous:
        array = mx.contiguous(array)
    return Memory(name, array.itemsize, _bytes_of(array), start=byte_offset(array))


def _bytes_of(array: mx.array) -> Bytes:
    """The array's own storage, not a copy."""
    return np.frombuffer(_view(array), np.uint8)


def _view(array: mx.array) -> memoryview:
    return memoryview(array)  # type: ignore[arg-type]  # MLX's stubs omit the buffer protocol
