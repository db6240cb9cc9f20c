"""The Python numbers that Dynamo passes to a graph once it has seen them change."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from mlx_kiln.frontends.pytorch.examples import example_of

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Scalars:
    """Takes the numbers out of a graph's arguments, and computes what follows from them alone.

    A number that only scales or shifts tensors, such as a guidance scale, becomes a tensor, so one
    plan serves all its values. Any other, such as a size, is fixed in the graph.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._numbers: list[fx.Node] = []
        from_sizes = _sizes_among(self._placeholders)
        known: set[fx.Node] = set()
        for node in module.graph.nodes:
            operands = node.all_input_nodes
            is_given = not operands or (node.target == "item" and operands[0].op == "placeholder")
            if isinstance(example_of(node), _SYMBOLS) and (is_given or known.issuperset(operands)):
                self._numbers.append(node)
                known.add(node)
                if not from_sizes.isdisjoint(operands):
                    from_sizes.add(node)
        read = [x for x in self._numbers if not known.issuperset(x.users)]
        self._as_tensors = [
            x
            for x in read
            if x not in from_sizes and all(_only_scales(y, x) for y in x.users.keys() - known)
        ]
        self._as_constants = [x for x in read if x not in self._as_tensors]

    def separated(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
        """The arguments of a `fixed` graph, and the numbers that it has to be fixed for."""
        if not self._numbers:
            return arguments, []
        values = dict(zip(self._placeholders, arguments, strict=True))
        for node in (x for x in self._numbers if x not in values):
            operands = fx.map_arg(node.args, values.__getitem__)
            function = node.target if callable(node.target) else operator.methodcaller(node.target)
            values[node] = function(*operands)
        tensors = (torch.tensor(float(values[x]), dtype=torch.float32) for x in self._as_tensors)
        return (*arguments, *tensors), [values[x] for x in self._as_constants]

    def fixed(self, numbers: Sequence[Any]) -> fx.GraphModule:
        graph = fx.Graph()
        values: dict[fx.Node, Any] = {x: graph.placeholder(x.name) for x in self._placeholders}
        for old, new in values.items():
            new.meta["example_value"] = example_of(old)
        values |= dict.fromkeys(self._numbers)
        values |= {x: graph.placeholder(f"{x.name}_tensor") for x in self._as_tensors}
        values |= zip(self._as_constants, numbers, strict=True)
        for node in self._module.graph.nodes:
            if node not in values:
                values[node] = graph.node_copy(node, values.__getitem__)
        return fx.GraphModule(self._module, graph)


def _sizes_among(placeholders: Sequence[fx.Node]) -> set[fx.Node]:
    """The numbers that are sizes of the tensors, each of which needs a plan anyway."""
    examples = {x: example_of(x) for x in placeholders}
    sizes = {str(n) for x in examples.values() if isinstance(x, torch.Tensor) for n in x.shape}
    return {
        x for x, value in examples.items() if isinstance(value, _SYMBOLS) and str(value) in sizes
    }


def _only_scales(user: fx.Node, number: fx.Node) -> bool:
    """Whether a float32 tensor with no axes would give the same result in the number's place."""
    others = [example_of(x) for x in user.args if x is not number]
    if user.target not in (*_ARITHMETIC, *_IN_PLACE) or len(others) != 1:
        return False
    (x,) = others
    is_short = isinstance(x, torch.Tensor) and x.is_floating_point() and x.element_size() <= 4
    return is_short and (x.ndim > 0 or x.dtype is torch.float32)
