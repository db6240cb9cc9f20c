"""Recognises the masks that are exactly causal, or a sliding window."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from mlx_kiln.ir import Builder, Constant, DType, Kind, Node, kind_of
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors

HIDING = -1e36
"""Adding any score to this changes nothing, so adding it is the same as filling with it."""
_OF_A_DIFFERENCE = ("sub", "less", "less_equal", "equal")
_ROWS_AT_ONCE = 256


def band_in(mask: Node, queries: int, keys: int) -> Band | None:
    """The band that a mask, boolean or added, leaves visible, if that is all that it does."""
    if mask.shape[-2:] != (queries, keys) or not (mask.size and queries <= keys):
        return None
    if mask.is_constant:
        return ask(_band_of_table, mask.constant)
    ends = _first_and_last_rows(mask)
    return ask(_band_of_ends, *(x.constant for x in ends)) if ends else None


def _seen(mask: Constant) -> npt.NDArray[np.bool_] | None:
    """Where it hides nothing, as matrices; None if it does more than hide."""
    values = mask.numpy().reshape(-1, *mask.type.shape[-2:])
    if mask.type.dtype is DType.bool:
        return values
    seen: npt.NDArray[np.bool_] = values == 0
    return seen if (seen | (values.astype(np.float32) <= HIDING)).all() else None


def _guess(first: npt.NDArray[np.bool_], last: npt.NDArray[np.bool_], queries: int) -> Band:
    """The only band that could have these first and last rows."""
    keys, behind = len(last), int(last.sum())
    return Band(queries, keys, not first[keys - queries + 1 :].any(), behind * (behind < keys))


def _band_of_table(mask: Constant) -> Band | None:
    if (seen := _seen(mask)) is None:
        return None
    band = _guess(seen[0, 0], seen[0, -1], seen.shape[1])
    blocks = (slice(x, x + _ROWS_AT_ONCE) for x in range(0, band.queries, _ROWS_AT_ONCE))
    return band if all((seen[:, x] == band.seen(x)).all() for x in blocks) else None


def _band_of_ends(first: Constant, last: Constant, positions: Constant) -> Band | None:
    """Return the band that has these first and last rows, which cross every diagonal."""
    if (top := _seen(first)) is None or (bottom := _seen(last)) is None:
        return None
    band = _guess(top[0, 0], bottom[0, 0], positions.type.size)
    fits = (top == band.seen(slice(1))).all() and (bottom == band.seen(slice(-1, None))).all()
    return band if fits else None


def _first_and_last_rows(mask: Node) -> tuple[Node, ...] | None:
    """For a mask that is too large to fold: those rows, and then the queries' positions.

    It has to be a function of a query's position less a key's, and so constant along diagonals.
    """
    nodes, positions = [], set[Node]()
    for node in ancestors([mask]):
        is_spread = node.op in ("broadcast", "reshape") and _keeps_its_matrix(node)
        of_positions = [x in positions for x in node.inputs]
        if node.is_constant and node.size > 1:
            is_known = not node.dtype.is_float and ask(_counts_up, node.constant)
            positions.add(node)
        elif any(of_positions):
            is_known = is_spread or (all(of_positions) and node.op in _OF_A_DIFFERENCE)
            positions.update([node] * is_spread)
        else:
            is_known = node.is_constant or is_spread or kind_of(node) is Kind.ELEMENTWISE
        if not is_known:
            return None
        nodes.append(node)
    columns = [x for x in nodes if x.is_constant and x.shape[-2:] == (mask.shape[-2], 1)]
    if mask in positions or not columns:
        return None
    rows = [_row(nodes, index) for index in (0, mask.shape[-2] - 1)]
    is_folded = all(x.is_constant and x.shape[-2:] == (1, mask.shape[-1]) for x in rows)
    return (*rows, columns[0]) if is_folded else None


def _keeps_its_matrix(node: Node) -> bool:
    before = (1, 1, *node.inputs[0].shape)[-2:]
    return node.op == "broadcast" or before == (1, 1, *node.shape)[-2:]


def _counts_up(table: Constant) -> bool:
    """Whether it is one row or one column, of numbers that rise by 1."""
    shape = table.type.shape
    is_line = max(shape[-2:]) == table.type.size
    return (
        is_line
        and table.type.dtype.numpy.kind == "i"
        and bool((np.diff(table.numpy().ravel()) == 1).all())
    )


def _row(nodes: list[Node], index: int) -> Node:
    build, new = Builder(), dict[Node, Node]()
    for node in nodes:
        if node.is_constant:
            x = build.with_rank(node, max(2, node.rank))
            new[node] = build.slice(x, x.rank - 2, index, 1) if x.shape[-2] > 1 else x
        elif node.op in ("broadcast", "reshape"):
            new[node] = new[node.inputs[0]]
        else:
            new[node] = build.rebuild(node, [new[x] for x in node.inputs])
    return new[nodes[-1]]
