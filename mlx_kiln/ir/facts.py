"""What a compilation learnt from weights' values, which must still hold if they are replaced.

A pass that reads values relies on all of them. One that needs only an answer, such as whether a
weight fits in half, gets it through `ask`, and so relies on that alone.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from mlx_kiln.ir.constant import Constant

_Answer = TypeVar("_Answer")


@dataclass
class Facts:
    read: set[Constant] = field(default_factory=set)
    answers: dict[tuple[Callable[..., Any], tuple[Hashable, ...]], Any] = field(
        default_factory=dict
    )
    """By the question and its arguments."""


_current: ContextVar[Facts | None] = ContextVar("facts", default=None)


@contextmanager
def recording(facts: Facts | None) -> Iterator[None]:
    token = _current.set(facts)
    try:
        yield
    finally:
        _current.reset(token)


def note_read(constant: Constant) -> None:
    if facts := _current.get():
        facts.read.add(constant)


def note(learnt: Facts) -> None:
    """Add facts that were recorded apart to those of the compilation under way."""
    if facts := _current.get():
        facts.read |= learnt.read
        facts.answers |= learnt.answers


def ask(question: Callable[..., _Answer], *arguments: Hashable) -> _Answer:
    """The answer of a pure function, some of whose arguments are constants."""
    answers = (_current.get() or Facts()).answers
    if (question, arguments) not in answers:  # layers that share a mask all ask about it
        with recording(None):
            answers[question, arguments] = question(*arguments)
    answer: _Answer = answers[question, arguments]
    return answer
