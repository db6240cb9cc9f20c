"""Parses MLIR text, in custom or generic form, into records of the generic form."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken, v_args
from lark.exceptions import VisitError

from mlx_kiln.errors import ModelError
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import DYNAMIC

MAX_BYTES = 4 * 2**20
MAX_NESTING = 32
_MAX_NUMBER_LENGTH = 400
_ELEMENT_TYPES = ("f32", "f16", "i32")

_GRAMMAR = r"""
    start: (alias | _operation)*
    alias: TYPE_NAME "=" _type | ATTRIBUTE_NAME "=" _attribute
    _operation: module | function | give | generic | custom

    module: MODULE [SYMBOL] ["attributes" table] region
    function: FUNCTION SYMBOL "(" arguments ")" ["->" outputs] ["attributes" table] region
    give: RETURN values [":" types]
    generic: results STRING "(" values ")" ["<" table ">"] [regions] [table] ":" signature
    custom: results OP [SYMBOL] values [table] ":" (signature | short_signature)
    regions: "(" _list{region} ")"
    region: "{" [LABEL "(" arguments ")" ":"] _operation* "}"
    arguments: _list{argument}?
    argument: VALUE ":" _type
    results: (_list{result} "=")?
    result: VALUE [":" COUNT]
    values: _list{VALUE}?

    signature: _several "->" outputs
    short_signature: one ["->" outputs]
    ?outputs: one | _several
    _several: "(" types ")"
    one: _type
    types: _list{_type}?
    _type: tensor | named_type
    tensor: "tensor" "<" (SIZE "x")* ELEMENT ">"
    named_type: TYPE_NAME ["<" fields ">"] -> named
    fields: _list{field}
    field: [WORD "="] (WORD | NUMBER)

    table: "{" _list{entry}? "}"
    entry: (WORD | STRING) "=" _attribute
    _attribute: number | text | sequence | array | named | table | signature
    number: NUMBER [":" WORD]
    text: STRING | SYMBOL
    sequence: "[" _list{_attribute}? "]"
    array: "array" "<" WORD (":" _list{NUMBER})? ">"
    named: ATTRIBUTE_NAME ["<" fields ">"]
    _list{item}: item ("," item)*

    MODULE: "module" | "builtin.module"
    FUNCTION: "func.func"
    RETURN: "return" | "func.return"
    OP: "lattice." WORD
    VALUE: /%[\w$.-]+(#[0-9]{1,9})?/
    SYMBOL: "@" (WORD | STRING)
    LABEL: /\^[\w$.-]+/
    TYPE_NAME: "!" WORD
    ATTRIBUTE_NAME: "#" WORD
    WORD: /[A-Za-z_][\w$.]*/
    ELEMENT: /[a-z]+[0-9]*/
    SIZE: /\?|[0-9]{1,9}/
    COUNT: /[0-9]{1,2}/
    NUMBER: /0x[0-9A-Fa-f]+|-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?/
    STRING: /"(?:[^"\\\n]|\\["\\nt]|\\[0-9A-Fa-f]{2})*"/
    %ignore /\s+|\/\/[^\n]*/
"""


@dataclass(frozen=True)
class Named:
    """A type or an attribute of the dialect. Its fields are `word` or `key = word`."""

    name: str
    fields: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(self.fields)}>"


Type = TensorType | Named


@dataclass(frozen=True)
class Signature:
    operands: list[Type]
    results: list[Type]


@dataclass(frozen=True)
class Region:
    arguments: list[tuple[Token, Type]]
    operations: list[Operation]


@dataclass(frozen=True)
class Operation:
    name: str
    place: Token
    signature: Signature
    attrs: dict[str, Any] = field(default_factory=dict)
    operands: list[Token] = field(default_factory=list)
    results: list[tuple[Token, int]] = field(default_factory=list)
    """Each name, and how many results it stands for."""
    regions: list[Region] = field(default_factory=list)


def error_at(place: Token | UnexpectedInput, problem: str) -> ModelError:
    return ModelError(f"line {place.line}, column {place.column}: {problem}")


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


def parse(data: bytes) -> list[Operation]:
    if len(data) > MAX_BYTES:
        raise ModelError(f"the text is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
        parser: Any = _parser().parse_interactive(text)
        depth, token = 0, None
        for token in parser.iter_parse():
            depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
            if depth > MAX_NESTING:
                raise error_at(token, f"brackets nest deeper than the limit of {MAX_NESTING}")
        return _Records().transform(parser.feed_eof(token))
    except UnicodeDecodeError as error:
        raise ModelError(f"byte {error.start} is not UTF-8 text") from error
    except UnexpectedInput as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        found = text[error.pos_in_stream :][:24].split("\n")[0]
        raise error_at(error, "the text ends early" if ended else f"unexpected {found!r}") from None
    except VisitError as error:
        raise error.orig_exc from None


def _unquoted(token: Token) -> str:
    """The text of a word, a symbol or a string, whose escapes stand for bytes."""
    text = token.removeprefix("@")
    if not text.startswith('"'):
        return text
    escaped = re.sub(r'\\(?:["\\nt]|(..))', lambda m: rf"\x{m[1]}" if m[1] else m[0], text[1:-1])
    return (
        codecs.decode(escaped.encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
    )


def _number(token: Token, type_name: str | None) -> float:
    if len(token) > _MAX_NUMBER_LENGTH:
        raise error_at(token, f"a number is over the limit of {_MAX_NUMBER_LENGTH} characters")
    if not token.startswith("0x"):
        return int(token) if token.lstrip("-").isdigit() else float(token)
    if type_name not in ("f16", "f32", "f64"):
        return int(token, 16)
    dtype = DType[type_name]  # the bits of a float, which is how MLIR writes an infinity
    if int(token, 16) >> 8 * dtype.itemsize:
        raise error_at(token, f"{token} has too many bits for {dtype}")
    return float(np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype.numpy))


@v_args(inline=True)
class _Records(Transformer[Token, list[Operation]]):
    """Has a method for each rule of the grammar."""

    def __init__(self) -> None:
        super().__init__()
        self._aliases: dict[str, Any] = {}

    def _listed(self, *items: Any) -> list[Any]:
        return list(items)

    regions = arguments = results = values = one = types = fields = sequence = _listed

    def _paired(self, name: Token, value: Any) -> tuple[Token, Any]:
        return name, value

    argument = entry = _paired

    def start(self, *items: Operation | None) -> list[Operation]:
        return [item for item in items if item]

    def alias(self, name: Token, value: Any) -> None:
        if name in self._aliases:
            raise error_at(name, f"{name} is defined twice")
        self._aliases[name] = value

    def module(self, place: Token, _: Any, attrs: Any, region: Region) -> Operation:
        return Operation("builtin.module", place, Signature([], []), attrs or {}, regions=[region])

    def function(
        self, place: Token, symbol: Token, arguments: Any, results: Any, _: Any, region: Region
    ) -> Operation:
        signature = Signature([type_ for _, type_ in arguments], results or [])
        attrs = {"sym_name": _unquoted(symbol), "function_type": signature}
        body = Region(arguments + region.arguments, region.operations)
        return Operation("func.func", place, Signature([], []), attrs, regions=[body])

    def give(self, place: Token, values: list[Token], types: list[Type] | None) -> Operation:
        return Operation("func.return", place, Signature(types or [], []), operands=values)

    def generic(self, results: Any, name: Token, values: Any, *rest: Any) -> Operation:
        properties, regions, attrs, signature = rest
        attrs = self.table(*(properties or {}).items(), *(attrs or {}).items())
        return Operation(_unquoted(name), name, signature, attrs, values, results, regions or [])

    def custom(self, results: Any, name: Token, symbol: Token | None, *rest: Any) -> Operation:
        values, attrs, signature = rest
        named = {"sym_name": _unquoted(symbol)} if symbol else {}
        return Operation(str(name), name, signature, named | (attrs or {}), values, results)

    def region(self, _: Any, arguments: Any, *operations: Operation) -> Region:
        return Region(arguments or [], list(operations))

    def result(self, name: Token, count: Token | None) -> tuple[Token, int]:
        return name, int(count or 1)

    def signature(self, operands: list[Type], results: list[Type]) -> Signature:
        return Signature(operands, results)

    def short_signature(self, first: list[Type], results: list[Type] | None) -> Signature:
        return Signature([], first) if results is None else Signature(first, results)

    def tensor(self, *parts: Token) -> TensorType:
        *sizes, element = parts
        if element not in _ELEMENT_TYPES:
            raise error_at(element, f"a tensor holds {', '.join(_ELEMENT_TYPES)}, not {element}")
        return TensorType(DType[element], tuple(DYNAMIC if n == "?" else int(n) for n in sizes))

    def named(self, name: Token, fields: list[str] | None) -> Any:
        if fields is not None:
            return Named(str(name), tuple(fields))
        if name not in self._aliases:
            raise error_at(name, f"{name} is not defined")
        return self._aliases[name]

    def field(self, key: Token | None, value: Token) -> str:
        return f"{key} = {value}" if key else str(value)

    def table(self, *entries: tuple[Token, Any]) -> dict[str, Any]:
        """Its keys stay tokens, so that an error can point at one."""
        table: dict[str, Any] = {}
        for key, value in entries:
            name = key.update(value=_unquoted(key))
            if name in table:
                raise error_at(key, f"the attribute {key} is given twice")
            table[name] = value
        return table

    def number(self, token: Token, type_name: Token | None) -> float:
        return _number(token, type_name)

    def text(self, token: Token) -> str:
        return _unquoted(token)

    def array(self, type_name: Token, *elements: Token) -> tuple[float, ...]:
        return tuple(_number(element, type_name) for element in elements)
