"""Chooses each region's variant by the price of its schedules, and fuses the graph accordingly."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.conv.epilogue import woven_result
from mlx_kiln.codegen.kernels.linear.stock import suits_tensor_tile
from mlx_kiln.codegen.kernels.norm.variants import group_size
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import Scheduler
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Variant, variant_of, variants_for
from mlx_kiln.compiler.candidates import BEFORE_FUSION, Candidates, fusions_of, widest_fusions
from mlx_kiln.compiler.excerpts import excerpt, signature
from mlx_kiln.compiler.memory.footprint import Memory
from mlx_kiln.compiler.precedents import Precedents, Ruling, layer_and_sizes
from mlx_kiln.ir import Builder, Choice, Graph, Node
from mlx_kiln.ir.ops.conv import is_one_tap
from mlx_kiln.ir.ops.fusion import anchor_of, anchor_source, op_of, row_factors_of
from mlx_kiln.ir.row_regions import ROW_NORMS
from mlx_kiln.passes.fusion.fuse import fuse
from mlx_kiln.passes.fusion.grouping import LARGE
from mlx_kiln.passes.fusion.norm_epilogues import conv_before
from mlx_kiln.passes.fusion.open_norms import norm_prologues, with_open_norms
from mlx_kiln.passes.fusion.regions import Region, Regions
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.pipeline import Observer, run_passes
from mlx_kiln.settings import Fusions

TIMED = "timed as the fastest on this device"
_COSTLY_SCRATCH_MARGIN = 1.6
_CLEAR_LEAD = 1.2
"""A variant that leads by this much on a whole layer also takes its large strips."""
_THIN_STRIP_REACH = 16.0
_STRIP_REACH, _SIZE_REACH = 1.3, 4.0
"""How many times larger or smaller a layer may be to keep a ruling: of this plan, or another."""
_SELECTING = {"select_conv": ("conv", "matmul"), "select_attention": ("attention",)}


@dataclass(frozen=True)
class Price:
    """What a region costs under one variant."""

    seconds: float
    """For the whole region."""
    scratch_bytes: int
    """For the anchor's step, as are the others."""
    weight_scratch_bytes: int
    """The part of that which no strip lessens."""
    flops: float
    excess: float
    """How many times too large the step is for one buffer, one launch or its scratch."""


class Chooser:
    """Chooses variants for one device.

    `pinned` names variants to take wherever they can run, by a node's signature or by its op.
    `earlier` has the rulings of the same model at other sizes.
    """

    def __init__(
        self,
        device: Device,
        disable: Collection[str] = (),
        pinned: Mapping[str, str] | None = None,
        earlier: Precedents | None = None,
    ) -> None:
        self.device, self.precedents, self.scheduler = device, Precedents(), Scheduler(device)
        self._disable, self._pinned, self._earlier = disable, pinned or {}, earlier or Precedents()
        self._is_split, self._unsplit = False, Precedents()
        self.regions = lru_cache(1)(partial(_regions_of, device))
        """Gives, for a graph, a function from each node to its region."""
        self._alone = cache(lambda region: excerpt(region.nodes, region.kept))
        self._followed: dict[Hashable, Choice] = {}
        self._prices: dict[tuple[Variant, str], Price] = {}

    def steps(
        self, graph: Graph, observe: Observer = lambda record: None, *, is_split: bool = False
    ) -> Graph:
        """Run the choosing passes: return the graph of steps, each marked with its variant.

        If the graph `is_split`, a layer's thin strips go as its largest, and share its kernels.
        """
        self._unsplit = self._unsplit if self._is_split else self.precedents
        self._is_split = is_split
        self.precedents = self.precedents.without("conv")  # whose regions splitting changes
        passes = {name: partial(run, self) for name, run in CHOOSING.items()}
        return run_passes(passes, graph, self.device.settings, self._disable, observe)

    def on(self, device: Device) -> Chooser:
        """Return a chooser like this one for a device with other settings."""
        return Chooser(device, self._disable, self._pinned, self._earlier)

    def pinning(self, winners: Mapping[str, str]) -> Chooser:
        """Return a chooser that also takes these variants wherever they can run."""
        return Chooser(self.device, self._disable, {**self._pinned, **winners}, self._earlier)

    def choose(self, node: Node, around: Callable[[Node], Region | None]) -> Choice | None:
        """Return a node's variant, with the reason. Its region is formed only if it is priced."""
        layer, sizes = layer_and_sizes(node)
        if not (ruling := self._precedent(node, layer, sizes)):
            if region := around(node):
                return self._contest(node, None, lambda: region)
            self.precedents.add(layer, Ruling(sizes, ()))
        if not (ruling and ruling.contenders):
            return None
        # Nodes that are alike follow a ruling alike, provided that its variant can run each.
        form = node.attrs["body"].structure if node.op == "fusion" else signature(node)
        key = ruling, op_of(node), form, *[x.op for x in node.inputs]
        known, variants = self._followed.get(key), variants_for(op_of(node))
        if not known or variants[known.variant].declines(anchor_of(node), self.device):
            known = self._contest(node, ruling, lambda: around(node) or Region.of_one(node))
        self._followed[key] = known
        return known

    def _precedent(self, node: Node, layer: str, sizes: tuple[int, ...]) -> Ruling | None:
        """Return a layer's ruling from another strip, another plan or the unsplit graph."""
        is_strip = self._is_split and node.op == "conv"
        own = self.precedents.nearest(layer, sizes, _THIN_STRIP_REACH if is_strip else _STRIP_REACH)
        if ruling := own or self._earlier.nearest(layer, sizes, _SIZE_REACH):
            return ruling
        whole = is_strip and self._unsplit.nearest(layer, sizes, _SIZE_REACH)
        if not whole or whole.lead < _CLEAR_LEAD:
            return None
        self.precedents.add(layer, ruling := whole.at(sizes))
        return ruling

    def _contest(self, node: Node, ruling: Ruling | None, region: Callable[[], Region]) -> Choice:
        """Return the ruling's winner if the same variants compete, or else price them."""
        layer, sizes = layer_and_sizes(node)
        candidates = Candidates(node, self.device)
        if self._pinned:
            name = self._pinned.get(signature(node)) or self._pinned.get(op_of(node))
            if name and any(each.name == name for each in candidates.able):
                return Choice(name, TIMED)
        contenders = {each.name: each for each in candidates.contenders()}
        if not ruling or contenders.keys() != {*ruling.contenders}:
            ruling = self._ranked(region(), list(contenders.values()), sizes)
            self.precedents.add(layer, ruling)
        best = contenders[ruling.contenders[0]]
        return Choice(best.name, candidates.reason(best, ruling.at(sizes).comparisons))

    def program(self, region: Region, variant: Variant) -> Program:
        """Return a region's schedules under a variant: its own, and those of what it leaves."""
        graph, op = self._alone(region), op_of(region.anchor)
        anchor = next(x for x in graph.nodes if op_of(x) == op)
        choices, context = {anchor: Choice(variant.name, "")}, Context(self.device.settings)
        if op not in BEFORE_FUSION:
            return self.scheduler.program(graph.with_choices(choices))
        graph = self._fuse(self._prepared(graph, choices, (op,), context), context)
        return self.scheduler.program(self._select_variants(graph, context))

    def price(self, region: Region, variant: Variant) -> Price:
        """Return what a region costs under a variant. Equal regions are priced once."""
        if (key := (variant, self._alone(region).structure)) not in self._prices:
            program = self.program(region, variant)
            memory, op = Memory(program, self.device), op_of(region.anchor)
            step = next(x for x in program.steps if op_of(x.node) == op)
            self._prices[key] = Price(
                sum(self.device.chip.seconds((*x.work, *memory.copies(x))) for x in program.steps),
                memory.scratch_bytes(step),
                memory.weight_scratch_bytes(step),
                2 * sum(work.multiplies for work in step.work),
                memory.excess(step),
            )
        return self._prices[key]

    def _ranked(self, region: Region, contenders: list[Variant], sizes: tuple[int, ...]) -> Ruling:
        """Price the contenders, and return their order and how the best compares."""
        if len(contenders) == 1:
            return Ruling(sizes, (contenders[0].name,))
        prices = {each: self.price(region, each) for each in contenders}
        costly = {each: self._costly_scratch(region, each, prices[each]) for each in contenders}

        def handicapped(each: Variant) -> float:
            return prices[each].seconds * (_COSTLY_SCRATCH_MARGIN if costly[each] else each.margin)

        best, *rivals = sorted(contenders, key=handicapped)
        gains = {each: prices[each].seconds / max(prices[best].seconds, 1e-9) for each in rivals}
        standing = "modelled faster than" if gains[rivals[0]] >= 1 else "preferred to"
        notes = [f"{standing} {rivals[0].name}"]
        for each in rivals:
            if gains[each] < 1 and (bound := costly[each]):
                notes.append(f"not {each.name}: {bound.describe(self.device.settings)}")
        names = tuple(each.name for each in (best, *rivals))
        return Ruling(sizes, names, tuple(notes), min(gains.values()))

    def _costly_scratch(self, region: Region, variant: Variant, price: Price) -> Bound | None:
        """Return the size of a variant's scratch, if that would set the model's peak."""
        scratch = price.scratch_bytes
        if variant.scratch_limit:
            scratch = min(scratch, self.device.threshold(variant.scratch_limit))
        bound = Bound(scratch, "bytes of scratch", ">", "conv.cheap_scratch_bytes")
        may_set_peak = region.anchor.op in ("conv", "attention")
        return bound if may_set_peak and bound.holds(self.device.settings) else None

    def _select(self, graph: Graph, context: Context, ops: tuple[str, ...]) -> Graph:
        """Choose for these ops, and prepare them. Regions are formed once, for all early ops."""
        around, choices = self.regions(graph), dict[Node, Choice]()
        early = [x for x in graph.nodes if x.op in BEFORE_FUSION and not x.choice]
        for node in sorted(early, key=lambda x: -x.size) if self._is_split else early:
            if (node.op in ops or "conv" in ops) and (choice := self.choose(node, around)):
                choices |= {node: choice} if node.op in ops else {}
        return self._prepared(graph, choices, ops, context)

    def _prepared(
        self, graph: Graph, choices: Mapping[Node, Choice], ops: Collection[str], context: Context
    ) -> Graph:
        if not choices and not any(x.choice and x.op in ops for x in graph.nodes):
            return graph
        shared, device = Builder(), self.device

        def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
            node = node.reading(operands, choices.get(node))
            if not (node.choice and node.op in ops):
                return node
            context.fired[node.choice.variant] += 1
            # Layers share the work on a mask. Elsewhere that would merge what strips repeat.
            build = shared if node.op == "attention" else Builder()
            return variant_of(node).prepare(build, node, device)

        graph = graph.mapped(rebuild)
        norms = {
            node
            for conv, prologue in (norm_prologues(graph) if "conv" in ops else {}).items()
            if Fusions.GATHERED_PROLOGUE in variant_of(conv).fusions(conv)
            for node in prologue
            if _is_worth_opening(node, conv, device)
        }
        return with_open_norms(graph, norms) if norms else graph

    def _fuse(self, graph: Graph, context: Context) -> Graph:
        return fuse(graph, context, partial(fusions_of, self.device))

    def _select_variants(self, graph: Graph, context: Context) -> Graph:
        """Choose for the remaining steps, and have convolutions gather the next norm's moments."""
        choices: dict[Node, Choice] = {}
        moments: dict[Node, dict[str, int]] = {}
        for step in filter(_is_contested_late, graph.nodes):
            if not (choice := self.choose(step, Region.of_one)):
                continue
            for taker, source, channels in self._moment_takers(step, choice.variant):
                paired = taker.paired_operand(step)
                asked = moments.setdefault(source, {} if paired is None else {"paired": paired})
                if asked.get("paired") != paired:
                    continue
                asked["moments"] = math.gcd(asked.get("moments", 0), channels)
                choice = Choice(taker.name, f"{choice.reason}; {taker.summary}")
            choices[step] = choice
            context.fired[choice.variant] += 1

        def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
            new = node.reading(operands, choices.get(node))
            gathers = node in moments
            return replace(new, attrs={**node.attrs, **moments[node]}) if gathers else new

        return graph.mapped(rebuild) if choices else graph

    def _moment_takers(self, step: Node, chosen: str) -> Iterator[tuple[Variant, Node, int]]:
        """Yield any variant that takes the chosen one's place, given moments by the step before.

        It comes with that step, which must store the anchor's operand image for image, and with
        the channels of a group.
        """
        takers = (x for x in variants_for(op_of(step)).values() if x.name_alone == chosen)
        for taker in takers:
            source = anchor_source(step)
            if not (source and source.op == "fusion" and (wanted := taker.wants(step))):
                continue
            result, x = woven_result(BoundStep(source, self.device)), anchor_of(step).inputs[0]
            is_alike = len({(y.shape[0], y.size, y.shape[-1]) for y in (result, x) if y.rank}) == 1
            is_alike &= not row_factors_of(source)
            if is_alike and wanted[0] in variant_of(source).fusions(anchor_of(source)):
                yield taker, source, wanted[1]


def _regions_of(device: Device, graph: Graph) -> Callable[[Node], Region | None]:
    regions = Regions(graph, partial(widest_fusions, device))

    @cache
    def around(node: Node) -> Region | None:
        """Return a node's region; None if there is nothing to choose."""
        if node.op not in BEFORE_FUSION:
            return Region.of_one(node) if _is_contested_late(node) else None
        # A kernel can save a linear layer a pass, or the host's time. A list of rows may be a
        # sparse tensor, for which a new number of rows must need no new kernel.
        may_gain = node.op != "matmul" or bool(regions.followers(node))
        may_gain = may_gain or (node.rank > 2 and suits_tensor_tile(node, device))
        return regions.around(node) if may_gain else None

    return around


def _is_worth_opening(norm: Node, conv: Node, device: Device) -> bool:
    """Whether a convolution that can apply a norm as it reads had better do so."""
    if norm.op == "group_norm":  # a small one is one launch, and its statistics alone would be two
        return group_size(norm, ">", device).holds(device.settings)
    maker = conv_before(norm)
    if maker and Fusions.ROW_NORM in variant_of(maker).fusions(maker):
        return False
    # A matrix tile would apply it again for each tile of outputs.
    is_large = norm.size >= LARGE and norm.shape[-1] <= device.threshold("rows.elements")
    return norm.op in ROW_NORMS and is_large and not is_one_tap(conv)


def _is_contested_late(step: Node) -> bool:
    op = op_of(step)
    return op not in BEFORE_FUSION and len(variants_for(op)) > 1


CHOOSING: dict[str, Callable[[Chooser, Graph, Context], Graph]] = {
    **{name: partial(Chooser._select, ops=ops) for name, ops in _SELECTING.items()},
    "fuse": Chooser._fuse,
    "select_variants": Chooser._select_variants,
}
