"""A damaged model either runs or raises a KilnError."""

import mlx.core as mx
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mlx_kiln as kiln
from tests.frontends.onnx import test_against_onnxruntime, test_microsoft
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.graphs import random_graph
from tests.frontends.onnx.support import Sketch
from tests.frontends.onnx.test_real_graphs import CONTROL_FLOW

FAMILIES = test_against_onnxruntime.FAMILIES + test_microsoft.FAMILIES
OP_TYPES = sorted(schema.name for schema in onnx.defs.get_all_schemas())
ODD_INTEGERS = (0, 1, -1, 2, -2, 3, 7, -100, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63))
ODD_FLOATS = (0.0, -1.0, 1e-30, 1e30, np.inf, np.nan)
LARGEST_RUN = 2**26


def healthy_model(d):
    if d.int(0, 9) == 0:
        model, feeds = d.pick(*CONTROL_FLOW.values())
        return onnx.ModelProto.FromString(model.SerializeToString()), feeds
    if d.int(0, 4) == 0:
        return random_graph(d.int(0, 10**6))
    sketch = Sketch()
    d.pick(*FAMILIES)(d, sketch)
    return sketch.model(), sketch.feeds


def damage_attribute(d, item):
    item.i, item.f = d.pick(*ODD_INTEGERS), d.pick(*ODD_FLOATS)
    if item.ints and d.int(0, 3):
        item.ints[d.int(0, len(item.ints) - 1)] = item.i
    elif item.ints:
        item.ints.pop()
    if item.HasField("g") and item.g.node:
        damage_graph(d, item.g)


def damage_tensor(d, tensor):
    array = numpy_helper.to_array(tensor).copy()
    if array.size and d.flag():
        odd = d.pick(*(ODD_FLOATS if array.dtype.kind == "f" else ODD_INTEGERS))
        array.flat[d.int(0, array.size - 1)] = np.array(odd).astype(array.dtype)
    elif d.flag():
        array = np.resize(array, d.ints(0, 4, d.int(0, 4)))
    else:
        array = array.astype(d.pick(bool, np.uint8, np.int64, np.float16, np.float64))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def damage_graph(d, graph):
    node = d.pick(*graph.node)
    names = ["", *(x.name for x in (*graph.input, *graph.initializer)), *graph.node[0].output]
    match d.int(0, 7):
        case 0 | 1 if node.attribute:
            damage_attribute(d, d.pick(*node.attribute))
        case 2 | 3 | 4 if graph.initializer:
            damage_tensor(d, d.pick(*graph.initializer))
        case 5 if node.input:
            node.input[d.int(0, len(node.input) - 1)] = d.pick(*names)
        case 6:
            node.input.append(d.pick(*names))
        case _:
            node.op_type, node.domain = d.pick(*OP_TYPES), ""
            del node.attribute[:]


def damaged_file(d, model):
    """The damage is done to the structure, to the declared inputs, or to the bytes."""
    kind = d.int(0, 5)
    if kind == 0:
        data = bytearray(model.SerializeToString())
        for _ in range(d.int(1, 3)):
            data[d.int(0, len(data) - 1)] = d.int(0, 255)
        return data
    if kind == 1:
        shape, code = d.ints(0, 4, d.int(0, 5)), d.pick(1, 1, 1, 2, 7, 9, 10, 11)
        d.pick(*model.graph.input).type.CopyFrom(onnx.helper.make_tensor_type_proto(code, shape))
    else:
        damage_graph(d, model.graph)
    return model.SerializeToString()


def outcome(seed, folder):
    d, path = Draw(seed), folder / "damaged.onnx"
    model, feeds = healthy_model(d)
    with np.errstate(all="ignore"):
        path.write_bytes(damaged_file(d, model))
    try:
        graph = kiln.load(path)
        compiled = kiln.compile(graph, kernels="stock")
        inputs = {}
        for name, type_ in graph.input_types.items():
            values = feeds.get(name, np.ones(1))
            shape = type_.shape if type_.is_static else values.shape
            inputs[name] = np.resize(values, shape).astype(type_.dtype.numpy)
        plan = compiled.plan({name: x.shape for name, x in inputs.items()})
        if plan.to_dict()["peak_bytes"] > LARGEST_RUN:
            return "planned"
        mx.eval(compiled.run(inputs))
    except kiln.KilnError as error:
        return type(error).__name__
    return "ran"


@pytest.mark.parametrize("batch", range(4))
def test_damaged_models_raise_nothing_but_kiln_errors(batch, tmp_path):
    outcomes = {outcome(seed, tmp_path) for seed in range(250 * batch, 250 * (batch + 1))}
    assert {"ran", "ModelError", "UnsupportedError"} <= outcomes
