"""The values of an artifact while it is imported, and the dialect nodes that hold them.

Equal nodes are shared, so layers with one coordinate set or one neighbour map build it once.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from mlx_kiln.frontends.lattice.weights import WeightFile
from mlx_kiln.ir import Builder, DType, Node, Shape, TensorType
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.ops.cells import Window
from mlx_kiln.ir.types import DYNAMIC, require


@dataclass(frozen=True)
class Tensor:
    node: Node
    type: TensorType
    """As far as it is known before the inputs' shapes are."""

    @property
    def channels(self) -> int:
        return self.type.shape[-1]

    def expect(self, role: str, dtype: DType | None, *shape: int) -> None:
        """No `dtype` means either float type."""
        fits = self.type.dtype is dtype if dtype else self.type.dtype.is_float
        wanted = TensorType(dtype or DType.f32, shape)
        require(fits and agree(self.type.shape, shape), f"{role} must be {wanted}, not {self.type}")


@dataclass(frozen=True)
class Weight:
    node: Node
    family: str
    group: int
    """If it was packed, its input channels are padded to a multiple of this."""

    def expect(self, *shape: int) -> None:
        have = self.node.shape
        padding = -shape[-1] % self.group if self.group and shape[-1] != DYNAMIC else 0
        wanted = TensorType(self.node.dtype, (*shape[:-1], shape[-1] + padding))
        problem = f"the weight {self.node.constant.name!r} has the wrong shape: {self.node.type}"
        require(agree(have, wanted.shape), f"{problem}, where {wanted} is needed")


@dataclass(frozen=True)
class Sites:
    """A set of cells. The active rows, which `live` marks, come first."""

    cells: Node
    live: Node
    active: Node
    index: tuple[Node, Node]
    """The sorted keys, and the row of each."""
    stride: Shape
    candidates: tuple[Node, Node]
    """Cells and a mask that give the same set, with repeats, before its size is known."""


@dataclass(frozen=True)
class Sparse:
    sites: Sites
    features: Tensor


def agree(first: Shape, second: Shape) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or DYNAMIC in (a, b) for a, b in pairs)


class Scope:
    """`name` and `dtype` are those of the result of the op that is being imported."""

    def __init__(self, weights: WeightFile) -> None:
        self.weights = weights
        self.name = ""
        self.dtype = DType.f32
        self.checks: dict[Node, None] = {}
        """Nodes that the outputs must wait for."""
        self.disputes: dict[str, list[str]] = defaultdict(list)
        """Each way in which the exporter and the runtime disagree, and the ops that it touches."""
        self._builder = Builder()

    def emit(self, op: str, /, *inputs: Node | None, **attrs: Any) -> Node:
        operands = tuple(x or self._builder.add(Node("absent")) for x in inputs)
        return self._builder.add(Node(f"lattice.{op}", operands, attrs, (), (self.name,)))

    def emit_several(
        self, count: int, op: str, /, *inputs: Node | None, **attrs: Any
    ) -> list[Node]:
        node = self.emit(op, *inputs, **attrs, outputs=count)
        return [node, *(self._builder.add(result_node(node, index)) for index in range(1, count))]

    def emit_checked(self, count: int, op: str, /, *inputs: Node, **attrs: Any) -> list[Node]:
        """The op has one more result, which is the code of any fault in the data."""
        *results, fault = self.emit_several(count + 1, op, *inputs, **attrs)
        self.checks[self.emit("check", fault)] = None
        return results

    def features(self, channels: int, op: str, /, *inputs: Node | None, **attrs: Any) -> Tensor:
        require(self.dtype.is_float, f"its result cannot hold {self.dtype}")
        node = self.emit(op, *inputs, **attrs, dtype=self.dtype)
        return Tensor(node, TensorType(self.dtype, (DYNAMIC, channels)))

    def live(self, rows: Node, active: Tensor) -> Node:
        active.expect("the active count", DType.i32, 1)
        return self.emit_checked(1, "live", rows, active.node)[0]

    def given_sites(self, coords: Node, active: Tensor, stride: Shape) -> Sites:
        live = self.live(coords, active)
        attrs = {**Window(divisor=stride)._asdict(), "stride": stride, "given": True}
        cells, _, keys, order, _ = self.emit_checked(5, "index", coords, live, **attrs)
        return Sites(cells, live, active.node, (keys, order), stride, (cells, live))

    def distinct_sites(self, candidates: tuple[Node, Node], window: Window, stride: Shape) -> Sites:
        """The cells that the window reaches from live candidates, in order of first appearance."""
        attrs = {**window._asdict(), "stride": stride, "given": False}
        reached, marked, keys, order, first = self.emit_checked(5, "index", *candidates, **attrs)
        running, active, size = self.emit_several(3, "count", first)
        cells, live, rows = self.emit_several(3, "compact", reached, order, running, active, size)
        sites = Sites(cells, live, active, (keys, rows), stride, (reached, marked))
        # Repeats that a window has multiplied are not worth carrying into the next set.
        return replace(sites, candidates=(cells, live)) if window.volume > 1 else sites

    def neighbours(self, centres: Node, sites: Sites, window: Window) -> Node:
        return self.emit("neighbours", centres, sites.cells, *sites.index, **window._asdict())

    def rows_in(self, sites: Sites, wanted: Sites, window: Window) -> Node | None:
        """The neighbour map, or none if each row would just read itself."""
        is_identity = sites.cells is wanted.cells and window == Window()
        return None if is_identity else self.neighbours(wanted.cells, sites, window)
