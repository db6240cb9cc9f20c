"""A kernel built for this machine and loaded, and one checked run of it over a grid."""

from __future__ import annotations

import ctypes
import json
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import numpy.typing as npt

from mlx_kiln.errors import KernelError
from mlx_kiln.runtime.cache import cached
from mlx_kiln.runtime.targets.host import abi, toolchain
from mlx_kiln.runtime.targets.host.instrument import Variable, instrument
from mlx_kiln.runtime.targets.host.lint import lint
from mlx_kiln.runtime.targets.host.unit import FIRST_BUFFER, translation_unit

Bytes = npt.NDArray[np.uint8]

MAX_THREADS = 256
"""In a threadgroup. Register use can bring an Apple GPU's own limit down to 384."""
THREADGROUP_BYTES = 32 * 1024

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

    def region(self) -> abi.Region:
        written = None if self.written is None else self.written.ctypes.data
        return abi.Region(
            self.data.ctypes.data, written, self.data.size, self.start, self.per_group
        )


class Program:
    def __init__(self, source: str, buffers: tuple[str, ...]) -> None:
        key = toolchain.fingerprint() + source
        entry = cached(toolchain.SHELF, key, lambda: _build(source, buffers))
        description, code = entry.split(b"\n", 1)
        variables, self._cooperative = json.loads(description)
        self._lines = source.splitlines()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            self._library = ctypes.CDLL(file.name)
        table = (ctypes.c_uint64 * 3 * len(variables)).in_dll(self._library, "kiln_variables")
        self._variables = [
            _declared(Variable(*variable), *place)
            for variable, place in zip(variables, table, strict=True)
        ]
        used = sum(memory.data.size for memory in self._variables if memory.per_group)
        if used > THREADGROUP_BYTES:
            raise KernelError(
                f"{used} bytes of threadgroup memory; the limit is {THREADGROUP_BYTES}"
            )

    def run(self, buffers: Sequence[Memory], threads: int, group_size: int, reverse: bool) -> None:
        """Raises KernelError at the first fault."""
        memories = [Memory("null", 1, np.empty(0, np.uint8)), *buffers, *self._variables]
        regions = (abi.Region * len(memories))(*(memory.region() for memory in memories))
        fault = abi.Fault()
        with _stacks_lock:
            dispatch = abi.Dispatch(
                regions=regions,
                stacks=_stacks().ctypes.data,
                region_count=len(regions),
                stack_bytes=_STACK_BYTES,
                threads=threads,
                group_size=group_size,
                cooperative=self._cooperative,
                reversed=reverse,
            )
            self._library.kiln_run(ctypes.byref(dispatch), ctypes.byref(fault))
        if problem := abi.PROBLEMS[fault.problem]:
            element = memories[fault.region].element(fault.offset)
            message = problem.format(element=element, offset=fault.offset)
            message += f", in thread {fault.thread} of threadgroup {fault.group}"
            if fault.line:
                message += f", at line {fault.line}: {self._lines[fault.line - 1].strip()}"
            raise KernelError(message)


def _build(source: str, buffers: tuple[str, ...]) -> bytes:
    lint(source)
    ir = toolchain.to_ir(translation_unit(source, buffers))
    checked = instrument(ir, FIRST_BUFFER + len(buffers))
    description = json.dumps([checked.variables, checked.cooperative])
    return f"{description}\n".encode() + toolchain.to_library(checked.ir)


def _declared(variable: Variable, data: int, flags: int, size: int) -> Memory:
    def view(address: int) -> Bytes:
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    written = view(flags) if flags else None
    return Memory(variable.name, variable.itemsize, view(data), written, per_group=bool(flags))


@cache
def _stacks() -> Bytes:
    """One for each thread of a threadgroup, and one for the scheduler."""
    return np.empty((MAX_THREADS + 1) * _STACK_BYTES, np.uint8)
