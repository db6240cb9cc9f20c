"""Remembers how each layer's contest ended, for its other strips and for the model's next size."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from mlx_kiln.ir import Graph, Kind, Node, kind_of
from mlx_kiln.ir.ops.fusion import anchor_of, op_of

_KEPT = 8
"""Rulings for each layer."""
_BORROWED = " at a similar size"


@dataclass(frozen=True)
class Ruling:
    """The outcome of one contest."""

    sizes: tuple[int, ...]
    """The axes of the layer's result and operand."""
    contenders: tuple[str, ...]
    """The fastest first. There are none if the layer was left to MLX without a contest."""
    comparisons: tuple[str, ...] = ()
    lead: float = 0.0
    """How many times as fast as any other the first was modelled, if there was another."""

    def at(self, sizes: tuple[int, ...]) -> Ruling:
        """Return it for a size at which the contenders were not priced."""
        if sizes == self.sizes:
            return self
        first = [f"{x.removesuffix(_BORROWED)}{_BORROWED}" for x in self.comparisons[:1]]
        return Ruling(sizes, self.contenders, (*first, *self.comparisons[1:]), self.lead)


@dataclass
class Precedents:
    """Rulings by layer. A layer is known by its names in the model, which no size changes."""

    rulings: dict[str, tuple[Ruling, ...]] = field(default_factory=dict)

    def nearest(self, layer: str, sizes: tuple[int, ...], reach: float) -> Ruling | None:
        """Return the layer's ruling at the nearest size, if that is within a factor of `reach`."""

        def distance(ruling: Ruling) -> float:
            pairs = zip(sizes, ruling.sizes, strict=True)
            return math.sqrt(math.prod(max(x) / max(1, min(x)) for x in pairs if x[0] != x[1]))

        rulings = self.rulings.get(layer, ())
        distances = list(map(distance, rulings))
        least = min(distances, default=math.inf)
        return rulings[distances.index(least)] if least <= reach else None

    def add(self, layer: str, *rulings: Ruling) -> None:
        if layer:
            self.rulings[layer] = (*self.rulings.get(layer, ()), *rulings)[-_KEPT:]

    def without(self, op: str) -> Precedents:
        return Precedents({x: found for x, found in self.rulings.items() if x.split()[0] != op})

    def update(self, other: Precedents) -> None:
        for layer, rulings in other.rulings.items():
            self.add(layer, *rulings)


def layer_and_sizes(step: Node) -> tuple[str, tuple[int, ...]]:
    """Return what tells a step's layer from others, or nothing if it has no name; and its sizes."""
    node = anchor_of(step)
    x = node if node is step and step.op == "fusion" else node.inputs[0]
    weight = node.inputs[1].shape if node.op == "conv" else ()
    layer = f"{op_of(step)} {step.sources} {x.dtype} {x.rank} {node.rank} {weight}"
    return layer * bool(step.sources), (*node.shape, *x.shape)


def family_of(graph: Graph) -> int:
    """Return a number that is equal for graphs of the same arithmetic, at any size."""
    computed = (x for x in graph.nodes if kind_of(x) not in (None, Kind.INDEX_MAP))
    return hash(tuple((x.op, x.dtype, x.sources) for x in computed))
