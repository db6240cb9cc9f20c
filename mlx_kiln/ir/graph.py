"""Nodes and graphs. Both are immutable: a pass builds a new graph that shares what it kept."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, Final, TypeVar

from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.notes import Notes
from mlx_kiln.ir.types import DType, Shape, TensorType

_Value = TypeVar("_Value")
_inputs_of = attrgetter("inputs")
_NO_NOTES = Notes()


@dataclass(frozen=True, slots=True)
class Choice:
    """The name of the variant that will run a node, and why it was chosen."""

    variant: str
    reason: str


@dataclass(eq=False, init=False, slots=True, repr=False)  # frozen, it would be far slower to make
class Node:
    """An op applied to operands, and also the SSA value of its first result.

    Further results are read through `result` nodes. A node in a frontend's own dialect has no
    `types` until the graph is specialised.
    """

    op: Final[str]
    inputs: Final[tuple[Node, ...]]
    attrs: Final[Mapping[str, Any]]
    types: Final[tuple[TensorType, ...]]
    sources: Final[tuple[str, ...]]
    """The names of the nodes in the model file that this node stands for."""
    choice: Final[Choice | None]
    is_constant: bool = field(init=False)
    type: TensorType = field(init=False)
    """That of its first result, as are those below. A node without types lacks them."""
    dtype: DType = field(init=False)
    shape: Shape = field(init=False)
    rank: int = field(init=False)
    size: int = field(init=False)

    def __init__(
        self,
        op: str,
        inputs: tuple[Node, ...] = (),
        attrs: Mapping[str, Any] | None = None,
        types: tuple[TensorType, ...] = (),
        sources: tuple[str, ...] = (),
        choice: Choice | None = None,
    ) -> None:
        self.op, self.inputs, self.attrs = op, inputs, {} if attrs is None else attrs
        self.types, self.sources, self.choice = types, sources, choice
        self.is_constant = op == "constant"
        if types:
            self.type = first = types[0]
            self.dtype, self.shape, self.size = first.dtype, first.shape, first.size
            self.rank = len(first.shape)

    @property
    def bodies(self) -> list[Graph]:
        """The graphs among its attributes, such as a branch's or a loop's."""
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    @property
    def constant(self) -> Constant:
        value: Constant = self.attrs["value"]
        return value

    @property
    def scalar(self) -> float | None:
        """The value of a one-element constant."""
        return float(self.constant.numpy().item()) if self.is_constant and self.size == 1 else None

    def reading(self, operands: tuple[Node, ...], choice: Choice | None = None) -> Node:
        """Return this node on other operands of the same types, and with any other choice."""
        if operands == self.inputs and not choice:
            return self
        return Node(self.op, operands, self.attrs, self.types, self.sources, choice or self.choice)

    def __repr__(self) -> str:
        return f"<{self.op} : {', '.join(map(str, self.types))}>"


def input_node(name: str, type_: TensorType) -> Node:
    return Node("input", (), {"name": name}, (type_,))


def constant_node(value: Constant) -> Node:
    return Node("constant", (), {"value": value}, (value.type,))


def result_node(node: Node, index: int) -> Node:
    """The value of one of a node's results."""
    if index == 0:
        return node
    return Node("result", (node,), {"index": index}, node.types[index : index + 1])


def maker_of(value: Node) -> Node:
    """The node of which a value is one result."""
    return value.inputs[0] if value.op == "result" else value


def sources_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple({name: None for node in nodes for name in node.sources})


def beneath_reshapes(node: Node) -> Node:
    while node.op == "reshape":
        node = node.inputs[0]
    return node


def ancestors(
    roots: Iterable[_Value],
    known: Container[_Value] = (),
    operands_of: Callable[[_Value], Iterable[_Value]] = _inputs_of,
) -> Iterator[_Value]:
    """The roots and all that they depend on, operands first, without entering `known`."""
    seen: set[_Value] = set()
    stack: list[tuple[_Value | None, Iterator[_Value]]] = [(None, iter(roots))]
    while stack:
        node, operands = stack[-1]
        for operand in operands:
            if operand not in seen and operand not in known:
                seen.add(operand)
                if not (further := operands_of(operand)):
                    yield operand
                    continue
                stack.append((operand, iter(further)))
                break
        else:
            stack.pop()
            if node is not None:
                yield node


def constants_of(graph: Graph) -> list[Constant]:
    """Those of its bodies too."""
    found: dict[Constant, None] = {}
    for value in (value for node in graph.nodes for value in node.attrs.values()):
        if isinstance(value, Constant | Graph):
            found |= dict.fromkeys(constants_of(value) if isinstance(value, Graph) else [value])
    return list(found)


def last_uses(uses: Sequence[Iterable[_Value]], kept: Iterable[_Value] = ()) -> list[list[_Value]]:
    """For each of a run of uses, the values that no later one needs, and that are not `kept`."""
    needed, dying = set(kept), []
    for values in reversed(uses):
        dying.append([value for value in dict.fromkeys(values) if value not in needed])
        needed.update(dying[-1])
    return dying[::-1]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model, or the body of a node. It holds only the nodes that its outputs depend on."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_names: tuple[str, ...] = ()
    notes: Notes = _NO_NOTES
    """A frontend's. Passes drop them."""

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node but the inputs, in the order in which they run."""
        return tuple(ancestors(self.outputs, set(self.inputs)))

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in node.inputs:
                if not (own := users[operand]) or own[-1] is not node:
                    own.append(node)
        return users

    @cached_property
    def has_twins(self) -> bool:
        """Whether two nodes apply the same op to the same operands."""
        distinct = {(x.op, x.inputs, x.choice, *x.attrs.items()) for x in self.nodes}
        return len(distinct) < len(self.nodes)

    @cached_property
    def structure(self) -> str:
        """Text that is equal for graphs which differ only in their names and their weights."""
        numbers = {x: number for number, x in enumerate((*self.inputs, *self.nodes))}
        lines = [str(x.type) for x in self.inputs]
        for x in self.nodes:
            if x.is_constant:
                attrs: object = x.scalar
            else:
                attrs = x.attrs
                if x.op in ("fusion", "pullback"):
                    attrs = x.attrs["body"].structure, x.attrs.get("wanted")
            lines.append(f"{x.op} {[numbers[y] for y in x.inputs]} {attrs} {x.type}")
        return f"{lines} {[numbers[x] for x in self.outputs]}"

    def spelling(self, number_of: Callable[[Constant], int]) -> str:
        """Return text that tells it from any other graph, with each constant as its number."""
        numbers = {x: number for number, x in enumerate((*self.inputs, *self.nodes))}

        def spelt(value: object) -> object:
            if isinstance(value, Graph):
                return value.spelling(number_of)
            return f"@{number_of(value)}" if isinstance(value, Constant) else value

        lines = [
            f"{x.op} {[numbers[y] for y in x.inputs]} {[(k, spelt(v)) for k, v in x.attrs.items()]}"
            f" {' '.join(map(str, x.types))} {x.sources} {x.choice}"
            for x in numbers
        ]
        return f"{lines} {[numbers[x] for x in self.outputs]} {self.output_names}"

    @property
    def input_types(self) -> dict[str, TensorType]:
        return {node.attrs["name"]: node.type for node in self.inputs}

    @cached_property
    def _output_set(self) -> frozenset[Node]:
        return frozenset(self.outputs)

    def is_output(self, node: Node) -> bool:
        return node in self._output_set

    def use_count(self, node: Node) -> int:
        return len(self.users[node]) + (node in self._output_set)

    def depths(self, counts: Callable[[Node], object]) -> dict[Node, int]:
        """For each value, the most nodes that count on a path to it, itself included."""
        depths = dict.fromkeys(self.inputs, 0)
        for x in self.nodes:
            depths[x] = bool(counts(x)) + max(map(depths.__getitem__, x.inputs), default=0)
        return depths

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return Graph(self.inputs, tuple(outputs), self.output_names)

    def mapped(
        self,
        rebuild: Callable[[Node, tuple[Node, ...]], Node],
        inputs: Iterable[Node] | None = None,
    ) -> Graph:
        """Each node in turn gives way to `rebuild(node, its new operands)`."""
        inputs = self.inputs if inputs is None else tuple(inputs)
        new = dict(zip(self.inputs, inputs, strict=True))
        find = new.__getitem__
        for node in self.nodes:
            new[node] = rebuild(node, tuple(map(find, node.inputs)))
        return Graph(inputs, tuple(new[output] for output in self.outputs), self.output_names)

    def with_choices(self, choices: Mapping[Node, Choice]) -> Graph:
        return self.mapped(lambda x, new: x.reading(new, choices.get(x)))

    def __str__(self) -> str:
        from mlx_kiln.ir.printer import print_graph  # the printer imports this module

        return print_graph(self)
