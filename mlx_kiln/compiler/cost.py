"""The cost model: the seconds that some work takes on a chip. docs/performance.md has its fit."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from mlx_kiln.codegen.program import Lowered
from mlx_kiln.codegen.variant import variant_of
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Node
from mlx_kiln.ir.table import is_view
from mlx_kiln.settings import Settings


@dataclass(frozen=True)
class Chip:
    """The rates that real code reaches on a GPU."""

    teraflops: Mapping[Unit, tuple[float, float]]
    """With half factors, and with float32."""
    gigabytes: float
    """A second, for generated kernels and for products."""
    stock_gigabytes: float
    """A second, for MLX's other ops."""
    instructions: float
    """A second."""
    launch_seconds: float
    """What the device takes for any launch, besides its work."""
    host_seconds: Mapping[Unit, float]
    """What the host takes to queue a launch, where it is known to hold the device up."""

    def seconds(self, works: Iterable[Work]) -> float:
        """The host queues a step's launches while the device runs them: the slower one counts."""
        device = host = 0.0
        for work in works:
            device += work.launches * self.launch_seconds + self._working_seconds(work)
            host += work.launches * self.host_seconds.get(work.unit, 0)
        return max(device, host)

    def _working_seconds(self, work: Work) -> float:
        rate = self.teraflops[work.unit][not work.dtype.is_half] * 1e12 * work.utilisation
        is_stock_pass = work.is_stock and not work.multiplies
        bandwidth = 1e9 * (self.stock_gigabytes if is_stock_pass else self.gigabytes)
        return max(
            2 * work.multiplies / rate,
            work.instructions / self.instructions,
            work.bytes_moved / bandwidth,
        )


def _apple(teraflops: float, gigabytes: float, tensor_gain: float = 1) -> Chip:
    """From peak rates. The shares are fitted to published timings, but for our tiles', guesses.

    An M5's tensor units multiply halves `tensor_gain` times as fast, in `mx.matmul` alone.
    """
    shares = {
        Unit.SCALAR: 0.3,
        Unit.HALO_TILE: 0.6,
        Unit.SIMDGROUP_TILE: 0.6,
        Unit.HOPPER_TILE: 0.6,
        Unit.STOCK_CONV: 0.7,
    }
    rates = {unit: (share * teraflops, share * teraflops) for unit, share in shares.items()}
    rates[Unit.STOCK_MATMUL] = (0.7 * teraflops * tensor_gain, 0.7 * teraflops)
    return Chip(rates, 0.62 * gigabytes, 0.3 * gigabytes, 0.3e12 * teraflops, 10e-6, {})


def _hopper(gigabytes: float) -> Chip:
    """Measured. The simdgroup tile is only emulated there, and float32 is without TF32."""
    rates = {
        Unit.SCALAR: (12.0, 12.0),
        Unit.HALO_TILE: (40.0, 40.0),
        Unit.SIMDGROUP_TILE: (4.0, 4.0),
        Unit.HOPPER_TILE: (527.0, 527.0),
        Unit.STOCK_MATMUL: (660.0, 46.0),
        Unit.STOCK_CONV: (720.0, 34.0),
    }
    host = dict.fromkeys(Unit, 12e-6) | {Unit.STOCK_MATMUL: 40e-6, Unit.STOCK_CONV: 160e-6}
    return Chip(rates, gigabytes, 0.8 * gigabytes, 19e12, 6e-6, host)


CHIPS = {
    "M1": _apple(2.6, 68),
    "M1 Pro": _apple(5.3, 200),
    "M1 Max": _apple(10.6, 400),
    "M2": _apple(3.6, 100),
    "M2 Max": _apple(13.6, 400),
    "M3": _apple(3.5, 100),
    "M3 Max": _apple(15, 400),
    "M4": _apple(4, 120),
    "M4 Max": _apple(17, 546),
    "M5": _apple(4, 153, tensor_gain=4),
    "M5 Max": _apple(18, 614, tensor_gain=4),
    "H100": _hopper(2500),
    "H200": _hopper(3400),
}


def chip_named(device_name: str, default: str) -> str:
    """The chip that a device's name spells out most fully."""
    return max((name for name in CHIPS if name in device_name), key=len, default=default)


def work_of_step(step: Lowered, settings: Settings) -> list[Work]:
    return variant_of(step.node).work(step, settings)


def copies_in(step: Lowered, views: Container[Node]) -> list[Work]:
    """Its reshapes and transposes that MLX copies for, and so are not among the `views`."""
    return [Work(traffic(call)) for call in step.calls if is_view(call) and call not in views]


def modelled_seconds(steps: Iterable[Lowered], settings: Settings, views: Container[Node]) -> float:
    works = ([*work_of_step(step, settings), *copies_in(step, views)] for step in steps)
    return sum(map(CHIPS[settings.machine.chip].seconds, works))
