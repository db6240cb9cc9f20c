"""What a variant is, and the registry from which the compiler learns all that it knows of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.program import Schedule
from mlx_kiln.codegen.shared_weights import making_their_copies, reorders_a_weight
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, DType, Node, traits
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import ancestors, result_node
from mlx_kiln.ir.ops.fusion import op_of
from mlx_kiln.ir.table import is_view, multiplies
from mlx_kiln.settings import KERNEL_TYPES, Fusions, Numerics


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
    is_frugal = True
    """Whether its scratch is small enough for the plans that are leanest."""
    scratch_limit = ""
    """A threshold on a step's scratch. A step that would need more runs in strips."""
    examples: Sequence[Example] = ()

    def declines(self, node: Node, device: Device) -> str | None:
        """Return why it cannot run the node, if it cannot."""
        data = node.inputs[:1] if traits(node).side_operands else node.inputs
        if all(x.size and x.dtype in KERNEL_TYPES for x in (node, *data)):
            return None
        return "no kernel is generated for float64, integers or empty tensors"

    def fusions(self, node: Node) -> Fusions:
        """Return what it takes in around this node."""
        return self.fuses

    def wants(self, step: Node) -> tuple[Fusions, int] | None:
        """Return the kind of moments that would serve a step, and the channels of a group."""
        return None

    def paired_operand(self, step: Node) -> int | None:
        """Return the operand of the step before, if those moments are of products with one."""
        return None

    def bounds(self, node: Node, device: Device) -> Iterable[Bound]:
        """Return the sizes within which it competes. Tuning takes no notice of them."""
        return ()

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        """Rewrite the node into the form that it runs. Only ops chosen before fusion are asked."""
        return node

    @abstractmethod
    def calls(self, step: BoundStep) -> Sequence[Node]:
        """Build the launches and stock ops that would run a step, with no text.

        Returns the call that holds each result, and then any partial moments.
        """

    def hidden_work(self, node: Node, device: Device) -> list[Work]:
        """Return what the step costs besides its calls' own work."""
        return []

    def magnifies_rounding(self, node: Node, device: Device) -> bool:
        """Whether its products need every bit of float32, as Winograd's do."""
        return False

    def schedule(self, node: Node, step: BoundStep) -> Schedule:
        """Return how it would run a graph's node, given as a step on the values that it reads."""
        operands, device, partials = step.node.inputs, step.device, step.partials
        results = tuple(self.calls(step))
        given = {*operands, partials} if partials else {*operands}
        if any(x.is_constant and x.constant.shared for x in operands):
            results = making_their_copies(results, given)
        calls = tuple([x for x in ancestors(results, given) if x.op not in ("constant", "result")])
        works = [work_of(call, device) for call in calls]
        work = (*(each for own in works for each in own), *self.hidden_work(node, device))
        if device.settings.allows_tf32 and not self.magnifies_rounding(node, device):
            work = tuple(map(device.chip.shortened, work))
        scratch = tuple([sum([each.scratch_bytes for each in own]) for own in works])
        return Schedule(node, operands, calls, results, work, scratch)


class Stock(Variant):
    """MLX's own ops. A subclass knows how MLX runs one op; this class serves every other."""

    name, summary = "stock", "MLX's own op"
    ops: tuple[str, ...] = ()
    is_generated = False

    def declines(self, node: Node, device: Device) -> str | None:
        return None

    def calls(self, step: BoundStep) -> Sequence[Node]:
        if step.node.op == "fusion":
            return inline(step.body, step.node.inputs)
        return [result_node(step.node, index) for index in range(len(step.node.types))]

    def call_work(self, call: Node, device: Device) -> list[Work]:
        """Return the work of one call to the op's meaning, which stores each temporary."""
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
    """Return an op's variants by name. Stock MLX is always among them."""
    own = VARIANTS.get(op, {})
    return own if "stock" in own else {**own, "stock": _ANY_STOCK}


def all_variants() -> list[Variant]:
    return list(dict.fromkeys(each for by_name in VARIANTS.values() for each in by_name.values()))


def variant_of(step: Node) -> Variant:
    """Return the variant that was chosen for a step, or else stock MLX."""
    return variants_for(op_of(step))[step.choice.variant] if step.choice else _ANY_STOCK


def work_of(call: Node, device: Device) -> list[Work]:
    """Return the work of a launch or a stock op; none for a view."""
    if call.op == "launch":
        return [call.attrs["work"], *(Work(2 * x.type.nbytes) for x in reorders_a_weight(call))]
    if is_view(call):
        return []
    stock = variants_for(call.op)["stock"]
    assert isinstance(stock, Stock)
    return stock.call_work(call, device)
