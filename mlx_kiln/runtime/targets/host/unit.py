"""Turns a complete Metal function into a C++ translation unit that the runtime can call."""

from __future__ import annotations

import re

from mlx_kiln.errors import KernelError

REGION_SHIFT = 48
"""Region n starts at the made-up address n << REGION_SHIFT; see native/runtime.h."""

FIRST_BUFFER = 1
"""Region 0 is empty, so a null pointer is out of bounds."""

TEXT_NAME = "kernel.metal"

_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{", re.DOTALL)
_PARAMETER = re.compile(r"\s*(.+?) (\w+) \[\[(?:buffer\((\d+)\)|\w+)\]\]")
_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\b(?=[\w\s:]+(?:<[^;]*?>\s*\w+\s*)?[\[;])")

_POSITIONS = {
    "thread_position_in_grid": "uint3{at.group * at.full_group_size + at.local, 0, 0}",
    "thread_position_in_threadgroup": "uint3{at.local, 0, 0}",
    "threadgroup_position_in_grid": "uint3{at.group, 0, 0}",
    "threadgroups_per_grid": "uint3{at.groups, 1, 1}",
    "threads_per_grid": "uint3{at.threads, 1, 1}",
    "threads_per_threadgroup": "uint3{at.group_size, 1, 1}",
    "dispatch_threads_per_threadgroup": "uint3{at.full_group_size, 1, 1}",
    "thread_index_in_threadgroup": "at.local",
    "thread_index_in_simdgroup": "at.local % 32",
    "thread_index_in_quadgroup": "at.local % 4",
    "simdgroup_index_in_threadgroup": "at.local / 32",
    "quadgroup_index_in_threadgroup": "at.local / 4",
    "simdgroups_per_threadgroup": "(at.group_size + 31) / 32",
    "quadgroups_per_threadgroup": "(at.group_size + 3) / 4",
    "dispatch_simdgroups_per_threadgroup": "(at.full_group_size + 31) / 32",
    "dispatch_quadgroups_per_threadgroup": "(at.full_group_size + 3) / 4",
    "threads_per_simdgroup": "32",
    "thread_execution_width": "32",
}


def translation_unit(source: str, buffers: tuple[str, ...]) -> str:
    """`source` with its line numbers intact, then `kiln_thread`, which calls it for one thread."""
    signature = _SIGNATURE.search(source)
    assert signature, "MLX writes one kernel function"
    arguments = (_argument(parameter, buffers) for parameter in _PARAMETER.finditer(signature[2]))
    header, body = source[: signature.start()], source[signature.end() :]
    parameters = re.sub(r"\[\[.*?\]\]", "", signature[2])
    # One copy serves all the fibres of a threadgroup.
    body = _THREADGROUP_VARIABLE.sub("static threadgroup", body)
    text = f"{header}static void {signature[1]}({parameters}, ulong& kiln_matrix_marks) {{{body}"
    # Behind a comma clang cannot see the array, so it takes the alignment from the pointer's type.
    text = re.sub(r"reinterpret_cast\s*<[^;(]*>\s*\(", r"\g<0>void(), ", text)
    return f"""#include <metal_stdlib>
#line 1 "{TEXT_NAME}"
{text}
extern "C" void kiln_thread() {{
  const kiln_host::Position& at = kiln_host::kiln_position;
  ulong marks = 0;
  {signature[1]}({", ".join(arguments)}, marks);
  kiln_matrix_marks += marks;
}}
"""


def _argument(parameter: re.Match[str], buffers: tuple[str, ...]) -> str:
    declared, name, slot = parameter.groups()
    if name in _POSITIONS:
        return _POSITIONS[name]
    if name not in buffers:
        raise KernelError(f"its text contains `{name}`, so MLX adds an argument of that name")
    address = (FIRST_BUFFER + int(slot)) << REGION_SHIFT
    pointer = f"reinterpret_cast<{declared[:-1]}*>({address}ul)"
    return f"*{pointer}" if declared.endswith("&") else pointer
