"""Turns an outline into nodes of the `mlx.*` dialect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.mlx.arithmetic import BROADCASTING
from mlx_kiln.frontends.mlx.dialect import PREFIX, USER_KERNEL, argument
from mlx_kiln.frontends.mlx.outline import LEAF, Op, Outline, Result
from mlx_kiln.frontends.mlx.tape import REPLACE, Tape
from mlx_kiln.frontends.mlx.user_kernels import UserKernel, user_kernel
from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.graph import constant_node, result_node
from mlx_kiln.ir.table import DIALECT_OPS
from mlx_kiln.ir.types import to_numpy

_PRODUCTS = ("Matmul", "AddMM", "QuantizedMatmul")
_kernels: dict[Any, UserKernel | None] = {}
"""By a kernel's arguments and its operands' types, since finding one takes an export to a file."""


def obstacle_in(tape: Tape, arrays: Sequence[mx.array]) -> str:
    """The name of a primitive behind the arrays that cannot be imported, if there is one."""
    for record in () if tape.obstacle else tape.primitives:
        op = PREFIX + record["name"]
        if op == USER_KERNEL:
            shapes = tuple(shape for _, shape, _ in record["outputs"])
            if (key := (argument(record["arguments"]), shapes)) not in _kernels:
                _kernels[key] = user_kernel(record, arrays)
            if _kernels[key] is None:
                return f"{record['name']} {record['arguments'][0]!r}"
        elif op not in DIALECT_OPS and record["name"] != "Depends":
            return str(record["name"])
    return tape.obstacle


def imported(
    outline: Outline, tape: Tape, known: Mapping[int, Node], owners: Mapping[int, str]
) -> list[Node]:
    """The outline's outputs. `known` has its inputs and weights, and the rest is as in the tape."""
    nodes: list[list[Node]] = []
    counts = Counter[str]()
    for index, op in enumerate(outline.ops):
        if op.name == LEAF or (op.name == "Arange" and index in known):
            nodes.append([known.get(index) or _constant(outline.array(tape, index))])
            continue
        reads = (_beneath_broadcasts(outline, op, i) for i in range(len(op.operands)))
        operands = [nodes[maker][result] for maker, result in reads]
        if op.name == "Depends":
            nodes.append(operands)
            continue
        takes = [outline.ops[maker].results[result][1] for maker, result in op.operands]
        if index in known:
            op, operands, takes = _dynamic(op), [*operands, known[index]], [*takes, "i32"]
        elif op.arguments is None:
            op = _placed(outline, op, tape.offsets[outline.names[index]])
        source = f"{owners.get(index, '')}/{op.name}".removeprefix("/")
        counts[source] += 1
        source += f"_{counts[source] - 1}" * (counts[source] > 1)
        shapes, gives = zip(*op.results, strict=True)
        attrs: dict[str, Any] = {"arguments": op.arguments}
        if PREFIX + op.name == USER_KERNEL:
            attrs = {"launch": _kernels[op.arguments, shapes]}
        attrs |= {"takes": tuple(takes), "gives": gives, "shapes": shapes}
        node = Node(PREFIX + op.name, tuple(operands), attrs, sources=(source,))
        nodes.append([result_node(node, i) for i in range(len(op.results))])
    return [nodes[maker][result] for maker, result in outline.outputs.values()]


def _placed(outline: Outline, op: Op, offset: tuple[Any, ...]) -> Op:
    """The op with the arguments that this offset gives it."""
    if op.name == "Arange":
        return op._replace(arguments=offset)
    is_update = op.name == "SliceUpdate"
    shape, _ = outline.type_of(op.operands[1]) if is_update else op.results[0]
    bounds = offset, tuple(map(sum, zip(offset, shape, strict=True))), (1,) * len(shape)
    return op._replace(arguments=(REPLACE, *bounds) if is_update else bounds)


def _dynamic(op: Op) -> Op:
    """The slice or the update that takes its offset as a last operand."""
    shape, _ = op.results[0]
    axes = tuple(range(len(shape)))
    return op._replace(
        name=f"Dynamic{op.name}", arguments=(axes, shape) if op.name == "Slice" else (axes,)
    )


def _beneath_broadcasts(outline: Outline, op: Op, position: int) -> Result:
    """An operand without its broadcast, which would hide a scalar or a bias."""
    shape, dtype = outline.type_of(value := op.operands[position])
    is_any = op.name in BROADCASTING or (op.name, position) == ("AddMM", 2)
    is_mask = op.name == "ScaledDotProductAttention" and position == 3
    while (maker := outline.ops[value[0]]).name in ("Broadcast", "Full"):
        own_shape, own_dtype = outline.type_of(maker.operands[0])
        is_batch = op.name in _PRODUCTS and own_shape[-2:] == shape[-2:]
        if own_dtype != dtype or not (is_any or is_mask or is_batch):
            break
        value = maker.operands[0]
    return value


def as_pairs(array: mx.array) -> mx.array:
    """The array as the IR holds it: a complex one gains an axis of its two parts."""
    return array[..., None].view(mx.float32) if array.dtype == mx.complex64 else array


def _constant(array: mx.array) -> Node:
    mx.eval(array := as_pairs(array))
    # A scalar has been read already, and a copy on the GPU would mean a wait for each.
    return constant_node(Constant.borrowed(array) if array.ndim else Constant.of(to_numpy(array)))
