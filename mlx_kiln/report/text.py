"""Numbers, names and tables as plain text."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence

WIDTH = 100


def in_units(count: float, unit: str = "B") -> str:
    base, prefixes = (1024, ("", "Ki", "Mi", "Gi", "Ti")) if unit == "B" else (1000, ("", *"kMGT"))
    power = sum(count >= base**n for n in range(1, len(prefixes)))
    return f"{count / base**power:.{1 if power else 0}f} {prefixes[power]}{unit}"


def plain_table(columns: list[str], rows: list[list[str]]) -> str:
    """Cells are text, never markup: they may hold names from a model file."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    page = io.StringIO()
    Console(file=page, width=400, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def label(every_op: Sequence[str], most: int = 6) -> str:
    """Name a step by its ops, without those that only pick or regroup elements for the others."""
    shown = [op for op in every_op if op != "reshape"] or list(every_op)
    ops = [op for op in shown if op not in ("slice", "stop_gradient")] or shown
    return " ".join(ops if len(ops) <= most else [*ops[: most - 1], f"+{len(ops) - most + 1}"])


def wrapped(text: str, indent: int = 2) -> str:
    """Break a line to the terminal's width. Control characters in a model's names are spelt out."""
    printable = "".join(x if x.isprintable() else repr(x)[1:-1] for x in text).rstrip()
    if len(printable) <= WIDTH:
        return printable
    return textwrap.fill(printable, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
