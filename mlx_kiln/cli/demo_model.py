"""A small image decoder, spelt in ONNX as PyTorch's exporter spells one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper, numpy_helper

_LATENT = (1, 16, 8, 8)
_WIDTHS = (64, 64, 32)
_GROUPS = 8


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)
        self._scope = "/"

    @contextmanager
    def inside(self, module: str) -> Iterator[None]:
        outer, self._scope = self._scope, f"{self._scope}{module}/"
        yield
        self._scope = outer

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._scope}{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: npt.ArrayLike, dtype: npt.DTypeLike = np.float32) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def noise(self, *shape: int, mean: float = 0, deviation: float = 0.1) -> str:
        return self.constant(self._random.normal(mean, deviation, shape))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def conv(self, name: str, x: str, channels: int, outputs: int, taps: int = 3) -> str:
        weight = self.noise(outputs, channels, taps, taps, deviation=channels**-0.5 / taps)
        with self.inside(name):
            return self.op("Conv", x, weight, self.noise(outputs), pads=[taps // 2] * 4)

    def group_norm(self, x: str, channels: int) -> str:
        ones, zeros = (self.constant([fill] * _GROUPS) for fill in (1, 0))
        grouped = self.op("InstanceNormalization", self.reshape(x, 0, _GROUPS, -1), ones, zeros)
        normal = self.op("Reshape", grouped, self.op("Shape", x))
        scaled = self.op("Mul", normal, self.noise(channels, 1, 1, mean=1))
        return self.op("Add", scaled, self.noise(channels, 1, 1))

    def norm_silu_conv(self, suffix: str, x: str, channels: int, outputs: int) -> str:
        with self.inside(f"norm{suffix}"):
            x = self.group_norm(x, channels)
            x = self.op("Mul", x, self.op("Sigmoid", x))
        return self.conv(f"conv{suffix}", x, channels, outputs)

    def residual_block(self, name: str, x: str, channels: int, outputs: int) -> str:
        with self.inside(name):
            h = self.norm_silu_conv("1", x, channels, outputs)
            h = self.norm_silu_conv("2", h, outputs, outputs)
            skip = x if channels == outputs else self.conv("shortcut", x, channels, outputs, 1)
            return self.op("Add", skip, h)

    def attention_block(self, x: str, channels: int) -> str:
        def linear(tokens: str) -> str:
            weight = self.noise(channels, channels, deviation=channels**-0.5)
            return self.op("Add", self.op("MatMul", tokens, weight), self.noise(channels))

        def swap(tokens: str) -> str:
            return self.op("Transpose", tokens, perm=[0, 2, 1])

        tokens = swap(self.reshape(self.group_norm(x, channels), 0, channels, -1))
        scores = self.op("MatMul", linear(tokens), swap(linear(tokens)))
        weights = self.op("Softmax", self.op("Div", scores, self.constant(math.sqrt(channels))))
        mixed = swap(linear(self.op("MatMul", weights, linear(tokens))))
        return self.op("Add", x, self.op("Reshape", mixed, self.op("Shape", x)))

    def upsample(self, x: str) -> str:
        scales = self.constant([1, 1, 2, 2])
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op("Resize", x, "", scales, **modes)


def small_decoder(extra_blocks: int = 0) -> onnx.ModelProto:
    write, channels = _Writer(), _WIDTHS[0]
    x = write.conv("conv_in", "latent", _LATENT[1], channels)
    with write.inside("mid_block"):
        x = write.residual_block("resnets.0", x, channels, channels)
        with write.inside("attention"):
            x = write.attention_block(x, channels)
        for index in range(1, 2 + extra_blocks):
            x = write.residual_block(f"resnets.{index}", x, channels, channels)
    for index, width in enumerate(_WIDTHS[1:]):
        with write.inside(f"up_blocks.{index}"):
            x = write.conv("upsampler", write.upsample(x), channels, channels)
            x = write.residual_block("resnet", x, channels, width)
        channels = width
    write.norm_silu_conv("_out", x, channels, 3)
    write.nodes[-1].output[0] = "image"
    side = _LATENT[-1] * 2 ** (len(_WIDTHS) - 1)
    latent = helper.make_tensor_value_info("latent", TensorProto.FLOAT, _LATENT)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, side, side))
    graph = helper.make_graph(write.nodes, "decoder", [latent], [image], write.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
