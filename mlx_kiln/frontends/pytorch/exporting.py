"""Traces a whole call without running it, to plan or to save it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from mlx_kiln.errors import KilnError, UnsupportedError
from mlx_kiln.frontends.pytorch.containers import Copier, entries, is_plain_object
from mlx_kiln.frontends.pytorch.importer import Importer, results_of
from mlx_kiln.frontends.pytorch.lowering import first_line, lowered
from mlx_kiln.frontends.pytorch.partition import Partition
from mlx_kiln.frontends.pytorch.segments import Planner
from mlx_kiln.frontends.pytorch.snapshots import snapshot_of
from mlx_kiln.frontends.pytorch.tensors import to_numpy, type_of
from mlx_kiln.frontends.tracing.calls import RESULT, Call, Trace
from mlx_kiln.frontends.tracing.forms import PLAIN, Form, taken_apart
from mlx_kiln.ir import Constant, Graph, TensorType
from mlx_kiln.ir.graph import constant_node, input_node

_LITERAL = "lifted_tensor"
"""Part of the name that an export gives a tensor which the code makes from numbers."""
_BOOKKEEPING = ("_flat_weights", "_graph")
"""Attributes of PyTorch's own recurrent layers and graph modules, which exporting changes."""
_WRITE = torch.ops.aten.copy_.default


@dataclass(frozen=True)
class Export:
    """One call as an ATen graph. Its results come first, and then the tensors that it stores."""

    call: Call
    module: fx.GraphModule
    tensors: Mapping[fx.Node, torch.Tensor]
    """What each input of the graph stands for. The call's arrays are the last."""
    weights: Mapping[fx.Node, str]
    results: Form
    result_names: tuple[str, ...]
    changed_arguments: Sequence[str]
    changed_attributes: Sequence[str]

    @property
    def output_types(self) -> dict[str, TensorType]:
        pairs = zip(self.result_names, results_of(self.module.graph), strict=False)
        return {name: type_of(x.meta["val"]) for name, x in pairs}

    def plans(self, planner: Planner) -> list[Any]:
        segments = Partition(self.module, self.weights, "", planner).segments
        return [
            each.bound([self.tensors.get(x) for x in operands])[0] for each, operands in segments
        ]

    def trace(self) -> Trace:
        """Raises unless one graph of ours can stand for the call."""
        placeholders = list(self.tensors)
        held = placeholders[: len(placeholders) - len(self.call.arrays)]
        inputs = {
            node: input_node(name, type_of(self.tensors[node]))
            for name, node in zip(self.call.arrays, placeholders[len(held) :], strict=True)
        }
        names = dict(self.weights) | {x: node.attrs["name"] for x, node in inputs.items()}
        written = (x.args[0] for x in self.module.graph.nodes if x.target is _WRITE)
        for name in (*self.changed_arguments, *(names.get(x, x.name) for x in written)):
            raise UnsupportedError(f"a call changes {name!r}, as a cache or training does")
        for name in self.changed_attributes[:1]:
            warnings.warn(f"the module changes {name!r}, which its trace does not", stacklevel=2)
        constants = {x: constant_node(self._constant(x)) for x in held if x.users}
        results = results_of(self.module.graph)[: len(self.result_names)]
        outputs = Importer(self.module).imported(results, constants | inputs)
        graph = Graph(tuple(inputs.values()), tuple(outputs), self.result_names)
        return Trace(graph, self.call.spelling, self.results)

    def _constant(self, node: fx.Node) -> Constant:
        if node in self.weights:
            return snapshot_of(self.tensors[node]).constant(self.weights[node])
        return Constant.of(to_numpy(self.tensors[node]))


class _Flat(torch.nn.Module):
    """A function of a list of tensors, beside the module whose weights it reads."""

    def __init__(self, held: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.held, self._function = held, function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._function(tensors)


def exported(original: Any, call: Call, weights: Mapping[str, torch.Tensor]) -> Export:
    """The call's arrays are tensors, whose values are not read.

    The code runs on copies of the module and of the arguments, which take its side effects.
    """
    copier = Copier(lambda x: x, lambda x: isinstance(x, torch.nn.Module), always=True)
    twin = copier(getattr(original, "__self__", original))
    function = MethodType(original.__func__, twin) if isinstance(original, MethodType) else twin
    seen: list[Any] = []

    def flat(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        positional, named = Copier(lambda x: x, is_plain_object, always=True)(
            call.arguments(tensors)
        )
        arguments = dict(zip(call.forms, (*positional, *named.values()), strict=True))
        before = [dict(_contents(x, "", set())) for x in (arguments, twin)]
        outputs: dict[str, torch.Tensor] = {}
        result = function(*positional, **named)
        form = taken_apart(result, RESULT, outputs, torch.is_tensor, _holds_tensors)
        changes = [_changes(old, x) for old, x in zip(before, (arguments, twin), strict=True)]
        seen[:] = form, tuple(outputs), *map(list, changes)
        stored = (x for each in changes for x in each.values() if torch.is_tensor(x))
        return [*outputs.values(), *stored]

    graphs: list[fx.GraphModule] = []

    def kept(module: fx.GraphModule) -> fx.GraphModule:
        graphs.append(module)
        return module

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(
                _Flat(twin, flat), tuple(call.arrays.values()), strict=False
            )
            known = {**program.state_dict, **program.constants}
            specs = [
                x for x in program.graph_signature.input_specs if x.kind is not InputKind.USER_INPUT
            ]
            tensors = [*(known[str(x.target)] for x in specs), *call.arrays.values()]
            lowered(program.graph_module, tensors, kept)
    except KilnError:
        raise
    except Exception as error:  # the module's own code may raise anything
        cause = first_line(error)
        raise UnsupportedError(f"PyTorch cannot export this call as one graph: {cause}") from error
    by_node = dict(zip(graphs[0].graph.find_nodes(op="placeholder"), tensors, strict=True))
    for spec, node in zip(specs, list(by_node), strict=False):
        if _LITERAL in str(spec.target) and not any(x.target is _WRITE for x in node.users):
            _make_constant(graphs[0], node, by_node.pop(node))
    names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    own = {node: names[id(x)] for node, x in by_node.items() if id(x) in names}
    return Export(call, graphs[0], by_node, own, *seen)


def _make_constant(module: fx.GraphModule, placeholder: fx.Node, value: torch.Tensor) -> None:
    """Make an input a constant, as in Dynamo's graph, so that tables made from it are folded."""
    module.register_buffer(placeholder.name, value)
    with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
        placeholder.replace_all_uses_with(module.graph.get_attr(placeholder.name))
    module.graph.erase_node(placeholder)


def _holds_tensors(value: Any) -> bool:
    return is_plain_object(value) and any(
        torch.is_tensor(x) for _, x in _contents(value, "", set())
    )


def _contents(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each tensor and each plain value that it leads to, by its path."""
    if isinstance(value, (torch.Tensor, *PLAIN)):
        yield path, value
    elif id(value) not in seen and (
        isinstance(value, list | tuple | dict | torch.nn.Module) or is_plain_object(value)
    ):
        seen.add(id(value))
        for key, item in entries(value).items():
            if key in _BOOKKEEPING:
                continue
            step = "" if key in ("_modules", "_parameters", "_buffers") else f".{key}"
            yield from _contents(item, f"{path}{step}".lstrip("."), seen)


def _changes(before: Mapping[str, Any], value: Any) -> dict[str, Any]:
    def is_same(old: Any, new: Any) -> bool:
        return old is new or (isinstance(new, PLAIN) and type(old) is type(new) and old == new)

    after = _contents(value, "", set())
    return {path: x for path, x in after if path not in before or not is_same(before[path], x)}
