"""Turns the records of MLX's exporter into nodes of the dialect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import mlx.core as mx

from mlx_kiln.frontends.mlx.arithmetic import BROADCASTING
from mlx_kiln.frontends.mlx.dialect import PREFIX, USER_KERNEL, argument, type_name
from mlx_kiln.frontends.mlx.user_kernels import Record, UserKernel
from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.graph import constant_node, result_node

_PASSING_ON = ("Copy", "Depends")
_PRODUCTS = ("Matmul", "AddMM", "QuantizedMatmul")


class Tape:
    """The primitives of a trace, and the exporter's names for its values."""

    def __init__(self, records: Sequence[Record]) -> None:
        whole = {record["type"]: record for record in records}
        self.inputs: list[str] = [name for name, *_ in whole["inputs"]["inputs"]]
        self.outputs: list[str] = [name for name, *_ in whole["outputs"]["outputs"]]
        self.primitives = [record for record in records if record["type"] == "primitive"]
        self._constants: dict[str, mx.array] = dict(whole["constants"]["constants"])
        self._makers = {name: x for x in self.primitives for name, *_ in x["outputs"]}

    def nodes(
        self,
        known: Mapping[str, Node],
        passed: Iterable[tuple[str, str]],
        kernel_of: Callable[[Record], UserKernel],
    ) -> dict[str, Node]:
        """By value. `known` are the inputs and weights; `passed`, modules' paths with values."""
        values = {name: _constant(x) for name, x in self._constants.items() if name not in known}
        values |= known
        owners, counts = self._owners(passed), Counter[str]()
        for record in self.primitives:
            operands = [values[self._read(record, i)] for i in range(len(record["inputs"]))]
            results = operands
            if record["name"] == "Depends" and record["inputs"][1:] == record["inputs"][:1]:
                record.update(name="StopGradient", inputs=record["inputs"][:1])
                del operands[1:]
            if record["name"] not in _PASSING_ON:
                source = f"{owners.get(id(record), '')}/{record['name']}".removeprefix("/")
                counts[source] += 1
                source += f"_{counts[source] - 1}" * (counts[source] > 1)
                node = _node(record, operands, source, kernel_of)
                results = [result_node(node, i) for i in range(len(record["outputs"]))]
            values.update(zip((name for name, *_ in record["outputs"]), results, strict=False))
        return values

    def _read(self, record: Record, index: int) -> str:
        """The value beneath an operand's broadcast, which would hide a scalar or a bias."""
        name, shape, dtype = record["inputs"][index]
        is_any = record["name"] in BROADCASTING or (record["name"], index) == ("AddMM", 2)
        is_mask = record["name"] == "ScaledDotProductAttention" and index == 3
        while (maker := self._makers.get(name)) and maker["name"] in ("Broadcast", "Full"):
            small, own_shape, own_dtype = maker["inputs"][0]
            is_batch = record["name"] in _PRODUCTS and own_shape[-2:] == shape[-2:]
            if own_dtype != dtype or not (is_any or is_mask or is_batch):
                break
            name = small
        return str(name)

    def _owners(self, passed: Iterable[tuple[str, str]]) -> dict[int, str]:
        """A primitive belongs to the first module that hands on a value which depends on it."""
        owners: dict[int, str] = {}
        for path, value in passed:
            waiting = [value]
            while waiting:
                maker = self._makers.get(waiting.pop())
                if maker and id(maker) not in owners:
                    owners[id(maker)] = path
                    waiting += [name for name, *_ in maker["inputs"]]
        return owners


def _constant(array: mx.array) -> Node:
    if array.dtype == mx.complex64:
        mx.eval(array := mx.stack([array.real, array.imag], -1))
    return constant_node(Constant.borrowed(array))


def _node(
    record: Record, operands: Sequence[Node], source: str, kernel_of: Callable[[Record], UserKernel]
) -> Node:
    op = PREFIX + record["name"]
    own = {"launch": kernel_of(record)} if op == USER_KERNEL else {}
    attrs = {
        **(own or {"arguments": argument(record["arguments"])}),
        "takes": tuple(type_name(dtype) for *_, dtype in record["inputs"]),
        "gives": tuple(type_name(dtype) for *_, dtype in record["outputs"]),
        "shapes": tuple(tuple(shape) for _, shape, _ in record["outputs"]),
    }
    return Node(op, tuple(operands), attrs, sources=(source,))
