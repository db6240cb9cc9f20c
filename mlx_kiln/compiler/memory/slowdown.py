"""Tells the user when a memory limit makes a plan slower than stock MLX would be without one."""

from __future__ import annotations

import warnings

from mlx_kiln.codegen.chains import compiled_chains
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.compiler.plan import listed_steps
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import OPS

_NOTICEABLE_SECONDS = 0.02


def warn_if_slow(solution: Solution, limit: object) -> bool:
    """Warn if the plan is modelled as noticeably the slower of the two, and return whether so."""
    device, whole = solution.device, solution.whole
    steps = listed_steps(solution)
    ours = sum(n * device.chip.seconds((*step.work, *use.copies)) for step, use, n in steps)
    if ours < _NOTICEABLE_SECONDS or device.settings.kernels != "auto" or device.settings.is_exact:
        return False
    chains = compiled_chains(whole)
    nodes = (x for x in whole.nodes if x.op in OPS)
    works = [work for x in nodes for work in (chains[x] if x in chains else work_of(x, device))]
    if ours < (stock := device.chip.seconds(works)) + _NOTICEABLE_SECONDS:
        return False
    message = (
        f"under memory_limit={limit!r} this model is modelled at {ours / stock:.1f} times the time "
        "that stock MLX would take with no limit. A higher limit would be faster."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return True
