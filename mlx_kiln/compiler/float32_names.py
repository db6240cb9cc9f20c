"""The names of the model's nodes that the user, or the model's author, wants in float32."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.islands import islands
from mlx_kiln.ir import Graph
from mlx_kiln.passes.normalising.wide_values import AUTHORS_CAST, AUTHORS_PRODUCT


def authors_names(graph: Graph) -> dict[str, str]:
    return {
        name: AUTHORS_PRODUCT if has_products else AUTHORS_CAST
        for nodes, has_products in islands(graph)
        for node in nodes
        for name in node.sources
    }


def users_names(graph: Graph, wanted: Iterable[str], strict: bool = True) -> dict[str, str]:
    """Return the nodes that `wanted` names, by their own names or their modules' paths."""
    names, modules = dict.fromkeys(_names_in(graph)), graph.notes.torch_names
    found: dict[str, str] = {}
    for text in wanted:
        within = [x for x in names if _path(text) in _path(x) + _path(modules.get(x, ""))]
        matches = [text] if text in names else within
        if (strict and not matches) or not text.strip("./"):
            near = "".join(
                f" Did you mean {x!r}?" for x in difflib.get_close_matches(text, names, 1)
            )
            raise InputError(f"keep_float32: the model has no node or module {text!r}.{near}")
        found |= dict.fromkeys(matches, "keep_float32 names it")
    return found


def check_names(graphs: Iterable[Graph], wanted: Iterable[str], modules: Iterable[str]) -> None:
    """Refuse a name that one call's graphs lack, unless it is in a module that was not run."""
    graph = Graph((), tuple(x for each in graphs for x in each.outputs))
    paths = [_path(x) for x in modules if x]
    for text in wanted:
        module = text.partition("/")[0]
        exists = bool(module.strip(".")) and any(_path(module) in path for path in paths)
        if not exists or users_names(graph, [module], strict=False):
            users_names(graph, [text])


def _path(name: str) -> str:
    return re.sub(r"[./]+", "/", f"/{name}/")


def _names_in(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield from node.sources
        for body in node.bodies:
            yield from _names_in(body)
