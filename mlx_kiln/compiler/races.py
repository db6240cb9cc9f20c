"""Races a plan's doubtful kernels against MLX's own, once the plan has run enough to repay that."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from mlx_kiln.codegen.variant import Variant, variant_of, variants_for
from mlx_kiln.compiler import accounts
from mlx_kiln.compiler.candidates import BEFORE_FUSION, Candidates
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.driver import searched_again
from mlx_kiln.compiler.excerpts import signature
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.compiler.tuning import is_timeable, times_of
from mlx_kiln.ir.ops.fusion import op_of
from mlx_kiln.ir.tracing import is_under_a_transform
from mlx_kiln.passes.fusion.regions import Region

_DOUBTFUL_GAIN = 3.0
"""A kernel that is modelled to be faster by less may be slower."""
_CLEAR_WIN = 1.05
_LEAST_SHARE = 0.005
"""Of the plan's time, for all the layers of one shape."""
_AT_STAKE = 0.5
"""The share of its generated products' time that a plan stands to lose."""
_RACE_SECONDS, _RACE_RUNS, _STEP_SECONDS = 0.15, 20, 0.003
"""The least that a race takes, how often it runs its layer, and what planning a step takes."""


class _Heat(NamedTuple):
    signature: str
    region: Region
    chooser: Chooser
    rivals: list[Variant]
    """The chosen kernel, and MLX's best variant."""


def _raced(heats: list[_Heat]) -> dict[str, str]:
    winners = {}
    for key, region, chooser, rivals in heats:
        ours, stock = times_of(region, chooser, rivals)
        if _CLEAR_WIN * stock < ours:
            winners[key] = rivals[1].name
    return winners


class Doubts:
    """The generated products of one plan, which no timing has yet borne out."""

    def __init__(self, solution: Solution, options: Options) -> None:
        self._solution, self._options = solution, options
        chip, program = solution.device.chip, solution.program
        distinct: dict[str, float] = {}
        self._seconds = at_stake = 0.0
        for step, turns in zip(program.steps, program.turns, strict=True):
            self._seconds += turns * (seconds := chip.seconds(step.work))
            if op_of(step.node) in BEFORE_FUSION and variant_of(step.node).is_generated:
                distinct[str([(x.kernel.name, x.sizes) for x in step.launches])] = seconds
                at_stake += turns * seconds
        self._cost = _STEP_SECONDS * len(program.steps)
        self._cost += sum(_RACE_SECONDS + _RACE_RUNS * x for x in distinct.values())
        self._account = accounts.Account(solution.device, str([*distinct]), _AT_STAKE * at_stake)

    @staticmethod
    def of(solution: Solution, options: Options) -> Doubts | None:
        """Return a plan's doubts; None if the user steers the variants, or a race has no room."""
        is_settled = options.tune or options.thresholds or options.chip or options.group
        is_free = options.kernels == "auto" and not (is_settled or options.settings.is_exact)
        if is_free and options.memory_limit is None and accounts.may_choose(solution.device):
            return Doubts(solution, options)
        return None

    def are_due(self) -> bool:
        """Count a run, and return whether `winners` is known or has been earned."""
        self._account.count()
        is_known = "winners" in self._account.notes
        return is_known or (self._account.repays(self._cost) and not is_under_a_transform())

    def winners(self) -> dict[str, str]:
        """Return the stock variants that have beaten a kernel, by the layer's signature."""
        if "winners" not in self._account.notes:
            self._account.note(winners=_raced(self._heats()) if self._account.saving else {})
        return dict(self._account.notes["winners"])

    def _heats(self) -> list[_Heat]:
        whole, options = self._solution.whole, self._options
        best = searched_again(whole, self._solution.device, options)
        graph, chooser = best.split.graph if best.split else whole, best.chooser
        regions = map(chooser.regions(graph), (x for x in graph.nodes if x.op in BEFORE_FUSION))
        layers = [(signature(x.anchor), x) for x in regions if x and is_timeable(x)]
        counts, room = Counter(key for key, _ in layers), options.limit_bytes - best.least_bytes
        return [
            _Heat(key, region, chooser, rivals)
            for key, region in dict(layers).items()
            if (rivals := self._rivals(region, chooser, counts[key], room))
        ]

    def _rivals(self, region: Region, chooser: Chooser, count: int, room: int) -> list[Variant]:
        """Return the chosen kernel and MLX's best variant, if that is worth a race."""
        choice = chooser.choose(region.anchor, {region.anchor: region}.get)
        if not choice or not (ours := variants_for(region.anchor.op)[choice.variant]).is_generated:
            return []
        own, able = chooser.price(region, ours), Candidates(region.anchor, chooser.device).able
        prices = {x: chooser.price(region, x) for x in able if not x.is_generated}
        times = {
            variant: price.seconds
            for variant, price in prices.items()
            if price.scratch_bytes <= own.scratch_bytes + room and price.excess <= 1
        }
        stock = min(times, key=times.__getitem__, default=None)
        matters = count * own.seconds >= _LEAST_SHARE * self._seconds
        return (
            [ours, stock]
            if matters and stock and times[stock] < _DOUBTFUL_GAIN * own.seconds
            else []
        )
