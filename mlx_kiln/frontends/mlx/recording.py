"""Runs a function under MLX's exporter, and notes which module made each array."""

from __future__ import annotations

import mmap
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import mlx.core as mx
import mlx.nn
from mlx.utils import tree_map

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.mlx.user_kernels import Record
from mlx_kiln.frontends.tracing.calls import UntraceableError
from mlx_kiln.frontends.tracing.watch import is_a_library
from mlx_kiln.ir.tracing import is_from_tracing

is_recording: ContextVar[bool] = ContextVar("is_recording", default=False)
_one_at_a_time = threading.RLock()
_LIBRARIES = tuple(
    str(Path(file).parents[up]) + "/" for file, up in ((__file__, 2), (mlx.nn.__file__, 1))
)

Flat = Callable[..., list[mx.array]]


def check_not_traced() -> None:
    if is_recording.get():
        raise UntraceableError("it calls another compiled model, which stays compiled")


def frozen(array: mx.array) -> mx.array:
    """The same value, with no work done, which a later assignment to `array` leaves as it is."""
    return array.astype(array.dtype)


def recorded(function: Flat, inputs: Sequence[mx.array]) -> list[Record]:
    records: list[Record] = []

    def afresh(*arrays: mx.array) -> list[mx.array]:
        records.clear()
        return function(*arrays)

    _export(records.append, afresh, inputs)
    return records


@contextmanager
def exported(function: Flat, inputs: Sequence[mx.array]) -> Iterator[mmap.mmap]:
    with tempfile.NamedTemporaryFile(suffix=".mlxfn") as file:
        _export(file.name, function, inputs)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            yield contents


def _export(destination: Any, function: Flat, inputs: Sequence[mx.array]) -> None:
    """An error of the function's own is raised as it is."""
    has_returned = False

    def run(*arrays: mx.array) -> list[mx.array]:
        nonlocal has_returned
        with _standing_in(), _refusing_caught_reads():
            outputs = function(*arrays)
        has_returned = True
        return outputs

    try:
        mx.export_function(destination, run, *inputs)
    except (ValueError, RuntimeError) as error:
        if has_returned:
            primitive = re.sub(r".* primitive ", "", str(error))
            if primitive.startswith("Compiled"):  # of arrays that do not depend on the inputs
                return _export_uncompiled(destination, function, inputs)
            raise UntraceableError(f"MLX cannot export its primitive {primitive}") from error
        if is_from_tracing(error):
            raise ReadsValuesError(_explained(error)) from error
        raise


def _export_uncompiled(destination: Any, function: Flat, inputs: Sequence[mx.array]) -> None:
    """MLX cannot be asked whether `mx.compile` is on, but it has just shown that it is."""
    mx.disable_compile()
    try:
        _export(destination, function, inputs)
    finally:
        mx.enable_compile()


def evaluate_unless_traced(arrays: Any) -> None:
    _lenient(mx.eval)(arrays)


def _lenient(real: Callable[..., None]) -> Callable[..., None]:
    def evaluate(*arrays: Any) -> None:
        try:
            real(*arrays)
        except ValueError as error:
            if not is_from_tracing(error):
                raise

    return evaluate


class ReadsValuesError(UnsupportedError):
    """A function needs the contents of an array that a trace does not have."""


def _explained(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = next((x for x in reversed(frames) if not x.filename.startswith(_LIBRARIES)), frames[-1])
    return (
        f"the function cannot be traced, since it reads an array's values at {line.filename}, "
        f"line {line.lineno}:\n    {line.line}\n"
        "If they come from an argument that seldom changes, name it in `static`, as in "
        'kiln.compile(function, static=["grid"]). If not, use mx.where, or compile a part.'
    )


@contextmanager
def _refusing_caught_reads() -> Iterator[None]:
    """A function that catches the error of reading a value goes on along a path of the trace's own.

    What a library catches, as `logging` does, is let pass. Under a debugger nothing is noticed.
    """
    lines: list[str] = []

    def observe(frame: FrameType, event: str, raised: Any) -> Any:
        if event == "exception" and is_from_tracing(raised[1]):
            lines.append(f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        frame.f_trace_lines = False
        return None if is_a_library(frame.f_globals.get("__name__")) else observe

    other = sys.gettrace()
    if other is None:
        sys.settrace(observe)
    try:
        yield
    finally:
        if other is None:
            sys.settrace(None)
    if lines:
        raise UntraceableError(f"it reads an array's values at {lines[0]}, and catches the error")


@contextmanager
def _standing_in() -> Iterator[None]:
    """Stands in for four functions that change no value. Other threads see no difference.

    The exporter refuses three of them. It drops `stop_gradient`, which is marked instead by an
    array that depends on itself.
    """

    def unless_recording(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
        return lambda *args, **named: (stand_in if is_recording.get() else real)(*args, **named)

    with _one_at_a_time:
        stand_ins: dict[str, Callable[..., Any]] = {
            "eval": _lenient(mx.eval),
            "async_eval": _lenient(mx.async_eval),
            "contiguous": lambda array, *_, **__: frozen(array),
            "stop_gradient": lambda array, **_: mx.depends(real["stop_gradient"](array), array),
        }
        real = {name: getattr(mx, name) for name in stand_ins}
        vars(mx).update({name: unless_recording(real[name], stand_ins[name]) for name in real})
        token = is_recording.set(True)
        try:
            yield
        finally:
            is_recording.reset(token)
            vars(mx).update(real)


@contextmanager
def noting_modules(
    paths: Mapping[int, str], meet: Callable[[FrameType, Any], None]
) -> Iterator[list[tuple[str, mx.array]]]:
    """Each array that enters or leaves a module's method, with the path of the one that has run.

    `meet` is told of each function that starts, with its first argument. Under another profiler
    nothing is noted.
    """
    passed: list[tuple[str, mx.array]] = []
    running: list[tuple[FrameType | None, str]] = [(None, "")]

    def note(values: Any) -> None:
        leaves: list[Any] = []
        tree_map(leaves.append, values, is_leaf=lambda x: type(x) not in (list, tuple, dict))
        passed.extend((running[-1][1], frozen(x)) for x in leaves if isinstance(x, mx.array))

    def observe(frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if event == "return" and frame is running[-1][0]:
            note(result)
            running.pop()
        elif event == "call" and not code.co_name.endswith("attr__"):
            names = code.co_varnames[: code.co_argcount]
            owner, *arguments = map(frame.f_locals.get, names or ("",))
            meet(frame, owner)
            if id(owner) in paths:
                note(arguments)
                running.append((frame, paths[id(owner)]))

    other = sys.getprofile()
    if other is None:
        sys.setprofile(observe)
    try:
        yield passed
    finally:
        if other is None:
            sys.setprofile(None)
