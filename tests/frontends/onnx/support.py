"""Builds small ONNX models, and runs them here and in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from mlx_kiln.frontends.onnx import load_onnx
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import to_mlx, to_numpy
from mlx_kiln.ir.verify import verify
from mlx_kiln.passes.specialise import specialise
from tests.frontends.onnx.draws import Draw
from tests.support import interpreted

IR_VERSION = 10

onnxruntime.set_default_logger_severity(4)


def parse(text, opset=21):
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]> {text}")


class Sketch:
    """A model under construction. An array that is passed to an op becomes an initializer."""

    def __init__(self, opset=21):
        self.opset = opset
        self.feeds = {}
        self._nodes = []
        self._weights = []

    def input(self, array):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(array)
        return name

    def op(self, op_type, *operands, outputs=1, **attrs):
        results = [f"v{len(self._nodes)}_{index}" for index in range(outputs)]
        domain, _, op_type = op_type.rpartition(".")
        names = [self._name(operand) for operand in operands]
        self._nodes.append(helper.make_node(op_type, names, results, domain=domain, **attrs))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        """By default, the model's outputs are the last node's."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        results = map(helper.make_empty_tensor_value_info, outputs or self._nodes[-1].output)
        return helper.make_model(
            helper.make_graph(self._nodes, "sketch", inputs, list(results), self._weights),
            ir_version=IR_VERSION,
            opset_imports=[
                helper.make_opsetid("", self.opset),
                helper.make_opsetid("com.microsoft", 1),
            ],
        )

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self._weights.append(numpy_helper.from_array(np.asarray(operand), f"w{len(self._weights)}"))
        return self._weights[-1].name


def first_stage(graph, feeds):
    return specialise(graph, {name: TensorType(DType.of(x), x.shape) for name, x in feeds.items()})


def interpret(source, feeds):
    """The frontend's own result, before any optimisation."""
    graph = load_onnx(source)
    stage, arrays = first_stage(graph, feeds), [to_mlx(feeds[name]) for name in graph.input_types]
    while True:
        verify(stage.graph)
        arrays = interpreted(stage.graph, arrays)
        actual = [TensorType(DType.of(array), array.shape) for array in arrays]
        assert actual == [output.type for output in stage.graph.outputs]
        if stage.rest is None:
            return [to_numpy(array) for array in arrays]
        stage, arrays = stage.rest.resume(arrays)


def onnxruntime_outputs(source, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1

    model = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` of the largest expected value; all else must be equal."""
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if DType.of(theirs).is_float:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_family_matches_onnxruntime(family, seed):
    """`family` draws one case of an op into a sketch."""
    sketch = Sketch()
    family(Draw(seed), sketch)
    model = sketch.model()
    expected = onnxruntime_outputs(model, sketch.feeds)
    assert_same(interpret(model, sketch.feeds), expected, tolerance=2e-5)
