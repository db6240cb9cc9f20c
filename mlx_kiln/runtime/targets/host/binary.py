"""A kernel built for this machine and loaded, and one checked run of it over a grid."""

from __future__ import annotations

import ctypes
import json
import math
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import numpy.typing as npt

from mlx_kiln.cache import cached
from mlx_kiln.errors import KernelError
from mlx_kiln.runtime.targets.host import abi, toolchain
from mlx_kiln.runtime.targets.host.instrument import Variable, instrument
from mlx_kiln.runtime.targets.host.lint import lint
from mlx_kiln.runtime.targets.host.unit import FIRST_BUFFER, translation_unit

Bytes = npt.NDArray[np.uint8]

MAX_THREADS = 256
"""In a threadgroup. Register use can bring an Apple GPU's own limit down to 384."""
THREADGROUP_BYTES = 32 * 1024

_OPTIMISE_AFTER_SECONDS = 0.3
# The odd number of cache lines keeps the fibres' frames from competing for the same cache sets.
_STACK_BYTES = toolchain.FRAME_BYTES + 16 * 1024 + 5 * 64
_stacks_lock = threading.Lock()


@dataclass(frozen=True)
class Memory:
    """Bytes that a kernel may read, and, given flags in `written`, write."""

    name: str
    itemsize: int
    data: Bytes
    written: Bytes | None = None
    per_group: bool = False
    start: int = 0
    """Where the bytes begin in their buffer. A Mac aligns the buffer, but not a slice of it."""

    def element(self, offset: int) -> str:
        return f"{self.name}[{offset // self.itemsize}] (of {self.data.size // self.itemsize})"

    @cached_property
    def region(self) -> abi.Region:
        written = None if self.written is None else self.written.ctypes.data
        return abi.Region(
            self.data.ctypes.data, written, self.data.size, self.start, self.per_group
        )


_NULL = Memory("null", 1, np.empty(0, np.uint8))


class Binary:
    """Starts on a quick build, and moves to an optimised one once that would pay for itself.

    Most kernels of a test or a small model take far longer to build than to run.
    """

    def __init__(self, source: str, buffers: tuple[str, ...]) -> None:
        self._build = partial(_Library, source, buffers)
        self._library = self._build(optimised=False)
        self._seconds = 0.0

    def run(self, buffers: Sequence[Memory], threads: int, group_size: int, reverse: bool) -> None:
        """Raises KernelError at the first fault."""
        groups, done = math.ceil(threads / group_size), 0
        while done < groups:
            if not self._library.optimised and self._seconds >= _OPTIMISE_AFTER_SECONDS:
                self._library = self._build(optimised=True)
            end = groups if self._library.optimised else min(groups, 2 * done + 1)
            start = time.thread_time()
            self._library.run(buffers, abi.Grid(threads, group_size, done, end, reverse))
            self._seconds += time.thread_time() - start
            done = end


class _Library:
    def __init__(self, source: str, buffers: tuple[str, ...], optimised: bool) -> None:
        self.optimised = optimised
        key = f"{toolchain.fingerprint()}{optimised}{source}"
        entry = cached(toolchain.SHELF, key, lambda: _compiled(source, buffers, optimised))
        description, code = entry.split(b"\n", 1)
        variables, self._cooperative = json.loads(description)
        self._lines = source.splitlines()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            self._code = ctypes.CDLL(file.name)
        table = (ctypes.c_uint64 * 3 * len(variables)).in_dll(self._code, "kiln_variables")
        self._variables = [
            _declared(Variable(*variable), *place)
            for variable, place in zip(variables, table, strict=True)
        ]
        used = sum(memory.data.size for memory in self._variables if memory.per_group)
        if used > THREADGROUP_BYTES:
            raise KernelError(
                f"{used} bytes of threadgroup memory; the limit is {THREADGROUP_BYTES}"
            )

    def run(self, buffers: Sequence[Memory], grid: abi.Grid) -> None:
        memories = [_NULL, *buffers, *self._variables]
        regions = (abi.Region * len(memories))(*(memory.region for memory in memories))
        fault = abi.Fault()
        with _stacks_lock:
            stacks = _stacks().ctypes.data
            dispatch = abi.Dispatch(
                regions, stacks, len(regions), _STACK_BYTES, self._cooperative, grid
            )
            self._code.kiln_run(ctypes.byref(dispatch), ctypes.byref(fault))
        if problem := abi.PROBLEMS[fault.problem]:
            element = memories[fault.region].element(fault.offset)
            message = problem.format(element=element, offset=fault.offset)
            message += f", in thread {fault.thread} of threadgroup {fault.group}"
            if fault.line:
                message += f", at line {fault.line}: {self._lines[fault.line - 1].strip()}"
            raise KernelError(message)


def _compiled(source: str, buffers: tuple[str, ...], optimised: bool) -> bytes:
    lint(source)
    ir = toolchain.to_ir(translation_unit(source, buffers))
    checked = instrument(ir, FIRST_BUFFER + len(buffers))
    description = json.dumps([checked.variables, checked.cooperative])
    return f"{description}\n".encode() + toolchain.to_library(checked.ir, optimised)


def _declared(variable: Variable, data: int, flags: int, size: int) -> Memory:
    def view(address: int) -> Bytes:
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    written = view(flags) if flags else None
    return Memory(variable.name, variable.itemsize, view(data), written, per_group=bool(flags))


@cache
def _stacks() -> Bytes:
    """One for each thread of a threadgroup, and one for the scheduler."""
    return np.empty((MAX_THREADS + 1) * _STACK_BYTES, np.uint8)
