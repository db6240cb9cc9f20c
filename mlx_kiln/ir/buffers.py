"""Tells where an evaluated array lies in its buffer."""

from __future__ import annotations

import ctypes

import mlx.core as mx
import numpy as np

_ALIGNMENT = 16
"""In bytes. Kernels read a weight in vectors of up to this size."""
_DLPACK_BYTE_OFFSET_FIELD = 40
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def byte_offset(array: mx.array) -> int:
    """Only DLPack tells where a slice starts in its buffer."""
    capsule = array.__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(tensor + _DLPACK_BYTE_OFFSET_FIELD).value


def is_readable_in_place(array: mx.array) -> bool:
    """On CUDA it is taken to be, and MLX copies a strided one for each launch that reads it."""
    if mx.cuda.is_available():
        return True
    return memoryview(array).c_contiguous and is_aligned(array)  # type: ignore[arg-type]


def is_aligned(array: mx.array) -> bool:
    """CUDA is not asked: that would move the buffer, and there a misaligned read is an error."""
    if mx.cuda.is_available():
        return True
    if mx.metal.is_available():
        return not np.asarray(array.view(mx.uint8, stream=mx.cpu)).ctypes.data % _ALIGNMENT
    return not byte_offset(array) % _ALIGNMENT  # the simulator takes each buffer as aligned
