"""Tells the user when a memory limit makes a plan slower than stock MLX would be without one."""

from __future__ import annotations

import warnings

from mlx_kiln.codegen.variant import work_of
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.compiler.plan import listed_steps
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import OPS, Kind, kind_of

_NOTICEABLE_SECONDS = 0.02


def warn_if_slow(solution: Solution, limit: object) -> bool:
    """Warn if the plan is modelled as noticeably the slower of the two, and return whether so."""
    device, whole = solution.device, solution.whole
    steps = listed_steps(solution)
    ours = sum(n * device.chip.seconds((*step.work, *use.copies)) for step, use, n in steps)
    if ours < _NOTICEABLE_SECONDS or device.settings.kernels != "auto" or device.settings.is_exact:
        return False
    works: list[Work] = []
    for node in (x for x in whole.nodes if x.op in OPS):
        if kind_of(node) is not Kind.ELEMENTWISE:
            works += work_of(node, device)
        elif any(kind_of(user) is not Kind.ELEMENTWISE for user in whole.users[node]):
            works.append(Work(traffic(node)))  # mx.compile makes one pass of a chain
    if ours < (stock := device.chip.seconds(works)) + _NOTICEABLE_SECONDS:
        return False
    message = (
        f"under memory_limit={limit!r} this model is modelled at {ours / stock:.1f} times the time "
        "that stock MLX would take with no limit. A higher limit would be faster."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True
