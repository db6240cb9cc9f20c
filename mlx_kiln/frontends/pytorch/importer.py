"""Turns the nodes of a functional ATen graph into `aten.*` nodes of the IR."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from mlx_kiln.errors import KilnError, UnsupportedError
from mlx_kiln.frontends.pytorch.dialect import CONVERTERS, OPERAND, expand
from mlx_kiln.frontends.pytorch.tensors import has_type, to_numpy, type_of
from mlx_kiln.ir import Builder, Constant, Node
from mlx_kiln.ir.graph import constant_node, input_node, result_node

aten = torch.ops.aten
_DESCRIBING = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_LARGEST_TABLE = 2**22
_ROOT = re.compile(r"^(.*\.(__self__|cell_contents)|\w+\[[^]]*\]|held)\.?")
"""How Dynamo, or `exporting`, starts the path of a module."""
_SUBSCRIPT = re.compile(r"(\.?_modules)?\['?([^]']*)'?\]")


def op_name(target: Any) -> str:
    return str(target).removesuffix(".default")


def operation(node: fx.Node) -> fx.Node:
    """The node that does the work: itself, or the op of which it picks one result."""
    return operation(node.all_input_nodes[0]) if node.target is operator.getitem else node


def results_of(graph: fx.Graph) -> Sequence[Any]:
    results: Any = graph.output_node().args[0]
    return list(results)


def _picked(getitem: fx.Node) -> int:
    index = getitem.args[1]
    assert isinstance(index, int)
    return index


def is_view(node: fx.Node) -> bool:
    return bool(getattr(operation(node).target, "is_view", False))


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = _given(node)  # attention and recurrent layers draw only for their dropout
    return bool(given.get("dropout_p", given.get("dropout", 1))) and given.get("train") is not False


def has_effect(node: fx.Node) -> bool:
    """Whether it does more than give a result, as the copy that writes to an input does."""
    return node.op == "call_function" and node.is_impure(impure_random=False)


class Importer:
    """Imports parts of one graph. `prefix` is the path of the module that it was traced from."""

    def __init__(self, module: fx.GraphModule, prefix: str = "") -> None:
        self._interpreter = fx.Interpreter(module, garbage_collect_values=False)
        self._names = _names(module.graph.nodes, prefix)
        self._refusals: dict[fx.Node, str] = {}
        self.constants: set[fx.Node] = set()
        """The nodes that depend on no input."""
        for node in module.graph.nodes:
            is_repeatable = node.op == "call_function" and not (is_random(node) or has_effect(node))
            if node.op == "get_attr" or (
                is_repeatable and {*node.all_input_nodes} <= self.constants
            ):
                self.constants.add(node)

    def refusal(self, node: fx.Node) -> str:
        """Why the node cannot be imported; empty if it can. Its converter is tried to tell."""
        if node in self.constants and has_type(self._example(node)):
            return ""
        return self._own_refusal(operation(node))

    def imported(self, outputs: Sequence[fx.Node], given: Mapping[fx.Node, Node]) -> list[Node]:
        """The values of `outputs`, from those that are `given`."""
        values = dict(given)
        for node in self._needed(outputs, lambda x: x in given or self._is_evaluated(x)):
            if node in given:
                continue
            if self._is_evaluated(node):
                values[node] = constant_node(Constant.of(to_numpy(self._evaluated(node))))
            elif reason := self.refusal(node):
                raise UnsupportedError(
                    f"{op_name(operation(node).target)} runs only in PyTorch: {reason}"
                )
            elif node.target is operator.getitem:
                values[node] = result_node(values[operation(node)], _picked(node))
            else:
                attrs, operands = _described(node)
                inputs = tuple(values[x] for x in operands)
                values[node] = Node(op_name(node.target), inputs, attrs, (), (self._names[node],))
        return [values[node] for node in outputs]

    def _own_refusal(self, node: fx.Node) -> str:
        if node not in self._refusals:
            try:
                self._try(node)
                self._refusals[node] = ""
            except (KilnError, ValueError, TypeError, LookupError, ArithmeticError) as error:
                self._refusals[node] = str(error) or type(error).__name__
        return self._refusals[node]

    def _try(self, node: fx.Node) -> None:
        if (name := op_name(node.target)) not in CONVERTERS:
            raise UnsupportedError("there is no converter for it")
        attrs, operands = _described(node)
        examples = list(map(self._example, operands))
        if not all(map(has_type, examples)):
            raise UnsupportedError("the IR has no type for an operand")
        if name.startswith("aten.as_strided") and not _starts_in_order(operands[0]):
            raise UnsupportedError("it depends on how its operand is stored")
        expand(Builder(), Node(name, (), attrs), [input_node("", type_of(x)) for x in examples])

    def _is_evaluated(self, node: fx.Node) -> bool:
        """Whether it is a constant that PyTorch computes once. A fill or a view needs no memory."""
        if node not in self.constants or not has_type(example := self._example(node)):
            return False
        is_table = node.all_input_nodes and not is_view(node) and example.numel() <= _LARGEST_TABLE
        return bool(is_table or self._own_refusal(operation(node)))

    def _evaluated(self, node: fx.Node) -> Any:
        values = self._interpreter.env
        for each in self._needed([node], values.__contains__):
            if each not in values:
                values[each] = self._interpreter.run_node(each)
        return values[node]

    def _needed(self, ends: Sequence[fx.Node], is_leaf: Callable[[fx.Node], bool]) -> list[fx.Node]:
        """The ends and what they read, back to the leaves, in the graph's order."""
        found, waiting = set(), list(ends)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += () if is_leaf(node) else node.all_input_nodes
        return sorted(found)

    def _example(self, node: fx.Node) -> Any:
        return self._evaluated(node) if node.op == "get_attr" else node.meta.get("val")


def _given(node: fx.Node) -> dict[str, Any]:
    """Every argument by name, in the schema's order."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    positional = dict(zip((x.name for x in declared), node.args, strict=False))
    return {x.name: x.default_value for x in declared} | positional | dict(node.kwargs)


def _described(node: fx.Node) -> tuple[dict[str, Any], list[fx.Node]]:
    """The attributes and the operands of its `aten.*` node."""
    operands: list[fx.Node] = []

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(plain, argument))
        if isinstance(argument, fx.Node):
            operands.append(argument)
            return OPERAND
        if not isinstance(argument, bool | int | float | str | None):
            raise UnsupportedError(f"an argument is a {type(argument).__name__}")
        return argument

    arguments = plain([x for name, x in _given(node).items() if name not in _DESCRIBING])
    results = node.meta["val"]
    if isinstance(results, list | tuple):
        results = results[: 1 + max(map(_picked, node.users), default=0)]
        results = [torch.empty(0) if x is None else x for x in results]  # a gradient left out
    else:
        results = [results]
    if not all(map(has_type, results)):
        raise UnsupportedError("the IR has no type for a result")
    types = list(map(type_of, results))
    gives, shapes = tuple(x.dtype for x in types), tuple(x.shape for x in types)
    return {"arguments": arguments, "gives": gives, "shapes": shapes}, operands


def _starts_in_order(node: fx.Node) -> bool:
    """Whether its elements lie in order from the start of its memory, on every call."""
    return node.op != "placeholder" and not is_view(node) and node.meta["val"].is_contiguous()


def _names(nodes: Iterable[fx.Node], prefix: str) -> dict[fx.Node, str]:
    """Each op's module and kind, as in `decoder.conv_in/convolution`, numbered if need be."""
    names, counts = {}, Counter[str]()
    for node in (x for x in nodes if isinstance(x.target, torch._ops.OpOverload)):
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        path, _ = next(reversed(stack.values()), ("", None))
        path = _SUBSCRIPT.sub(r".\2", _ROOT.sub("", path)).strip(".")
        kind = op_name(node.target).split(".")[1].strip("_")
        name = f"{f'{prefix}.{path}'.strip('.')}/{kind}".removeprefix("/")
        names[node] = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
    return names
