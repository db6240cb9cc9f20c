"""Which variants may run a node, by the options and by the named thresholds."""

from __future__ import annotations

from functools import reduce
from operator import or_

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.variant import Variant, variant_of, variants_for
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.fusion import anchor_of, op_of
from mlx_kiln.settings import Fusions

BEFORE_FUSION = ("conv", "matmul", "attention")
"""The ops whose variants change the graph around them, and so are chosen before it is fused."""


class Candidates:
    """The variants for one step."""

    def __init__(self, step: Node, device: Device) -> None:
        self._node, self._device = anchor_of(step), device
        self._refusals = refusals(step, device)
        settings = device.settings
        able = [each for each, refusal in self._refusals.items() if not refusal]
        if settings.is_frugal:
            able = [each for each in able if each.is_frugal] or able
        if settings.kernels == "generated" or settings.is_frugal:
            able = [each for each in able if each.is_generated] or able
        self.able = able or [variants_for(op_of(step))["stock"]]
        self._bounds = {each: list(each.bounds(self._node, device)) for each in self.able}

    def contenders(self) -> tuple[Variant, ...]:
        """Return those that a threshold of the user's picks, or else those within their bounds."""
        settings, bounds = self._device.settings, self._bounds
        within = [x for x in self.able if all(bound.holds(settings) for bound in bounds[x])]
        set_by_user = settings.overridden
        picked = [
            x for x in within if any(b.decisive and b.threshold in set_by_user for b in bounds[x])
        ]
        return tuple(picked or within or self.able)

    def reason(self, best: Variant, comparisons: tuple[str, ...]) -> str:
        """Explain a choice: the bounds that decided it, the comparisons, and what could not run."""
        settings, notes = self._device.settings, list(comparisons)
        sizes = dict.fromkeys(
            bound.describe(settings)
            for each, bounds in self._bounds.items()
            for bound in bounds
            if bound.holds(settings) == (each is best) and not bound.is_idle(settings)
        )
        if settings.kernels != "auto":
            notes.append(f'kernels="{settings.kernels}"')
        elif not any(each.is_generated for each in self.able):
            declined = ((x, why) for x, why in self._refusals.items() if why and x.is_generated)
            notes += [f"not {x.name}: {why}" for x, why in declined]
        if settings.is_frugal:
            notes.append("memory is too short for much scratch")
        return "; ".join(filter(None, (best.summary, ", ".join(sizes), *notes)))


def refusals(step: Node, device: Device) -> dict[Variant, str | None]:
    """Return each variant that the options allow, with why it cannot run the step, or None."""
    node, needed, settings = anchor_of(step), _fusions_in(step), device.settings
    found = {
        each: each.declines(node, device)
        or (
            "it cannot take in the ops around it"
            if needed and each.is_generated and needed & ~each.fusions(node)
            else None
        )
        for each in variants_for(op_of(step)).values()
        if not (each.takes_moments or (each.is_exact and not settings.is_exact))
        and not (each.is_generated and settings.kernels == "stock")
    }
    exact = [each for each, refusal in found.items() if each.is_exact and not refusal]
    return dict.fromkeys(exact) if exact else found


def fusions_of(device: Device, node: Node) -> Fusions:
    """Return what a node's variant takes in; if that is chosen after fusion, what any would."""
    return variant_of(node).fusions(node) if node.op in BEFORE_FUSION else _any(device, node)


def widest_fusions(device: Device, node: Node) -> Fusions:
    """Return all that any variant takes in. A linear layer only gets what no other kernel takes."""
    return Fusions.NOTHING if node.op == "matmul" else _any(device, node)


def _any(device: Device, node: Node) -> Fusions:
    able = (each.fusions(node) for each, refusal in refusals(node, device).items() if not refusal)
    return reduce(or_, able, Fusions.NOTHING)


def _fusions_in(step: Node) -> Fusions:
    anchor, found = anchor_of(step), Fusions.NOTHING
    if anchor is not step:
        found |= Fusions.GATHER if any(x.inputs for x in anchor.inputs) else found
        found |= Fusions.EPILOGUE if step.attrs["body"].users[anchor] else found
    return found
