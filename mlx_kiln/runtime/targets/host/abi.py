"""The records that Python and native/runtime.cpp pass each other."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int64, c_uint32, c_uint64, c_void_p

PROBLEMS = (
    None,
    "out-of-bounds read of {element}",
    "out-of-bounds write to {element}",
    "read of uninitialised {element}",
    "write to read-only {element}",
    "misaligned access to {element}",
    "access through a pointer that belongs to no buffer",
    "out-of-bounds index {offset} into an array",
    "out-of-bounds access through a pointer to a local variable",
    "signed integer overflow",
    "integer division by zero, or one that overflows",
    "shift by a negative count, or by the type's width or more",
    "`%` with a negative operand",
    "shuffle from a lane outside the simdgroup",
    "divergent barrier: not every thread of the threadgroup reaches it",
    "divergent simd operation: not every lane of the simdgroup reaches it",
    "divergent simdgroup matrix operation: the lanes differ in their calls or arguments",
    "barrier or simd operation in a partial threadgroup or simdgroup",
    "divergent tensor op: the threadgroup's threads differ in their calls or operands",
    "a tensor op is shared by one simdgroup, or by all of the threadgroup's",
)
"""What to say for each value of `Fault.problem`."""


class Region(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("written", c_void_p),
        ("size", c_uint64),
        ("start", c_uint64),
        ("per_group", c_uint64),
    )


class Grid(Structure):
    _fields_ = (
        ("threads", c_uint32),
        ("group_size", c_uint32),
        ("start", c_uint32),
        ("end", c_uint32),
        ("reversed", c_uint32),
    )


class Dispatch(Structure):
    _fields_ = (
        ("regions", POINTER(Region)),
        ("stacks", c_void_p),
        ("region_count", c_uint32),
        ("stack_bytes", c_uint32),
        ("cooperative", c_uint32),
        ("grid", Grid),
    )


class Fault(Structure):
    _fields_ = (
        ("problem", c_uint32),
        ("group", c_uint32),
        ("thread", c_uint32),
        ("line", c_uint32),
        ("region", c_uint32),
        ("offset", c_int64),
    )
