"""What the driver makes of one graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.memory.footprint import Footprint
from mlx_kiln.ir import Graph
from mlx_kiln.ir.substitution import Substitution


@dataclass(frozen=True)
class Solution:
    """A graph's emitted program, with the memory that it takes."""

    whole: Graph
    """The graph normalised, and not split."""
    graph: Graph
    """Its steps, as the last pass left them."""
    program: Program
    memory: Footprint
    device: Device
    """With the settings that memory fitting came to."""
    kept_wide: Mapping[str, str] = field(default_factory=dict)
    """The model's nodes that stay in float32, each with the reason."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The module of each of the model's nodes whose name does not hold it."""

    def substituted(self, substitution: Substitution) -> Solution:
        """Return the same steps and kernels on other weights."""
        whole, graph = substitution.graph(self.whole), substitution.graph(self.graph)
        program = self.program.renamed(substitution.nodes, substitution.nodes)
        return replace(self, whole=whole, graph=graph, program=program)
