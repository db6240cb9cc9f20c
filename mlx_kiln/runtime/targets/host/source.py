"""The complete function that MLX would hand to Apple's compiler. Needs no compiler and no Mac."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.runtime.targets import metal


def complete_source(launch: Launch) -> str:
    """The kernel's header, the signature that MLX writes for this launch, and the body."""
    records: list[dict[str, Any]] = []
    placeholders = [mx.zeros(operand.shape, operand.dtype.mlx) for operand in launch.operands]
    call = metal.launcher(launch)
    # MLX refuses to export a function of no arrays, and a kernel may have no operands.
    mx.export_function(records.append, lambda _, *arrays: call(*arrays), mx.array(0), *placeholders)
    (kernel,) = (record for record in records if record.get("name") == "CustomKernel")
    return str(kernel["arguments"][1])
