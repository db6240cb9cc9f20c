"""Checks that the ranks of a group are about to do the same thing."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import mlx.core as mx

from mlx_kiln.codegen.program import Program
from mlx_kiln.errors import InputError
from mlx_kiln.ir.ops.collective import gathered
from mlx_kiln.runtime.executor import Function


def in_agreement(run: Function, program: Program, group: mx.distributed.Group) -> Function:
    """Ranks with different exchanges would hang, and with different inputs would mix them."""
    exchanges = [step.node for step in program.steps if step.node.op == "all_gather"]
    types = [node.type for node in (*program.inputs, *exchanges, *program.outputs)]
    digest = mx.array(zlib.crc32(" ".join(map(str, types)).encode()), mx.uint32)

    def checked(inputs: Sequence[mx.array]) -> list[mx.array]:
        checksum = sum(map(_checksum, inputs), mx.array(0, mx.uint32))
        everyone = gathered(mx.stack([digest, checksum])[None], group)
        same_plan, same_inputs = map(bool, (everyone == everyone[0]).all(0))
        if not same_plan:
            raise InputError(
                "the ranks have different plans. Give each the same model, shapes and options, "
                "and a memory_limit if the machines differ"
            )
        if not same_inputs:
            raise InputError("the ranks have different inputs. Give each the whole of every input")
        return run(inputs)

    return checked


def _checksum(array: mx.array) -> mx.array:
    """Of the bytes, so that it is exact on any device."""
    with mx.stream(mx.cpu if array.dtype == mx.float64 else mx.default_device()):
        return mx.stop_gradient(array).flatten().view(mx.uint8).sum()
