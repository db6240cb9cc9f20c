"""Runs Metal kernel text on the CPU, more strictly than a Mac would.

See docs/internals/simulator.md.
"""

from mlx_kiln.runtime.targets.host.launcher import launchers
from mlx_kiln.runtime.targets.host.source import complete_source

__all__ = ["complete_source", "launchers"]
