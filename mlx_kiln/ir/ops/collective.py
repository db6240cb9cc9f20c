"""The one op by which ranks talk to each other."""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.errors import KilnError
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.tracing import reading_values
from mlx_kiln.ir.types import TensorType, with_size


def _gathered_type(x: TensorType, turn: TensorType, *, ranks: int) -> tuple[TensorType, ...]:
    return TensorType(x.dtype, with_size(x.shape, 0, ranks * x.shape[0])), turn


@op("all_gather", _gathered_type, scratch=temporaries(0))
def all_gather(
    x: mx.array, turn: mx.array, *, ranks: int, group: mx.distributed.Group | None = None
) -> list[mx.array]:
    """Every rank's `x`, joined along axis 0. Each hands `turn` to the next, to fix their order."""
    return [gathered(x, group), turn]


def gathered(x: mx.array, group: mx.distributed.Group | None) -> mx.array:
    """At once, since MLX would be free to run lazy ones in a different order on each rank."""
    with reading_values("a model with a group cannot run under mx.compile"):
        mx.eval(x)
    try:
        result = mx.distributed.all_gather(x, group=group)
        mx.eval(result)
    except RuntimeError as error:
        raise KilnError(f"another rank has failed, or cannot be reached: {error}") from error
    return result
