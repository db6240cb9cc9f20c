"""A GPU's rates, and the time that they give to some work.

docs/internals/cost-model.md has the fit of the cost model.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.ir import DType


@dataclass(frozen=True)
class Chip:
    """The rates that real code reaches on a GPU."""

    name: str
    cores: int
    teraflops: Mapping[Unit, tuple[float, float]]
    """With half factors, and with float32. It has a rate for the tensor tile only if that runs."""
    tf32_teraflops: Mapping[Unit, float]
    """For those of MLX's kernels that can shorten float32 factors."""
    gigabytes: float
    """A second, for generated kernels."""
    stock_gigabytes: float
    """A second, for MLX's simple passes."""
    instructions: float
    """A second."""
    launch_seconds: float
    """What the device takes for any launch, besides its work."""
    host_seconds: Mapping[Unit, float]
    """What the host takes to queue a launch, where it is known to hold the device up."""
    is_measured: bool = False
    """Whether the rates were timed on this machine."""

    @property
    def has_tensor_tile(self) -> bool:
        return Unit.TENSOR_TILE in self.teraflops

    def without_tensor_tile(self) -> Chip:
        rates = dict(self.teraflops)
        rates.pop(Unit.TENSOR_TILE, None)
        return replace(self, teraflops=rates)

    def shortened(self, work: Work) -> Work:
        """Return the work as it is with TF32 on."""
        can_shorten = work.dtype is DType.f32 and work.unit in self.tf32_teraflops
        return replace(work, is_tf32=True) if can_shorten and work.multiplies else work

    def seconds(self, works: Iterable[Work]) -> float:
        """Return a step's time: the device's, or the host's to queue it if that is longer."""
        device = host = 0.0
        for work in works:
            device += work.launches * self.launch_seconds + self._working_seconds(work)
            host += work.launches * self.host_seconds.get(work.unit, 0)
        return max(device, host)

    def _working_seconds(self, work: Work) -> float:
        rate = self.teraflops[work.unit][not work.dtype.is_half]
        if work.is_tf32:
            rate = self.tf32_teraflops[work.unit]
        bandwidth = self.gigabytes
        if work.is_stock and work.multiplies:
            bandwidth = max(bandwidth, self.stock_gigabytes)
        elif work.is_stock:
            bandwidth = self.stock_gigabytes * work.utilisation
        return max(
            2 * work.multiplies / (1e12 * rate * work.utilisation),
            work.instructions / self.instructions,
            work.bytes_moved / (1e9 * bandwidth),
        )
