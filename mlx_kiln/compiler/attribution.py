"""Says which layer of the model a step works for, and which part of that layer's work it does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.notes import module_in
from mlx_kiln.ir.ops.fusion import anchor_of, inner_nodes
from mlx_kiln.ir.table import is_view

_PRODUCTS = ("conv", "matmul", "mm", "gemm", "linear")
"""One of these is in the name that each frontend gives to a layer's own product."""


def modules_of(source: Graph) -> dict[str, str]:
    """Return the module of each node whose name does not hold it, as far as the file tells."""
    weights = (
        (node.sources[0], x.constant.name or "")
        for node in source.nodes
        if node.sources and "/" not in node.sources[0]
        for x in node.inputs
        if x.is_constant
    )
    by_weight = {name: x.removesuffix(".weight") for name, x in weights if x.endswith(".weight")}
    return by_weight | dict(source.notes.torch_names)


def layers_of(steps: Sequence[Node], modules: Mapping[str, str]) -> list[str]:
    """Return each step's layer. A step for no node, such as a join of strips, takes the latest."""
    own = [_layer(_principal(step), modules) for step in steps]
    latest, layers = next(filter(None, own), ""), []
    for layer in own:
        layers.append(latest := layer or latest)
    return layers


def parts_of(steps: Sequence[Node], turns: Sequence[int], whole: Graph) -> list[str]:
    """Return words such as "strip 3 of 8, recomputed" for each step; none for a whole layer."""
    sizes: dict[Hashable, list[int]] = defaultdict(list)
    for node in (x for x in whole.nodes if x.sources):
        sizes[_key(node)].append(node.size)
    principals = list(map(_principal, steps))
    doers: dict[Hashable, list[int]] = defaultdict(list)
    for index, node in enumerate(principals):
        if node.sources and not is_view(node):
            doers[_key(node)].append(index)
    repeated = {key: x for key, x in doers.items() if len(x) > max(1, len(sizes[key]))}
    lone = {x[0] for x in doers.values() if len(x) == 1}
    in_strips = {
        key
        for key, indices in doers.items()
        if any(turns[i] > 1 for i in indices)
        or (key in repeated and any(principals[i].size < min(sizes[key] or [0]) for i in indices))
    }
    if in_strips:  # so are the ops that only splitting makes, such as a strip's moments
        in_strips |= {key for key in repeated if not sizes[key]}
    parts: dict[int, str] = {}
    for key in in_strips:
        made = {index: principals[index].size * turns[index] for index in doers[key]}
        parts.update(_strip_names(_sweeps(made, max(sizes[key], default=0), lone), turns))
    for key in repeated.keys() - in_strips:
        for size, count in Counter(sizes[key]).items():
            alike = [index for index in repeated[key] if principals[index].size == size]
            parts |= dict.fromkeys(alike[count:], "recomputed")
    return [parts.get(index, "") for index in range(len(steps))]


def _strip_names(sweeps: list[list[int]], turns: Sequence[int]) -> Iterator[tuple[int, str]]:
    for number, sweep in enumerate(sweeps):
        done, count = 0, sum(turns[index] for index in sweep)
        for index in sweep:
            first, done = done + 1, done + turns[index]
            strips = f"strip {first}" if first == done else f"strips {first} to {done}"
            words = [f"{strips} of {count}"] * (count > 1) + ["recomputed"] * (number > 0)
            yield index, ", ".join(words)


def _sweeps(made: dict[int, int], size: int, lone: set[int]) -> list[list[int]]:
    """Divide the steps that make one tensor into those that make all of it once.

    Halos make more than `size` elements, so a sweep ends only at a step that is no strip.
    """
    sweeps: list[list[int]] = [[]]
    covered = 0
    for index, elements in made.items():
        between = range(sweeps[-1][-1] + 1, index) if sweeps[-1] else ()
        if covered >= size and between and not lone.isdisjoint(between):
            sweeps.append([])
            covered = 0
        sweeps[-1].append(index)
        covered += elements
    return sweeps


def _principal(step: Node) -> Node:
    """A step's anchor, or else the last op that computes for a node of the model."""
    if (anchor := anchor_of(step)).op != "fusion":
        return anchor
    named = [x for x in inner_nodes(step) if x.sources]
    return next((x for x in reversed(named) if not is_view(x)), named[-1] if named else step)


def _key(node: Node) -> Hashable:
    return node.op, node.sources


def _layer(node: Node, modules: Mapping[str, str]) -> str:
    """Return a node's module. A product keeps its own, whatever it has absorbed."""
    names = list(reversed(node.sources))
    if node.op in ("conv", "matmul"):
        names.sort(key=lambda x: not any(y in x.rpartition("/")[2].lower() for y in _PRODUCTS))
    return (modules.get(names[0]) or module_in(names[0]) or names[0]) if names else ""
