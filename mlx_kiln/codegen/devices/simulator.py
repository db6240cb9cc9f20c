"""The `host` target, which chooses as an Apple GPU does, but allocates as MLX does on a CPU."""

from __future__ import annotations

import math
from dataclasses import replace

import mlx.core as mx

from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.codegen.devices.base import unfolded_size
from mlx_kiln.codegen.devices.thresholds import Threshold
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node


class Simulator(Apple):
    """The CPU, standing in for a Mac."""

    name = "host"
    defaults = Apple.defaults | {
        "memory.window_bytes": Threshold(0, "exact: a launch runs at once"),
        "memory.page_bytes": Threshold(4096, "exact: MLX's allocator"),
    }
    rounds_to_pages = False
    imitates_attention_kernel = True

    @classmethod
    def is_present(cls) -> bool:
        return False

    @classmethod
    def limits(cls) -> dict[str, int]:
        return {"memory.working_set_bytes": mx.get_memory_limit()}

    def conv_work(self, conv: Node) -> list[Work]:
        (x, weight), low, high = conv.inputs, conv.attrs["low"], conv.attrs["high"]
        sides = zip(x.shape[1:-1], low, high, strict=True)
        padded = x.shape[0] * math.prod(map(sum, sides)) * x.shape[-1] * (1 + (low != high))
        elements = unfolded_size(conv) + padded + x.size + 2 * weight.size + 2 * conv.size
        scratch = Work(0, launches=0, scratch_bytes=max(4, conv.dtype.itemsize) * elements)
        return [*(replace(work, scratch_bytes=0) for work in super().conv_work(conv)), scratch]

    def product_work(self, call: Node, plain: Work) -> Work:
        x, work = call.inputs[0], super().product_work(call, plain)
        is_copied = x.op == "stack_rows" and x.attrs["window"] > 1  # its rows overlap
        return replace(work, scratch_bytes=work.scratch_bytes + is_copied * x.type.nbytes)

    def packed_partials(self, call: Node) -> int:
        return 0

    def expansion_scratch(self, size: int, bits: int) -> int:
        """Return the scratch of MLX's ops on a CPU, which is more if codes straddle bytes."""
        return (32 if 8 % bits else 10) * size

    def streams_attention(self, node: Node) -> bool:
        return False
