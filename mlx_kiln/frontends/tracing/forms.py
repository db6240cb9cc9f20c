"""The form of nested arguments or results: all that is left once their arrays are taken out."""

from __future__ import annotations

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from types import SimpleNamespace
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir.types import to_numpy

PLAIN = (type(None), bool, int, float, str)
_BY_VALUE = (*PLAIN, complex, bytes, range, slice, type(...), np.generic, mx.Dtype, Enum)
_ARRAY = "array"


@dataclass(frozen=True)
class Fixed:
    """A value that is part of the trace. Equal keys mean that the same trace serves."""

    key: Hashable
    value: Any = field(compare=False)

    @staticmethod
    def of(value: Any) -> Fixed:
        if isinstance(value, _BY_VALUE):
            return Fixed(repr(value), value)  # which tells 1 from 1.0 and True, and equates NaNs
        if isinstance(value, mx.array | np.ndarray) or hasattr(value, "detach"):
            # A later trace must see these values, whatever the caller has written since.
            value = value.detach().clone() if hasattr(value, "detach") else copy.copy(value)
            array = to_numpy(value) if isinstance(value, mx.array) else np.asarray(value)
            digest = hashlib.sha256(array.tobytes()).hexdigest()
            return Fixed(f"{array.dtype}{list(array.shape)} {digest[:32]}", value)
        # A bound method is a new object each time that it is named.
        return Fixed(
            (id(getattr(value, "__self__", 0)), id(getattr(value, "__func__", value))), value
        )

    @property
    def is_by_identity(self) -> bool:
        return not isinstance(self.key, str)


@dataclass(frozen=True)
class Branch:
    kind: type
    keys: tuple[Hashable, ...]
    children: tuple[Form, ...]


Form: TypeAlias = "Branch | Fixed | str"
"""The text `_ARRAY` stands where an array was."""


def taken_apart(
    value: Any,
    name: str,
    arrays: dict[str, Any],
    is_array: Callable[[Any], bool],
    opens: Callable[[Any], bool] = lambda _: False,
) -> Form:
    """Adds the arrays to `arrays`, each by its path from `name`.

    Lists, tuples, dicts and dataclasses are entered, and any other object that `opens` accepts.
    """
    if is_array(value):
        while name in arrays:
            name += "'"
        arrays[name] = value
        return _ARRAY
    if (items := _items(value, opens)) is None:
        return Fixed.of(value)
    children = (
        taken_apart(x, f"{name}.{key}", arrays, is_array, opens) for key, x in items.items()
    )
    return Branch(type(value), tuple(items), tuple(children))


def _items(value: Any, opens: Callable[[Any], bool]) -> dict[Any, Any] | None:
    kind = type(value)
    is_record = isinstance(value, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))
    if kind in (list, tuple) or is_record:
        return dict(enumerate(value))
    if kind in (dict, OrderedDict) or (is_dataclass(kind) and isinstance(value, dict)):
        return dict(value)
    if is_dataclass(kind) and not callable(value):
        declared = {each.name: getattr(value, each.name, None) for each in fields(value)}
        return declared | getattr(value, "__dict__", {})
    return dict(vars(value)) if not isinstance(value, _BY_VALUE) and opens(value) else None


def put_together(form: Form, arrays: Iterator[Any]) -> Any:
    if not isinstance(form, Branch):
        return form.value if isinstance(form, Fixed) else next(arrays)
    kind: Any = form.kind
    values = [put_together(child, arrays) for child in form.children]
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(values)
    items: dict[Any, Any] = dict(zip(form.keys, values, strict=True))
    if issubclass(kind, dict):
        return kind(items) if kind in (dict, OrderedDict) else kind(**items)
    whole = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    for key, value in items.items():
        object.__setattr__(whole, key, value)
    return whole


def with_fixed(form: Form, change: Callable[[Fixed], Fixed]) -> Form:
    if isinstance(form, Branch):
        return replace(form, children=tuple(with_fixed(x, change) for x in form.children))
    return change(form) if isinstance(form, Fixed) else form


def fixed_in(form: Form, name: str) -> Iterator[tuple[str, Fixed]]:
    if isinstance(form, Fixed):
        yield name, form
    elif isinstance(form, Branch):
        for key, child in zip(form.keys, form.children, strict=True):
            yield from fixed_in(child, f"{name}.{key}")


def spelling(form: Form) -> str:
    """Text that is equal for equal arguments in any process, unless they are other objects."""
    if isinstance(form, Branch):
        pairs = (f"{k}: {spelling(x)}" for k, x in zip(form.keys, form.children, strict=True))
        return f"{{{', '.join(pairs)}}}"
    if isinstance(form, Fixed) and form.is_by_identity:
        return f"<{type(form.value).__name__} at {id(form.value):#x}>"
    return str(form.key) if isinstance(form, Fixed) else form


def to_json(form: Form) -> Any:
    """The classes of the user's own code become tuples and dicts."""
    if isinstance(form, Branch):
        kind = next((x.__name__ for x in (list, tuple) if issubclass(form.kind, x)), "dict")
        keys = [_plain(key) for key in form.keys]
        return {"kind": kind, "keys": keys, "children": list(map(to_json, form.children))}
    return {"value": _plain(form.value)} if isinstance(form, Fixed) else form


def _plain(value: Any) -> Any:
    if not isinstance(value, PLAIN):
        raise UnsupportedError(f"a result that holds a {type(value).__name__} cannot be saved")
    return value


def from_json(saved: Any) -> Form:
    if saved == _ARRAY:
        return _ARRAY
    if "value" in saved:
        return Fixed.of(saved["value"])
    kind = {"list": list, "tuple": tuple, "dict": dict}[saved["kind"]]
    return Branch(kind, tuple(saved["keys"]), tuple(map(from_json, saved["children"])))
