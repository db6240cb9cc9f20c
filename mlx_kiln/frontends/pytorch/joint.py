"""Runs the joint graph of a PyTorch function and its gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.pytorch.examples import example_of
from mlx_kiln.frontends.pytorch.importer import Importer, is_random, results_of
from mlx_kiln.frontends.pytorch.lowering import Function, joint_module
from mlx_kiln.frontends.pytorch.partition import Partition
from mlx_kiln.frontends.pytorch.replays import is_tracked, pulled_back
from mlx_kiln.frontends.pytorch.segments import Planner, Segment
from mlx_kiln.frontends.pytorch.tensors import Layout, has_type, to_arrays, to_tensors, type_of
from mlx_kiln.ir import Graph
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.gradients import COTANGENT, GRADIENT
from mlx_kiln.ir.tracing import submit

Flags = tuple[bool, ...]


class Joint(ABC):
    """A function's gradient for some of its arguments, given the cotangents of some results."""

    has_forward = False
    """Whether `forward` may run in place of the function's own plan."""

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Any]:
        """Return the function's results, and what `backward` reads."""
        raise NotImplementedError

    @abstractmethod
    def backward(
        self, arguments: Sequence[Any], cotangents: Sequence[Any], kept: Any
    ) -> tuple[Tensor | None, ...]:
        """Return a gradient or None for each argument. `kept` is from `forward`, or None."""


def joint_of(
    module: fx.GraphModule,
    arguments: Sequence[Any],
    wanted: Flags,
    read: Flags,
    weights: Mapping[int, str],
    scope: str,
    planner: Planner,
) -> Joint:
    """`weights` names the arguments that may be compiled in, by position."""
    joint = joint_module(_detaching(module, read), [0 if x is None else x for x in arguments])
    if len(joint.graph.find_nodes(op="placeholder")) != len(arguments) + sum(read):
        raise UnsupportedError("AOTAutograd has changed its arguments")
    results = list(results_of(joint.graph))
    gradients = zip(results[len(read) :], wanted, strict=True)
    results[len(read) :] = (x if is_wanted else None for x, is_wanted in gradients)
    joint.graph.output_node().args = (tuple(results),)
    joint.graph.eliminate_dead_code()
    importer, nodes = Importer(joint, scope), list(joint.graph.nodes)
    is_ours = not any(is_random(x) or importer.refusal(x) for x in nodes if x.op == "call_function")
    if is_ours and all(isinstance(x, fx.Node) for x in results[: len(read)]):
        return _Halved(joint, importer, len(arguments), weights, planner)
    return _Mixed(joint, len(arguments), weights, scope, planner)


def _detaching(module: fx.GraphModule, read: Flags) -> fx.GraphModule:
    """Return a module whose results have no gradient unless they are `read`."""
    graph = deepcopy(module.graph)
    end, results = graph.output_node(), list(results_of(graph))
    with graph.inserting_before(end):
        for index, x in enumerate(results):
            if not read[index] and torch.is_tensor(example_of(x)):
                results[index] = graph.call_method("detach", (x,))
    end.args = (tuple(results),)
    return fx.GraphModule(module, graph)


def has_saving_hooks() -> bool:
    """Whether hooks, such as a checkpoint's, decide what is kept for the backward pass."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


class Recorded(Joint):
    """A function with AOTAutograd's gradient, which runs once, with every result's cotangent."""

    def __init__(self, function: Function, tracked: Flags) -> None:
        self._function, self._tracked = function, tracked

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Any]:
        inputs = [x.detach().requires_grad_() if is_tracked(x) else x for x in arguments]
        with torch.enable_grad():
            if has_saving_hooks():
                with torch.autograd.graph.saved_tensors_hooks(type, Tensor):  # keeps nothing
                    return self._function(*inputs), None
            results = self._function(*inputs)
        return results, (inputs, list(compress(results, self._tracked)))

    def backward(
        self, arguments: Sequence[Any], cotangents: Sequence[Any], kept: Any
    ) -> tuple[Tensor | None, ...]:
        inputs, results = kept
        return pulled_back(results, inputs, cotangents, keeps_graph=False)


class _Mixed(Joint):
    """PyTorch runs some of its ops. The backward pass computes the function again."""

    def __init__(
        self,
        joint: fx.GraphModule,
        count: int,
        weights: Mapping[int, str],
        scope: str,
        planner: Planner,
    ) -> None:
        joint.graph.output_node().args = (tuple(results_of(joint.graph)[-count:]),)
        joint.graph.eliminate_dead_code()
        places = joint.graph.find_nodes(op="placeholder")
        named = {places[index]: name for index, name in weights.items()}
        self._strides = [x.meta["val"].stride() for x in places[count:]]
        self._run = Partition(joint, named, scope, planner).module.forward

    def backward(
        self, arguments: Sequence[Any], cotangents: Sequence[Any], kept: Any
    ) -> tuple[Tensor | None, ...]:
        pairs = zip(cotangents, self._strides, strict=True)  # the graph's views rely on these
        seeds = (x.new_empty_strided(x.shape, strides).copy_(x) for x, strides in pairs)
        return tuple(self._run(*arguments, *seeds))


class _Halved(Joint):
    """All of it is compiled, so the values between its passes never leave MLX."""

    def __init__(
        self,
        joint: fx.GraphModule,
        importer: Importer,
        count: int,
        weights: Mapping[int, str],
        planner: Planner,
    ) -> None:
        places, outputs = joint.graph.find_nodes(op="placeholder"), results_of(joint.graph)
        self._are_tensors = [has_type(x.meta.get("val")) for x in places[:count]]
        self._have_gradients = [x is not None for x in outputs[-count:]]
        given, seeds = list(compress(places, self._are_tensors)), places[count:]
        results, gradients = outputs[:-count], list(filter(None, outputs[-count:]))
        names = [*(x.name for x in given), *(f"{COTANGENT}{i}" for i in range(len(seeds)))]
        inputs = {
            x: input_node(name, type_of(x.meta["val"]))
            for x, name in zip([*given, *seeds], names, strict=True)
        }
        graph = Graph(
            tuple(inputs.values()),
            tuple(importer.imported([*results, *gradients], inputs)),
            (*(x.name for x in results), *(f"{GRADIENT}{i}" for i in range(len(gradients)))),
        )
        named = {given.index(places[index]): name for index, name in weights.items()}
        self._segment, self._planner = Segment(graph, named, (), planner), planner
        self._cotangents = len(seeds)
        self._results = [Layout.of(x.meta["val"]) for x in results]
        # An argument's elements may share memory, as after `expand`. Its gradient's may not.
        dense = (torch.empty_like(x.meta["val"]) for x in compress(places, self._have_gradients))
        self._gradients = list(map(Layout.of, dense))

    def _bound(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """Return the halves for the weights as they are now, and the tensors that they take."""
        tensors = [*compress(arguments, self._are_tensors), *[None] * self._cotangents]
        plans, inputs = self._segment.bound(tensors)
        taken = [inputs[name] for name in plans.types if not name.startswith(COTANGENT)]
        halves = self._planner.halves(plans)
        self.has_forward = halves.has_same_results
        return halves, taken

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Any]:
        halves, tensors = self._bound(arguments)
        program = halves.forward_stage.program
        results, kept = halves.forward(inputs := to_arrays(tensors, program.input_orders))
        submit([*inputs, *kept])  # autograd may run the backward pass on another thread
        outputs = to_tensors(results, self._results, tensors, program.output_orders)
        return outputs, (halves, inputs, kept)

    def backward(
        self, arguments: Sequence[Any], cotangents: Sequence[Any], kept: Any
    ) -> tuple[Tensor | None, ...]:
        if kept is None:
            halves, tensors = self._bound(arguments)
            kept = halves, to_arrays(tensors), None
        halves, inputs, values = kept
        program = halves.backward_stage.program
        orders = {i - len(inputs): order for i, order in program.input_orders.items()}
        gradients = halves.backward(inputs, to_arrays(cotangents, orders), values)
        others = [x for x in (*arguments, *cotangents) if x is not None]
        found = iter(to_tensors(gradients, self._gradients, others, program.output_orders))
        return tuple(next(found) if flag else None for flag in self._have_gradients)
