"""Models whose inspection is known by reading them."""

import numpy as np

import mlx_kiln as kiln
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.plan import Plan
from tests.frontends.onnx.support import Sketch

HOSTILE = '</script><img src=x onerror="document.title=1"><!--\\"\x1b[31m&amp;{{7*7}}[b]/../é'


def ones(*shape):
    return np.ones(shape, np.float32)


def decoder(mode="nearest", channels=8, size=4, name=None):
    """Resize, Conv, GroupNormalization, Sigmoid and Mul, each named after its op."""
    sketch = Sketch()
    x = sketch.input(ones(1, channels, size, size))
    large = sketch.op("Resize", x, None, np.float32([1, 1, 2, 2]), mode=mode)
    sums = sketch.op("Conv", large, ones(channels, channels, 3, 3), pads=[1] * 4)
    normal = sketch.op("GroupNormalization", sums, ones(channels), ones(channels), num_groups=2)
    sketch.op("Mul", normal, sketch.op("Sigmoid", normal))
    model = sketch.model()
    for node in model.graph.node:
        node.name = name or node.op_type
    return model


def inspected(source, shapes=None, **options):
    model = kiln.compile(source, **{"target": "metal", **options})
    history = model._runner.setup.keep_history()
    stages, waiting = model._runner.planned(shapes or {})
    return Inspection([model._runner.graph], stages, history, Plan.of(stages, waiting))


def tower(blocks, size=8):
    """A linear Resize and then residual blocks, with names as long as an exporter's."""
    sketch = Sketch()
    x = sketch.input(ones(1, 8, size, size))
    x = sketch.op("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear")
    for _ in range(blocks):
        sums = sketch.op("Conv", x, ones(8, 8, 3, 3), ones(8), pads=[1] * 4)
        normal = sketch.op("GroupNormalization", sums, ones(8), ones(8), num_groups=2)
        x = sketch.op("Add", sketch.op("Mul", normal, sketch.op("Sigmoid", normal)), sums)
    model = sketch.model()
    for number, node in enumerate(model.graph.node):
        node.name = f"/decoder/up_blocks.0/resnets.{number}/a_long_name_for_a_layer/{node.op_type}"
    return model
