"""Reads the text form that `printer` writes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_kiln.errors import ModelError
from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.graph import Choice, Graph, Node, constant_node, input_node, sources_of
from mlx_kiln.ir.table import OPS, infer_types
from mlx_kiln.ir.types import DYNAMIC, DType, TensorType
from mlx_kiln.ir.verify import verify

if TYPE_CHECKING:
    from lark import Lark, Token

_GRAMMAR = r"""
    graph: "graph" "(" parameters ")" block
    parameters: _list{parameter}?
    parameter: VALUE type
    block: "{" nodes "return" _list{result}? "}"
    nodes: node*
    result: operand ["as" STRING]
    node: VALUE "=" WORD "(" operands ")" attrs types [choice] ["of" block] sources
    operands: _list{operand}?
    ?operand: VALUE | WEIGHT | ABSENT | literal
    attrs: ("{" _list{attr} "}")?
    attr: WORD "=" value
    ?value: NUMBER | STRING | WORD | WEIGHT | literal | graph | sequence
    sequence: "[" _list{value}? "]"
    literal: TYPE "(" _list{value}? ")"
    type: (":" TYPE)?
    types: (":" _list{TYPE})?
    choice: "using" WORD STRING
    sources: ("from" _list{STRING})?
    _list{item}: item ("," item)*

    VALUE: "%" (/[A-Za-z0-9_.]+/ | STRING)
    WEIGHT: "@" (/[A-Za-z0-9_.]+/ | STRING)
    TYPE.2: /(bool|[iu](8|16|32|64)|bf16|f(16|32|64))\[(\*|((\d+|\?)(,(\d+|\?))*)?)\]/
    NUMBER.2: /-?(inf\b|nan\b|\d+(\.\d*)?(e[-+]?\d+)?)/
    WORD: /[A-Za-z][A-Za-z0-9_.]*/
    ABSENT: "_"
    %import common.ESCAPED_STRING -> STRING
    %import common.WS
    %ignore WS
"""
_WORDS = {"true": True, "false": False, "null": None, **DType.__members__}


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, start="graph", parser="lalr")


def parse_graph(text: str, weights: Mapping[str, Constant] | None = None) -> Graph:
    """Parse and verify. Types that the text leaves out are inferred."""
    from lark import UnexpectedInput

    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        raise ModelError(f"line {error.line}, column {error.column}: invalid IR text") from error
    graph = _Reader(weights or {}).graph(tree)
    verify(graph)
    return graph


def _name(token: Token) -> str:
    name: str = json.loads(token[1:]) if token[1] == '"' else token[1:]
    return name


def parse_type(token: str) -> TensorType:
    dtype, sizes = token[:-1].split("[")
    if sizes == "*":
        return TensorType(DType[dtype], (), ranked=False)
    shape = tuple(DYNAMIC if size == "?" else int(size) for size in sizes.split(",") if size)
    return TensorType(DType[dtype], shape)


def _error(token: Token, problem: str) -> ModelError:
    return ModelError(f"line {token.line}, column {token.column}: {problem}")


class _Reader:
    def __init__(self, weights: Mapping[str, Constant]) -> None:
        self._weights = weights

    def graph(self, tree: Any) -> Graph:
        parameters, block = tree.children
        scope: dict[Any, Node] = {}
        for parameter in parameters.children:
            name, types = parameter.children
            scope[name] = Node(
                "input", (), {"name": _name(name)}, tuple(map(parse_type, types.children))
            )
        return self._block(block, scope)

    def _block(self, tree: Any, scope: dict[Any, Node]) -> Graph:
        inputs = tuple(scope.values())
        nodes, *results = tree.children
        for node in nodes.children:
            name = node.children[0]
            if name in scope:
                raise _error(name, f"{name} is defined twice")
            scope[name] = self._node(node, scope)
        outputs = tuple(self._operand(result.children[0], scope) for result in results)
        names = tuple(json.loads(result.children[1]) for result in results if result.children[1])
        return Graph(inputs, outputs, names)

    def _node(self, tree: Any, scope: dict[Any, Node]) -> Node:
        _, op, operands, pairs, declared, choice, block, origin = tree.children
        inputs = tuple(self._operand(operand, scope) for operand in operands.children)
        attrs = {str(pair.children[0]): self._value(pair.children[1]) for pair in pairs.children}
        sources = tuple(map(json.loads, origin.children))
        if block is not None:
            parameters = {
                spelling: input_node(f"in{index}", operand.type)
                for index, (spelling, operand) in enumerate(
                    zip(operands.children, inputs, strict=True)
                )
            }
            attrs["body"] = self._block(block, parameters)
            sources = sources_of(attrs["body"].nodes)
        types = tuple(map(parse_type, declared.children))
        if not types and op in OPS:
            try:
                types = infer_types(op, inputs, attrs)
            except (ValueError, TypeError, LookupError) as error:
                raise _error(op, f"invalid {op}: {error}") from error
        chosen = choice and Choice(str(choice.children[0]), json.loads(choice.children[1]))
        return Node(str(op), inputs, attrs, types, sources, chosen)

    def _operand(self, item: Any, scope: dict[Any, Node]) -> Node:
        if item not in scope:
            if getattr(item, "type", "") == "VALUE":
                raise _error(item, f"{item} is not defined")
            scope[item] = Node("absent") if item == "_" else constant_node(self._value(item))
        return scope[item]

    def _value(self, item: Any) -> Any:
        if hasattr(item, "children"):  # a tree, and no token
            if item.data == "graph":
                return self.graph(item)
            if item.data == "sequence":
                return tuple(map(self._value, item.children))
            return self._literal(*item.children)
        if item.type == "NUMBER":
            return int(item) if item.lstrip("-").isdigit() else float(item)
        if item.type == "STRING":
            return json.loads(item)
        table, key = (_WORDS, item) if item.type == "WORD" else (self._weights, _name(item))
        if key not in table:
            raise _error(item, f"{item} is not defined")
        return table[key]

    def _literal(self, spelled: Any, *elements: Any) -> Constant:
        type_ = parse_type(spelled)
        if not type_.is_static or len(elements) != type_.size:
            raise _error(spelled, f"{len(elements)} values do not fill {type_}")
        values = np.array([self._value(element) for element in elements], type_.dtype.numpy)
        return Constant.of(values.reshape(type_.shape))
