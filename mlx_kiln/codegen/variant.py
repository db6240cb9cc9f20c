"""What a variant is, and the registry from which the compiler learns all that it knows of one."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeVar

from mlx_kiln.codegen.program import Lowered
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, DType, Graph, Node, traits
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import input_node, result_node
from mlx_kiln.ir.ops.fusion import anchor_of, op_of
from mlx_kiln.ir.table import is_view, multiplies
from mlx_kiln.settings import KERNEL_TYPES, Fusions, Numerics, Settings

PARTIALS = "partials"
"""The key of the output that holds the moments, or else the sums, of each block of rows."""

Held = dict[Node | str, Node]
"""The node that holds each output of a launch."""

_RELATIONS = {
    "<": (operator.lt, ">="),
    "<=": (operator.le, ">"),
    ">": (operator.gt, "<="),
    ">=": (operator.ge, "<"),
}


@dataclass(frozen=True)
class Bound:
    """A condition on a size, such as that a group's elements are at most a named threshold."""

    size: int
    what: str
    relation: Literal["<", "<=", ">", ">="]
    threshold: str
    decisive: bool = True
    """Whether a user who sets the threshold so that this holds thereby picks the variant."""

    def holds(self, settings: Settings) -> bool:
        return bool(_RELATIONS[self.relation][0](self.size, settings.threshold(self.threshold)))

    def describe(self, settings: Settings) -> str:
        relation = self.relation if self.holds(settings) else _RELATIONS[self.relation][1]
        return f"{self.size} {self.what} {relation} {settings.cite(self.threshold)}"


@dataclass(frozen=True)
class Example:
    """A small graph that checks a variant, in the IR's text form."""

    name: str
    text: str
    """FLOAT stands for each of `dtypes`."""
    thresholds: Mapping[str, int] = field(default_factory=dict)
    numerics: Numerics = "fast"
    dtypes: tuple[DType, ...] = (DType.f32, DType.f16, DType.bf16)
    digest: str = ""
    """For a bit-exact variant, how the SHA-256 of its results on seeded noise starts."""


@dataclass(frozen=True)
class BoundStep:
    """A step to be lowered. Its node's operands are the values that hold them at run time."""

    node: Node
    settings: Settings
    partials: Node | None = None
    """The partial moments of its anchor's operand, for a variant that `takes_moments`."""

    @cached_property
    def body(self) -> Graph:
        node = self.node
        if node.op == "fusion":
            body: Graph = node.attrs["body"]
            return body
        inputs = tuple(input_node(f"in{i}", x.type) for i, x in enumerate(node.inputs))
        alone = replace(node, inputs=inputs)
        return Graph(inputs, tuple(result_node(alone, i) for i in range(len(node.types))))

    @property
    def anchor(self) -> Node:
        """As it stands in `body`."""
        return anchor_of(self.node) if self.node.op == "fusion" else self.body.outputs[0]

    @property
    def stored(self) -> dict[Node, Node]:
        """What holds each of the body's inputs."""
        return dict(zip(self.body.inputs, self.node.inputs, strict=True))

    @property
    def moments(self) -> int:
        """The channels a group for which to gather the first result's moments; 0 for none."""
        return int(self.node.attrs["moments"]) if "moments" in self.node.attrs else 0

    def rewritten(
        self, rebuild: Callable[[Node, tuple[Node, ...]], Node], repacked: Mapping[Node, Node]
    ) -> BoundStep:
        """The step with its body mapped. That may read further inputs, which `repacked` hold."""
        body = Graph((*self.body.inputs, *repacked), self.body.mapped(rebuild).outputs)
        operands = (*self.node.inputs, *repacked.values())
        return replace(self, node=Node("fusion", operands, {"body": body}, self.node.types))

    def results(self, held: Held) -> list[Node]:
        """A launch's outputs in the order in which `Variant.lower` returns them."""
        return [held[key] for key in (*self.body.outputs, PARTIALS) if key in held]


class Variant(ABC):
    """One way to run an op. `node` is that op, or a fusion if the op is `CHAIN`."""

    name: str
    ops: tuple[str, ...]
    summary: str
    """What it does, in a few words for the plan."""
    fuses = Fusions.NOTHING
    is_generated = True
    is_exact = False
    """Whether it keeps PyTorch's order of sums. Only the bit-exact mode takes such a variant."""
    takes_moments = False
    """Whether it only runs after a step that gathers its moments, in place of `name_alone`."""
    name_alone = ""
    margin = 1.0
    """How much faster it must be modelled to be chosen, if it is less accurate or less sure."""
    scratch_limit = ""
    """A threshold on a step's scratch. A step that would need more runs in strips."""
    examples: Sequence[Example] = ()

    def declines(self, node: Node, settings: Settings) -> str | None:
        """Why it cannot run the node, if it cannot."""
        data = node.inputs[:1] if traits(node).side_operands else node.inputs
        if all(x.size and x.dtype in KERNEL_TYPES for x in (node, *data)):
            return None
        return "no kernel is generated for float64, integers or empty tensors"

    def fusions(self, node: Node) -> Fusions:
        """What it takes in around this node."""
        return self.fuses

    def wants(self, step: Node) -> tuple[Fusions, int] | None:
        """If it `takes_moments`: which kind serves this step, and for how many channels a group."""
        return None

    def bounds(self, node: Node, settings: Settings) -> Iterable[Bound]:
        """The sizes within which it competes. Tuning and `kernels=` take no notice of them."""
        return ()

    def prepare(self, build: Builder, node: Node, settings: Settings) -> Node:
        """The node in the form that it runs. Only an op that is chosen before fusion is asked."""
        return node

    @abstractmethod
    def lower(self, step: BoundStep) -> Sequence[Node]:
        """What holds each result, and then any partial moments."""

    def work(self, step: Lowered, settings: Settings) -> list[Work]:
        """What the step costs. Each launch and stock op has already said so for itself."""
        return [work for call in step.calls for work in work_of(call, settings)]


class Stock(Variant):
    """MLX's own ops. A subclass knows how MLX runs one op; this class serves every other."""

    name, summary = "stock", "MLX's own op"
    ops: tuple[str, ...] = ()
    is_generated = False

    def declines(self, node: Node, settings: Settings) -> str | None:
        return None

    def lower(self, step: BoundStep) -> Sequence[Node]:
        if step.node.op == "fusion":
            return inline(step.body, step.node.inputs)
        return [result_node(step.node, index) for index in range(len(step.node.types))]

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        """What one call to the op's meaning costs: each temporary is written, and read again."""
        scratch = traits(call).scratch(call)
        largest = max(1, *(x.type.nbytes for x in (call, *call.inputs)))
        moved, launches = traffic(call) + 2 * scratch, 1 + min(scratch // largest, 8)
        return [
            Work(
                moved,
                multiplies(call),
                Unit.STOCK_MATMUL if multiplies(call) else Unit.SCALAR,
                call.dtype,
                launches=launches,
                scratch_bytes=scratch,
            )
        ]


VARIANTS: dict[str, dict[str, Variant]] = defaultdict(dict)
"""By op and then by name."""

_ANY_STOCK = Stock()
_Class = TypeVar("_Class", bound=type[Variant])


def variant(cls: _Class) -> _Class:
    """Register a variant by decorating its class."""
    instance = cls()
    for op in cls.ops:
        VARIANTS[op][cls.name] = instance
    return cls


def variants_for(op: str) -> dict[str, Variant]:
    """By name. Stock MLX is always among them."""
    own = VARIANTS.get(op, {})
    return own if "stock" in own else {**own, "stock": _ANY_STOCK}


def all_variants() -> list[Variant]:
    return list(dict.fromkeys(each for by_name in VARIANTS.values() for each in by_name.values()))


def variant_of(step: Node) -> Variant:
    """The one that was chosen, or else stock MLX."""
    return variants_for(op_of(step))[step.choice.variant] if step.choice else _ANY_STOCK


def work_of(call: Node, settings: Settings) -> list[Work]:
    """What a launch or a stock op costs; nothing for a view or a constant."""
    if call.op == "launch":
        return [call.attrs["work"]]
    if call.op in ("constant", "result") or is_view(call):
        return []
    stock = variants_for(call.op)["stock"]
    assert isinstance(stock, Stock)
    return stock.call_work(call, settings)
