"""A PyTorch module or method that `kiln.compile` was given, and the calls that it has had."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.frontends.pytorch import arrays
from mlx_kiln.frontends.pytorch.autoencoders import HALVES, calls_a_half, compiled_by_children
from mlx_kiln.frontends.pytorch.backend import compiled_function
from mlx_kiln.frontends.pytorch.exporting import Export, exported
from mlx_kiln.frontends.pytorch.segments import Planner
from mlx_kiln.frontends.pytorch.stand_ins import StandIns, weights_of
from mlx_kiln.frontends.pytorch.tensors import DTYPES
from mlx_kiln.frontends.tracing.calls import RESULT, Call, Parameters
from mlx_kiln.frontends.tracing.forms import Branch, Fixed, Form, taken_apart
from mlx_kiln.ir import DType, TensorType

_KEPT_CALLS = 256


@dataclass(frozen=True)
class Record:
    """One kind of call. Its arrays are tensors that hold no values."""

    call: Call
    outputs: Mapping[str, TensorType]

    @property
    def inputs(self) -> dict[str, TensorType]:
        return _types(self.call.arrays)


class TorchSource:
    """Calls go through Dynamo. An export, which runs nothing, serves to plan and to save."""

    def __init__(
        self, original: Any, static: Collection[str | int], stand_ins: StandIns | None = None
    ) -> None:
        is_exported = isinstance(original, torch.export.ExportedProgram)
        self.original = original.module() if is_exported else original
        self.owner: torch.nn.Module = getattr(self.original, "__self__", self.original)
        if isinstance(self.owner, torch.jit.ScriptModule):
            raise UnsupportedError("a TorchScript module cannot be traced: compile its source")
        self.parameters = Parameters.of(getattr(self.original, "forward", self.original), static)
        self.stand_ins = stand_ins or StandIns(self.owner)
        self.records: dict[Hashable, Record] = {}
        """With the latest last."""

    def compiled(self, planner: Planner) -> Callable[..., Any]:
        if calls_a_half(self.original):
            return compiled_by_children(self.original, planner)
        return compiled_function(self.original, planner)

    def call(
        self, function: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        """The results are tensors if the first array among the arguments is one, and else MLX's."""
        call = self.call_of(self.parameters.by_name(positional, named))
        given = list(call.arrays.values()) or arrays.arrays_in((positional, named))
        with self.stand_ins.in_place():
            if given and not isinstance(given[0], torch.Tensor):
                result = arrays.call_with_arrays(function, positional, named, self.owner)
            else:
                if any(isinstance(x, mx.array) for x in given):
                    positional, named = arrays.with_tensors((positional, named), self.owner)
                result = function(*positional, **named)
        outputs = outputs_of(result)
        for tensor in outputs.values():
            _let_numpy_read(tensor)
        self._record(call, _types(outputs))
        return result

    def call_of(self, given: Mapping[str, Any]) -> Call:
        return self.parameters.call(given, arrays.is_array)

    def export(self, call: Call) -> Export:
        examples = {name: self._blank(x) for name, x in call.arrays.items()}
        with self.stand_ins.in_place():
            export = exported(self.original, replace(call, arrays=examples), weights_of(self.owner))
        self._record(call, export.output_types)
        return export

    def with_shapes(self, given: Mapping[str, Any]) -> Call:
        """A call in which a shape may stand for an array. What is left out is as in the last."""
        last = next(reversed(self.records.values())).call if self.records else None
        if not (given or last) and self.parameters.positional:
            raise self.untraced("give `plan` a call's arrays or shapes")
        arguments = self.parameters.by_name(*last.arguments(last.arrays.values())) if last else {}
        floats = (x.dtype for x in weights_of(self.owner).values() if x.is_floating_point())
        usual, are_all_shapes = next(floats, torch.float32), all(map(_is_shape, given.values()))
        for name, value in given.items():
            old = arguments.get(name)
            is_new = old is None and (are_all_shapes or name == self.parameters.name_at(0))
            if _is_shape(value) and (is_new or isinstance(old, torch.Tensor)):
                dtype = usual if old is None else old.dtype
                value = torch.empty(tuple(value), dtype=dtype, device="meta")
            arguments[name] = value
        return self.call_of(arguments)

    def untraced(self, advice: str) -> InputError:
        """The error for a request that needs a call, when there has been none."""
        if halves := [f"`model.{x}`" for x in HALVES if hasattr(self.original, x)]:
            advice += f". For the calls of {' or '.join(halves)}, ask that model"
        return InputError(f"nothing has been traced yet: {advice}")

    def weight_types(self) -> dict[str, TensorType]:
        return _types(weights_of(self.owner))

    def _blank(self, array: Any, device: torch.device | str | None = None) -> torch.Tensor:
        """A tensor like an argument, whose memory is never touched."""
        is_placed = isinstance(array, torch.Tensor) and not array.is_meta
        device = device or (array.device if is_placed else arrays.device_of(self.owner))
        return torch.empty(array.shape, dtype=arrays.dtype_for(array, self.owner), device=device)

    def _record(self, call: Call, outputs: Mapping[str, TensorType]) -> None:
        """Of the calls with objects among their arguments, such as a cache, one is kept."""
        key = None if any(map(_holds_objects, call.forms.values())) else call.key
        known = self.records.pop(key, None)
        if known is None or key is None:
            blanks = {name: self._blank(x, "meta") for name, x in call.arrays.items()}
            call = replace(call, arrays=blanks)
        self.records[key] = Record(known.call if known and key else call, outputs)
        if len(self.records) > _KEPT_CALLS:
            del self.records[next(iter(self.records))]


def outputs_of(result: Any) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    taken_apart(result, RESULT, outputs, arrays.is_array)
    return outputs


def _types(named: Mapping[str, Any]) -> dict[str, TensorType]:
    """Of the tensors and MLX arrays whose element type the IR has."""
    by_mlx = {x.mlx: x for x in DType}
    dtypes = {
        name: (by_mlx if isinstance(x, mx.array) else DTYPES).get(x.dtype)
        for name, x in named.items()
    }
    return {name: TensorType(x, tuple(named[name].shape)) for name, x in dtypes.items() if x}


def _holds_objects(form: Form) -> bool:
    if isinstance(form, Branch):
        return any(map(_holds_objects, form.children))
    return isinstance(form, Fixed) and form.is_by_identity


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) for n in value)


def _let_numpy_read(result: Any) -> None:
    """Make `np.array(model(x))` work outside `torch.no_grad()`, as for every other model."""
    if type(result) is torch.Tensor and result.grad_fn is not None:
        # With no state of its own, it is still saved as a plain tensor.
        vars(result).update(__array__=result.detach().__array__, __getstate__=dict)
