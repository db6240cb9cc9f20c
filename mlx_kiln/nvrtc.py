"""Compiles CUDA source with NVRTC, which needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_kiln.cache import cached
from mlx_kiln.errors import KernelError, UnsupportedError

# NVRTC's cache would repeat ours, and call into the driver from each thread that compiles.
_OPTIONS = ("--std=c++17", "-default-device", "--no-cache")


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise UnsupportedError('the cuda target needs: pip install "mlx-kiln[cuda]"') from error
    return nvrtc


def version() -> tuple[int, ...]:
    return tuple(_library().nvrtcVersion()[1:])


def gpu_architecture() -> str:
    """Return NVRTC's name for the GPU that MLX runs on."""
    info = mx.device_info(mx.gpu)
    capability = f"{info['compute_capability_major']}{info['compute_capability_minor']}"
    return "sm_90a" if capability == "90" else f"sm_{capability}"


@cache
def cubin(source: str, architecture: str, *, fuses_products: bool = True) -> bytes:
    """Return the binary, from the disk cache if it is there."""
    flags = [f"--gpu-architecture={architecture}", f"--fmad={fuses_products}".lower(), *_OPTIONS]
    return cached("cuda", f"{version()}{flags}{source}", lambda: _compiled(source, flags))


def _compiled(source: str, flags: Sequence[str]) -> bytes:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(str.encode, flags)])
        if failed:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelError(f"a kernel failed to compile for CUDA:\n{log.decode()}")
        binary = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
