"""What codegen hands to a target: kernel text, and the geometry of one launch."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from mlx_kiln.ir import DType, TensorType

SIZES = "kiln_sizes"
"""The last input of every kernel: the launch's `sizes`, as int32."""

MIN_ELEMENTS = 8
"""MLX puts a smaller input in another address space."""


@dataclass(frozen=True)
class Kernel:
    """The arguments of `mx.fast.metal_kernel`. `inputs` leaves out `SIZES`."""

    family: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    body: str
    header: str = ""
    dtypes: tuple[DType, ...] = ()
    """Those of its buffers. The text may not name them, but each set is built apart."""

    @cached_property
    def name(self) -> str:
        """A name that holds a digest of the kernel, since MLX caches by name."""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"kiln_{self.family}_{digest[:12]}"


@dataclass(frozen=True)
class Launch:
    """One dispatch of a kernel, on a one-dimensional grid."""

    kernel: Kernel
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    sizes: tuple[int, ...]
    threads: int
    """In the whole grid."""
    threadgroup: int
    shared_bytes: int = 0
    """Threadgroup memory beyond what the text declares, which only CUDA can give."""
