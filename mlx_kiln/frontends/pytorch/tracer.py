"""Traces a PyTorch module: its own exporter gives an ONNX model, in memory, for each call."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
import onnx
import torch

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.onnx.importer import import_model
from mlx_kiln.frontends.onnx.notes import module_path
from mlx_kiln.frontends.pytorch.corrections import correct, restore_detaches
from mlx_kiln.frontends.tracing.calls import Call, Trace
from mlx_kiln.frontends.tracing.forms import Form
from mlx_kiln.frontends.tracing.tracer import Check, Tracer
from mlx_kiln.frontends.tracing.watch import Watch
from mlx_kiln.ir import Array, Constant, DType, Graph, TensorType
from mlx_kiln.ir.graph import ancestors, constants_of, input_node
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.ir.types import Value, to_numpy

_HOLDER = "held"
"""The attribute under which the module is exported, and so the start of the exporter's names."""
_SAMPLES = 8
_TORCH_TYPES = {dtype: getattr(torch, dtype.numpy.name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}


class _Weight(NamedTuple):
    stamp: Hashable
    constant: Constant


class TorchTracer(Tracer):
    """The module is only read: what `assign` gives stands in for a tensor until that changes."""

    tensor, module, is_mlx = torch.Tensor, torch.nn.Module, False

    def __init__(self, original: Any) -> None:
        if not find_spec("onnxscript"):
            raise UnsupportedError("PyTorch's exporter needs: pip install 'mlx-kiln[torch]'")
        is_exported = isinstance(original, torch.export.ExportedProgram)
        super().__init__(original.module() if is_exported else original)
        self._owner: torch.nn.Module = getattr(self.original, "__self__", self.original)
        self._weights: dict[str, _Weight] = {}
        self._assignments = 0
        self._alike: WeakKeyDictionary[Graph, Check] = WeakKeyDictionary()

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.original, "forward", self.original)
        return function

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor | mx.array | np.ndarray)

    def _tensors(self) -> dict[str, torch.Tensor]:
        owner = self._owner
        parameters = dict(owner.named_parameters(remove_duplicate=False))
        return {**parameters, **dict(owner.named_buffers(remove_duplicate=False))}

    def weight_types(self) -> dict[str, TensorType]:
        tensors = self._tensors().items()
        return {name: TensorType(_dtype(x, name), tuple(x.shape)) for name, x in tensors}

    def assign(self, values: Mapping[str, Value]) -> None:
        tensors = self._tensors()
        by_tensor = {id(tensors[name]): to_numpy(value) for name, value in values.items()}
        for name, tensor in tensors.items():  # tied weights have several names
            if id(tensor) in by_tensor:
                constant = Constant.of(by_tensor[id(tensor)], name)
                self._weights[name] = _Weight(_Stamp(tensor)(), constant)
        self._assignments += 1

    def pickled(self) -> tuple[Any, Mapping[str, mx.array]]:
        tensors = self._tensors()
        names = (name for name in tensors if name in self._weights and self._assignments)
        return self.original, {name: self._constant(name, tensors[name]).make() for name in names}

    def _constant(self, name: str, tensor: torch.Tensor) -> Constant:
        stamp = _Stamp(tensor)()
        if name not in self._weights or self._weights[name].stamp != stamp:
            self._weights[name] = _Weight(stamp, Constant.of(_values(tensor, name).copy(), name))
        return self._weights[name].constant

    def trace(self, call: Call, earlier: Trace | None) -> tuple[Trace, Check]:
        """An export reads no weight's values, so it serves for as long as only those change."""
        is_alike = self._alike.get(earlier.graph) if earlier else None
        if earlier and is_alike and is_alike():
            trace = replace(earlier, graph=self._with_present_values(earlier.graph))
        else:
            trace = self._exported(call)
        watch, own = self.watch(call), set(map(id, self._tensors().values()))
        stamps = [_Stamp(place.tensor) for place in watch.places.values()]

        def outline() -> list[Hashable]:
            return [x.type if id(x.tensor) in own else x() for x in stamps]

        def values() -> list[Hashable]:
            return [self._assignments, *(stamp() for stamp in stamps)]

        old_outline, old_values = outline(), values()
        self._alike[trace.graph] = lambda: watch.is_current and outline() == old_outline
        return trace, lambda: watch.is_current and values() == old_values

    def _with_present_values(self, graph: Graph) -> Graph:
        tensors = self._tensors()
        weights = (x for x in constants_of(graph) if x.name in tensors)
        return Substitution({x: self._constant(x.name, tensors[x.name]) for x in weights}).graph(
            graph
        )

    def _exported(self, call: Call) -> Trace:
        results: list[tuple[Form, tuple[str, ...], tuple[str, ...]]] = []
        unsettled: list[str] = []

        def flat(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            positional, named = call.arguments(tensors)
            outputs: dict[str, torch.Tensor] = {}
            given = Watch([("", (positional, named))], self.tensor, self.module)
            own = self.watch()
            form = self.results(self.original(*positional, **named), outputs)
            if given.undo_changes():
                raise UnsupportedError("it changes a list, a dict or an object that it is given")
            before = own.places
            stored = {
                name: place.tensor
                for name, place in self.watch().places.items()
                if name not in before or before[name].tensor is not place.tensor
            }
            ends = [*outputs.values(), *stored.values()]
            if not own.is_current:
                ends = [x.clone() for x in ends]  # which a second call might write to
                unsettled[:] = self._unsettled(own, lambda: self.original(*positional, **named))
            results.append((form, (*outputs,), (*stored,)))
            return ends

        types = {name: TensorType(DType.of(x), x.shape) for name, x in call.arrays.items()}
        examples = tuple(torch.zeros(x.shape, dtype=_TORCH_TYPES[x.dtype]) for x in types.values())
        watch = self.watch(call)
        try:
            program = _program(_Flat(self._owner, flat), examples, list(types))
        finally:
            watch.undo_changes()  # the exporter leaves its fake tensors in new attributes
        tensors, graph = self._tensors(), program.model.graph
        weights = {}
        for own_name, value in list(graph.initializers.items()):
            name = own_name.removeprefix(f"{_HOLDER}.")
            is_weight = name in tensors
            weights[own_name] = (
                self._constant(name, tensors[name])
                if is_weight
                else Constant.of(value.const_value.numpy().copy())
            )
            del graph.initializers[own_name]
        proto = program.model_proto
        _name_by_module(proto.graph.node)
        restore_detaches(proto.graph, weights)
        imported = import_model(proto, None, weights)
        inputs = map(input_node, types, types.values())
        named = imported.mapped(lambda node, new: replace(node, inputs=new), inputs)
        form, names, stored = results[-1]
        complaints = [
            f"stores a result in {name!r}"
            for name, value in zip(stored, named.outputs[len(names) :], strict=True)
            if not set(named.inputs).isdisjoint(ancestors([value]))
        ]
        for complaint in complaints or [f"changes {name!r}" for name in unsettled[:1]]:
            warnings.warn(f"the module {complaint}, which a compiled call does not", stacklevel=7)
        returned = replace(named, outputs=named.outputs[: len(names)], output_names=names)
        return Trace(returned, call.spelling, form)

    def _unsettled(self, first: Watch, call_again: Callable[[], Any]) -> list[str]:
        """The flags that a first call flips, and the numbers and tensors that a second changes too.

        What the first call alone stores, such as a size or a table, is the same for every call.
        """
        flags = [name for name, old, _ in first.changes() if isinstance(old, bool)]
        second = self.watch()
        with suppress(Exception):  # the first call worked, and only that one is exported
            call_again()
        kinds = (int, float, torch.Tensor)
        return flags + [name for name, _, new in second.changes() if isinstance(new, kinds)]


class _Flat(torch.nn.Module):
    """A module's method, as a module from a flat list of tensors to another."""

    def __init__(self, owner: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.add_module(_HOLDER, owner)
        self.training, self._function = False, function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._function(tensors)


def _program(flat: _Flat, examples: tuple[torch.Tensor, ...], names: Sequence[str]) -> Any:
    """Not optimised, so that no weight is folded, merged or renamed."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            correct(exported := torch.export.export(flat, examples))
            program = torch.onnx.export(exported, dynamo=True, optimize=False, verbose=False)
    except Exception as error:  # the module's own code may raise anything
        is_scripted = any(isinstance(x, torch.jit.ScriptModule) for x in flat.modules())
        what = "this call, in which a module is TorchScript" if is_scripted else "this call"
        raise UnsupportedError(f"PyTorch cannot export {what}: {error}") from error
    finally:
        log.setLevel(level)
    assert program is not None and program.exported_program is not None
    signature = program.exported_program.graph_signature
    if changed := list(signature.user_inputs_to_mutate.values()):
        name = names[signature.user_inputs.index(changed[0])]
        raise UnsupportedError(f"a call writes to its argument {name!r}, as `inplace=True` does")
    if changed := list(signature.buffers_to_mutate.values()):
        name = changed[0].removeprefix(f"{_HOLDER}.")
        raise UnsupportedError(f"a call changes {name!r}. Is the module in training mode?")
    return program


def _name_by_module(nodes: Iterable[onnx.NodeProto]) -> None:
    counts = Counter[str]()
    for node in nodes:
        path = module_path(node).removeprefix(_HOLDER).removeprefix(".")
        name = f"{path}/{node.op_type}".removeprefix("/")
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def _dtype(tensor: torch.Tensor, name: str) -> DType:
    if tensor.dtype not in _DTYPES:
        raise UnsupportedError(f"the tensor {name!r} holds {tensor.dtype}")
    return _DTYPES[tensor.dtype]


def _values(tensor: torch.Tensor, name: str) -> Array:
    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return raw.numpy().view(_dtype(tensor, name).numpy).reshape(tensor.shape)


class _Stamp:
    """Gives a value that changes when a tensor does.

    PyTorch counts no write that goes through `.data`, so a few of the elements are read too.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._samples = tensor, np.empty(0)
        if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.dtype in _DTYPES):
            return
        as_stored = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        if as_stored.is_contiguous():
            self._samples = _values(as_stored, "").ravel()[
                :: max(1, tensor.numel() // _SAMPLES) | 1
            ]

    @property
    def type(self) -> Hashable:
        return self.tensor.dtype, self.tensor.shape

    def __call__(self) -> Hashable:
        tensor = self.tensor
        writes = 0 if tensor.is_inference() else tensor._version
        return tensor.data_ptr(), writes, self._samples.tobytes()
