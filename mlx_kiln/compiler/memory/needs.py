"""The memory of stages that run in turn. Each one's weights stay while the others run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mlx_kiln.codegen.program import Program
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Constant
from mlx_kiln.ir.types import ceil_div


class Need(NamedTuple):
    """The weights that some stages hold, and the most that any takes besides."""

    weights: frozenset[Constant]
    working_bytes: int

    @staticmethod
    def of(program: Program, peak_bytes: int) -> Need:
        weights = Need(frozenset(program.held), 0)
        return weights._replace(working_bytes=peak_bytes - weights.weight_bytes)

    @staticmethod
    def together(needs: Iterable[Need]) -> Need:
        weights, working = zip(*needs, strict=True)
        return Need(frozenset().union(*weights), max(working))

    @property
    def weight_bytes(self) -> int:
        return sum(x.type.nbytes for x in self.weights)

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes


class MemoryLimitError(InputError):
    """No plan fits in `memory_limit`. The leanest has this `need`."""

    def __init__(self, limit: object, need: Need) -> None:
        super().__init__(
            f"memory_limit={limit!r} is too small at these shapes. The smallest that works is "
            f"{need.peak_bytes} bytes ({ceil_div(need.peak_bytes, 2**20)}MiB)"
        )
        self.need = need

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the message, and no weights."""
        return InputError, self.args
