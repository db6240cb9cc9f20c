"""Runs kernels on an NVIDIA GPU: the Metal text, behind `metal_on_cuda.h`, through NVRTC.

`mx.fast.cuda_kernel` would compile MLX's own headers into each kernel, at ten times the cost.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import mlx.core as mx

from mlx_kiln import nvrtc
from mlx_kiln.codegen.kernel import SIZES, Launch
from mlx_kiln.ir import DType
from mlx_kiln.runtime.targets.metal import Launcher

_COMPATIBILITY = files(__package__).joinpath("metal_on_cuda.h").read_text(encoding="utf-8")
_THREADGROUP_ARRAY = re.compile(r"\bthreadgroup (?=\w+ \w+\[)")
_PACKED_LOAD = re.compile(r"kiln_fetch_packed\(\w+, (\w+)")
_INPUT = re.compile(r"\bin\d+\b")
_SHARED_BYTES = 226 * 1024
_RESIDENT_THREADS = {"winograd_input": 384}
"""To a core, for a family that would otherwise take registers that it can do without."""
_TYPES = {
    DType.f32: "float",
    DType.f16: "float16_t",
    DType.bf16: "bfloat16_t",
    DType.bool: "bool",
    DType.u8: "unsigned char",
    DType.u32: "uint",
    DType.i32: "int",
    DType.i64: "long",
}


def _with_wide_loads(body: str) -> str:
    """CUDA reads packed floats one by one, so aligned arrays get a copy of the body to themselves.

    A test before each load would keep the loads from being in flight together.
    """
    buffers = dict.fromkeys(_PACKED_LOAD.findall(body))
    if not buffers or "threadgroup_barrier" in body:
        return body
    if not all(map(_INPUT.fullmatch, buffers)):  # a load picks its buffer as it runs
        buffers = dict.fromkeys(_INPUT.findall(body))
    addresses = " | ".join(f"reinterpret_cast<ulong>({name})" for name in buffers)
    aligned = body.replace("kiln_fetch_packed", "kiln_fetch")
    return f"if (({addresses}) % 16 == 0) {{\n{aligned}}} else {{\n{body}}}\n"


def complete_source(launch: Launch) -> str:
    kernel = launch.kernel
    pointers = zip(
        (*kernel.inputs, *kernel.outputs), (*launch.operands, *launch.results), strict=True
    )
    sizes = [f"kiln_size{index}" for index in range(len(launch.sizes))]
    parameters = [
        f"{'const ' * (name in kernel.inputs)}{_TYPES[type_.dtype]}* __restrict__ {name}"
        for name, type_ in pointers
    ] + [f"int {size}" for size in sizes]
    resident = 2 if launch.shared_bytes <= _SHARED_BYTES // 2 else 1  # caps the registers
    resident = max(resident, _RESIDENT_THREADS.get(kernel.family, 0) // launch.threadgroup)
    text = (
        f"{kernel.header}\n"
        f'extern "C" __global__ void __launch_bounds__({launch.threadgroup}, {resident})\n'
        f"{kernel.name}({', '.join(parameters)}) {{\n"
        f"  const int {SIZES}[] = {{{', '.join([*sizes, '0'])}}};\n"
        f"{_THREADGROUP_ARRAY.sub('__shared__ __align__(16) ', _with_wide_loads(kernel.body))}}}\n"
    )
    text = re.sub(r"clang loop unroll_count\((\d+)\)", r"unroll \1", text)
    return _COMPATIBILITY + text.replace("clang loop unroll(full)", "unroll")


def compile_source(source: str, architecture: str) -> bytes:
    return nvrtc.cubin(source, architecture, fuses_products="fp contract(off)" not in source)


def _launcher(launch: Launch, cubin: bytes) -> Launcher:
    arguments: dict[str, Any] = {
        "name": launch.kernel.name,
        "compiled_source": cubin,
        "output_shapes": [result.shape for result in launch.results],
        "output_dtypes": [result.dtype.mlx for result in launch.results],
        "scalars": list(launch.sizes),
        "grid": (launch.threads, 1, 1),
        "threadgroup": (launch.threadgroup, 1, 1),
        "shared_memory": launch.shared_bytes,
        "ensure_row_contiguous": True,
    }
    return lambda *operands: mx.fast.precompiled_cuda_kernel(inputs=operands, **arguments)


def launchers(launches: Sequence[Launch]) -> list[Launcher]:
    if not launches:  # a plan of stock ops needs no NVRTC
        return []
    architecture = nvrtc.gpu_architecture()
    sources = [complete_source(launch) for launch in launches]  # each for its threadgroup's size
    distinct = dict.fromkeys(sources)
    nvrtc.version()  # loads the library from this thread, which outlives the pool's
    with ThreadPoolExecutor() as pool:
        built = pool.map(lambda source: compile_source(source, architecture), distinct)
        cubins = dict(zip(distinct, built, strict=True))
    return [_launcher(x, cubins[source]) for x, source in zip(launches, sources, strict=True)]
