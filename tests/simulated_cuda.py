"""Runs the plans that are made for `cuda` on the simulator, with a stand-in for Hopper's assembly.

That checks their choices and their index arithmetic without a GPU.
"""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx

from mlx_kiln.runtime import targets
from mlx_kiln.runtime.targets import host
from mlx_kiln.runtime.targets.host import binary

STAND_IN = Path(__file__).with_suffix(".h").read_text(encoding="utf-8")
HOPPER_HEADER = "// The swizzled layout"
ALIGNMENT_BYTES = 1024


def without_assembly(launch):
    kernel = launch.kernel
    if not launch.shared_bytes:
        return launch
    half = "bfloat16_t" if ".bf16.bf16" in kernel.header else "float16_t"
    header = kernel.header[: kernel.header.index(HOPPER_HEADER)] + STAND_IN.replace("HALF", half)
    header = header.replace("IS_TRANSPOSED", str(", 1, 1;" in kernel.header).lower())
    declared = f"threadgroup float tile[{(launch.shared_bytes - ALIGNMENT_BYTES) // 4}];"
    body = kernel.body.replace("float* const tile = kiln_shared_memory();", declared)
    body = re.sub(r"float\* const own_pair|float2\*", r"threadgroup \g<0>", body)
    body = re.sub(r"kiln_stage<\w+>", "kiln_stage", body)
    # Padding's address is never read.
    body = re.sub(r"reinterpret_cast<const device \w+\*>\(out0\)", "nullptr", body)
    return replace(launch, kernel=replace(kernel, header=header, body=body), shared_bytes=0)


def install(patch):
    def launchers(launches):
        return host.launchers([without_assembly(launch) for launch in launches])

    patch.setitem(targets._MODULES, "cuda", SimpleNamespace(launchers=launchers))
    patch.setattr(targets, "available", lambda: ["cuda", "host"])
    patch.setattr(targets, "replays", lambda _: False)
    patch.setattr(mx, "gpu", mx.cpu)
    patch.setattr(binary, "THREADGROUP_BYTES", 227 * 1024)
