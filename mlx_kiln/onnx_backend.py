"""mlx-kiln as a standard ONNX backend, for onnx's own test suite and for tools that take one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from mlx_kiln import api
from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.ir.types import to_numpy

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        graph = api.load(model)
        self._inputs, self._outputs = list(graph.input_types), graph.output_names
        self._model = api.compile(graph, **options)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes one array, a sequence in the model's order, or a mapping by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(self._inputs):
                raise InputError(f"the model takes {self._inputs}, not {len(arrays)} input(s)")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        results = self._model.run(inputs)
        outputs = base.namedtupledict("Outputs", self._outputs)
        return outputs(*(to_numpy(results[name]) for name in self._outputs))


class Backend(base.Backend):
    """Keywords are those of `mlx_kiln.compile`, whose `target` says where the model runs."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX has no name for an Apple GPU, so its default, "CPU", stands for every target."""
        return device == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            api.load(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise UnsupportedError(f"device {device!r}: leave it as 'CPU', and pass `target`")
        # onnx's test runner passes on each case's tolerances.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return _Prepared(model, options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
