"""Replays a model's own `mx.fast.metal_kernel`, from the function that MLX generated for it."""

from __future__ import annotations

import mmap
import re
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.mlx.tape import Record, export

_FUNCTION = re.compile(
    r"\A(?P<header>.*?)(template <(?P<names>[^\n]*)>\n)?\[\[kernel\]\] void custom_kernel_\w+\(\n"
    r"(?P<buffers>.*?)\) \{\n(?P<body>.*)\n\}\n(\ntemplate [^\n]*<(?P<values>[^\n<]*)>;\n)?\Z",
    re.DOTALL,
)
_TEMPLATE_TYPES = {"float": "float32", "bool": "bool_"}
_MATH_MODES = ("safe", "relaxed", "fast")
_GEOMETRY = slice(-12, -6)
_SHAPE_BUFFERS, _IS_CONTIGUOUS, _MATH_MODE = -6, -5, -1


@dataclass(frozen=True)
class UserKernel:
    """One call. Its text is the user's own, and is never read from a file."""

    source: str = field(repr=False)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    header: str = field(repr=False)
    options: tuple[tuple[str, Any], ...]
    launch: tuple[tuple[str, Any], ...]

    @cached_property
    def _function(self) -> Any:
        options = dict(self.options)
        if (mode := options.pop("math_mode")) != _MATH_MODES[0]:
            options["compile_options"] = {"math_mode": mode}
        name = f"replayed_{abs(hash((self.source, self.header)))}"
        return mx.fast.metal_kernel(
            name, self.inputs, self.outputs, self.source, self.header, **options
        )

    def __call__(self, arrays: Sequence[mx.array]) -> Any:
        return self._function(inputs=list(arrays), **dict(self.launch))

    def __str__(self) -> str:
        return f'"{len(self.source.splitlines())} lines of Metal, {abs(hash(self)):x}"'


def user_kernel(record: Record, arrays: Sequence[mx.array]) -> UserKernel | None:
    """The kernel of a record in the graph behind `arrays`, if it can be replayed.

    MLX must generate the very same function and launch from it, with operands in row order.
    """
    try:
        kernel = _parsed(record)
        again: list[Record] = []
        operands = [mx.zeros(shape, dtype) for _, shape, dtype in record["inputs"]]
        mx.export_function(again.append, lambda _, *arrays: kernel(arrays), mx.array(0), *operands)
        (twin,) = (each for each in again if each.get("name") == record["name"])
    except (ValueError, LookupError, AttributeError, TypeError, RuntimeError):
        return None
    is_exact = _nameless(twin) == _nameless(record)
    return kernel if is_exact and _has_no_initial_value(record["arguments"], arrays) else None


def _nameless(record: Record) -> tuple[Any, ...]:
    name, text = record["arguments"][:2]
    return text.replace(name, ""), *record["arguments"][_GEOMETRY.start :]


def _parsed(record: Record) -> UserKernel:
    arguments = record["arguments"]
    text = arguments[1]
    (parts,) = _FUNCTION.finditer(text)
    buffers = iter(re.findall(r"(\w+) \[\[buffer", parts["buffers"]))
    inputs = []
    for extras in arguments[_SHAPE_BUFFERS]:
        own, *_ = (next(buffers) for _ in range(1 + sum(extras)))
        inputs.append(own)
    names, values = ((parts[key] or "").split(", ") for key in ("names", "values"))
    template = [(x.split()[1], _value(x, y)) for x, y in zip(names, values, strict=True) if x]
    options = {
        "atomic_outputs": "device atomic<" in parts["buffers"],
        "math_mode": _MATH_MODES[arguments[_MATH_MODE]],
    }
    launch = {
        "grid": tuple(arguments[_GEOMETRY][:3]),
        "threadgroup": tuple(arguments[_GEOMETRY][3:]),
        "output_shapes": tuple(shape for _, shape, _ in record["outputs"]),
        "output_dtypes": tuple(dtype for _, _, dtype in record["outputs"]),
        "template": tuple(template) or None,
    }
    return UserKernel(
        parts["body"],
        tuple(inputs),
        tuple(buffers),
        parts["header"],
        tuple(options.items()),
        tuple(launch.items()),
    )


def _value(parameter: str, text: str) -> Any:
    if parameter.startswith("typename"):
        return getattr(mx, _TEMPLATE_TYPES.get(text, text.removesuffix("_t")))
    return text in ("1", "true") if parameter.startswith("bool") else int(text)


def _has_no_initial_value(arguments: Sequence[Any], arrays: Sequence[mx.array]) -> bool:
    """Records omit `init_value`, so a change of it would be missed. Only a file tells of one."""
    flags = [flag for extras in arguments[_SHAPE_BUFFERS] for flag in extras]
    known = struct.pack("<6iQ", *arguments[_GEOMETRY], len(arguments[_SHAPE_BUFFERS]))
    known += bytes([*flags, arguments[_IS_CONTIGUOUS]])
    pattern = re.escape(arguments[1].encode()) + rb".{8}" + re.escape(known) + rb"(.)"
    with tempfile.NamedTemporaryFile(suffix=".mlxfn") as file:
        export(file.name, arrays)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return set(re.findall(pattern, contents, re.DOTALL)) == {b"\0"}
