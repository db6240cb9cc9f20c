"""The op table, in which each op is declared once."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.types import TensorType

if TYPE_CHECKING:
    from mlx_kiln.ir.builder import Builder

TypeRule = Callable[..., TensorType | tuple[TensorType, ...]]
Meaning = TypeVar("Meaning", bound=Callable[..., Any])
Expansion = Callable[["Builder", Node, Sequence[Node]], Sequence[Node]]


class Kind(enum.Enum):
    """How an op takes part in fusion."""

    ELEMENTWISE = enum.auto()
    INDEX_MAP = enum.auto()
    """Each element of the result is a copy of one element of an operand, or a fill value."""
    ANCHOR = enum.auto()
    """Has a generated kernel, which takes elementwise ops and index maps into itself."""
    OPAQUE = enum.auto()


@dataclass(frozen=True, slots=True)
class OpDef:
    """`infer` takes the operands' types and `meaning` their arrays; both take the attributes.

    The meaning, in stock MLX ops, serves constant folding, the stock lowering and the gradient.
    """

    infer: TypeRule
    meaning: Callable[..., Any]
    kind: Kind = Kind.OPAQUE
    view: bool = False
    """MLX can return the result without moving any data."""
    formula: str = ""
    """For an elementwise op, its Metal expression on floats."""
    smooth: bool = True
    """False if rounding an operand can change the result by a whole step."""


OPS: dict[str, OpDef] = {}

DIALECT_OPS: dict[str, Expansion] = {}
"""Frontends' own ops. Each expands into `OPS` once the types of its operands are known."""

LEAVES = ("input", "constant", "absent")
"""Nodes without operands. `absent` stands for an optional operand of a dialect op."""


def op(
    name: str, infer: TypeRule, kind: Kind = Kind.OPAQUE, *, view: bool = False
) -> Callable[[Meaning], Meaning]:
    """Declare an op by decorating its meaning."""

    def declare(meaning: Meaning) -> Meaning:
        OPS[name] = OpDef(infer, meaning, kind, view)
        return meaning

    return declare


def kind_of(node: Node) -> Kind:
    return OPS[node.op].kind if node.op in OPS else Kind.OPAQUE


def is_view(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].view


def infer_types(name: str, inputs: Sequence[Node], attrs: dict[str, Any]) -> tuple[TensorType, ...]:
    types = OPS[name].infer(*(operand.type for operand in inputs), **attrs)
    return types if isinstance(types, tuple) else (types,)
