"""The op table, in which each op is declared once: its types, its meaning and its traits."""

from __future__ import annotations

import enum
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.types import TensorType, TypeMismatchError

if TYPE_CHECKING:
    from mlx_kiln.ir.builder import Builder
    from mlx_kiln.ir.rows import Part, Rows

TypeRule = Callable[..., TensorType | tuple[TensorType, ...]]
Meaning = TypeVar("Meaning", bound=Callable[..., Any])
Expansion = Callable[["Builder", Node, Sequence[Node]], Sequence[Node]]


class Kind(enum.Enum):
    """How an op takes part in fusion."""

    ELEMENTWISE = enum.auto()
    INDEX_MAP = enum.auto()
    """Each element of the result is a copy of one element of an operand, or a fill value."""
    ANCHOR = enum.auto()
    """Any other op. A step has at most one, and its variant says what else may join the step."""


def temporaries(count: int, *, widens: bool = False) -> Callable[[Node], int]:
    """The scratch of a meaning that makes `count` tensors as large as the op's largest.

    One that `widens` computes in float32, and so also copies a half operand and its result.
    """

    def scratch(node: Node) -> int:
        largest = max((node, *node.inputs), key=lambda x: x.type.nbytes).type
        is_widened = widens and largest.dtype.is_half
        return (count + 2) * largest.wide_bytes if is_widened else count * largest.nbytes

    return scratch


_USUAL_SCRATCH = temporaries(4)


@dataclass(frozen=True)
class OpDef:
    """An op. `infer` takes the operands' types and `meaning` their arrays; both take attributes.

    The meaning, in stock MLX ops, serves constant folding, the stock variant and the gradient.
    Its keyword-only parameters declare the attributes and their types.
    """

    infer: TypeRule
    meaning: Callable[..., Any]
    kind: Kind = Kind.ANCHOR
    formula: str = ""
    """For an elementwise op, its Metal expression on floats."""
    smooth: bool = True
    """False if rounding an operand can change the result by a whole step."""
    magnitude: Callable[..., float] | None = None
    """A bound on the result's absolute value, from bounds on the operands'."""
    needs_digits: bool = False
    """Its first operand is an angle or a position, whose absolute error is what counts."""
    commutative: bool = False
    view: bool = False
    """MLX can return the result without moving any data."""
    strided: bool = False
    """MLX's result is not laid out in the order of its axes."""
    side_operands: bool = False
    """The operands after the first are tables or weights, with types of their own."""
    scales_channels: bool = False
    """The result is linear in its per-channel operands, so a later scale folds into them."""
    costly: bool = False
    """Its result is better stored than computed twice."""
    expands: bool = False
    """Its result stands for a weight that stays packed, so it is never folded into a constant."""
    multiplies: Callable[[Node], int] | None = None
    """For a product, how many it takes when done directly."""
    part: Callable[[Node, Rows], Part | None] | None = None
    """For an op that is local in space, how it makes some rows of its result."""
    tabulates_rows: bool = False
    """Its `part` looks rows up in a table, and so may follow no pattern."""
    in_place: bool = False
    """MLX writes the result into the first operand's buffer, if nothing else holds that."""
    scratch: Callable[[Node], int] = _USUAL_SCRATCH
    """A bound on the bytes that the meaning allocates besides its results."""

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Each attribute's annotation. The key "**" stands for any further name."""
        if not inspect.isfunction(self.meaning):
            return {}
        hints, spec = get_type_hints(self.meaning), inspect.getfullargspec(self.meaning)
        others = {"**": hints[spec.varkw]} if spec.varkw in hints else {}
        return {name: hints[name] for name in spec.kwonlyargs} | others

    @cached_property
    def checks(self) -> dict[str, Callable[[object], bool]]:
        """For each of `attributes`, whether a value may be given for it."""
        return {name: _check_of(annotation) for name, annotation in self.attributes.items()}


OPS: dict[str, OpDef] = {}

DIALECT_OPS: dict[str, Expansion] = {}
"""Frontends' own ops. Each expands into `OPS` once the types of its operands are known."""

LEAVES = ("input", "constant", "absent")
"""Nodes without operands. `absent` stands for an optional operand of a dialect op."""

_NO_TRAITS = OpDef(lambda: (), list)


def op(
    name: str, infer: TypeRule, kind: Kind = Kind.ANCHOR, **traits: Any
) -> Callable[[Meaning], Meaning]:
    """Declare an op by decorating its meaning. The traits are fields of `OpDef`."""

    def declare(meaning: Meaning) -> Meaning:
        OPS[name] = OpDef(infer, meaning, kind, **traits)
        return meaning

    return declare


def traits(node: Node) -> OpDef:
    return OPS.get(node.op, _NO_TRAITS)


def ops_that(has_trait: Callable[[OpDef], object]) -> tuple[str, ...]:
    return tuple(name for name, definition in OPS.items() if has_trait(definition))


def kind_of(node: Node) -> Kind | None:
    """None for a node that computes nothing, such as a constant."""
    return OPS[node.op].kind if node.op in OPS else None


def is_local(node: Node) -> bool:
    """Whether each result comes from one element of each operand."""
    return kind_of(node) in (Kind.ELEMENTWISE, Kind.INDEX_MAP)


def is_view(node: Node) -> bool:
    return traits(node).view


def multiplies(node: Node) -> int:
    count = traits(node).multiplies
    return count(node) if count else 0


def infer_types(
    name: str, inputs: Sequence[Node], attrs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    """Check an op's attributes and operands, and return the types of its results."""
    return _inferred(name, tuple([x.types[0] for x in inputs]), *attrs.items())


def recall_types(
    name: str, inputs: Sequence[Node], attrs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    """Like `infer_types`, but once for equal arguments, so 1.0 may pass for the attribute 1."""
    infer = _inferred if "body" in attrs else _recalled  # a body would keep its weights alive
    return infer(name, tuple([x.types[0] for x in inputs]), *attrs.items())


def _inferred(
    name: str, operands: tuple[TensorType, ...], *attrs: tuple[str, Any]
) -> tuple[TensorType, ...]:
    checks = OPS[name].checks
    for key, value in attrs:
        check = checks.get(key) or checks.get("**")
        if check is None:
            raise TypeMismatchError(f"{name} has no attribute {key!r}")
        if not check(value):
            raise TypeMismatchError(f"{name} cannot take {key}={value!r}")
    types = OPS[name].infer(*operands, **dict(attrs))
    return types if isinstance(types, tuple) else (types,)


_recalled = lru_cache(8192)(_inferred)


def _check_of(annotation: Any) -> Callable[[object], bool]:
    """Return a function that says whether a value has an attribute's type."""
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        each = _check_of(options[0])
        return lambda value: isinstance(value, tuple) and all(map(each, value))
    if origin is UnionType:
        checks = list(map(_check_of, options))
        return lambda value: any(check(value) for check in checks)
    if origin is Literal:
        return options.__contains__
    alike = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}
    kind = alike.get(annotation, annotation)
    return lambda value: type(value) is annotation or isinstance(value, kind)
