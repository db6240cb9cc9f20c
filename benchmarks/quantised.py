"""A 4-bit transformer from ONNX, against the same one in `mlx.nn` after `nn.quantize`, under
`mx.compile`. It fails if values differ, and prints the ratio of times beside its target.

    python -m benchmarks.quantised [--precision P] [--quick]
"""

import argparse
import sys
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np
import onnxruntime
from mlx import nn
from onnx import helper, numpy_helper

import mlx_kiln as kiln
from benchmarks import measure

BITS, GROUP, HEAD, EPSILON = 4, 64, 64, 1e-5
LEAST_PSNR = {"float32": 100, "float16": 50}
TARGET = 1.1
CHECKED_TOKENS = 8


@dataclass(frozen=True)
class Size:
    width: int
    hidden: int
    blocks: int
    tokens: tuple[int, ...]


FULL, QUICK = Size(2048, 8192, 16, (1, 4096)), Size(256, 512, 2, (1, 64))


class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        width, hidden, linear = size.width, size.hidden, partial(nn.Linear, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(width, EPSILON), nn.RMSNorm(width, EPSILON)
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x):
        h = self.first_norm(x)
        heads = (
            layer(h).reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = mx.fast.scaled_dot_product_attention(*heads, scale=HEAD**-0.5)
        x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
        h = self.second_norm(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))


def peer(size, dtype):
    """Its biases are made those of a zero point of 8, which `MatMulNBits` can hold exactly."""
    mx.random.seed(0)
    model = nn.Sequential(*(Block(size) for _ in range(size.blocks)))
    model.set_dtype(getattr(mx, dtype))
    nn.quantize(model, GROUP, BITS)
    for layer in model.modules():
        if isinstance(layer, nn.QuantizedLinear):
            layer.biases = -8 * layer.scales
    mx.eval(model.parameters())
    return model


class Exporter:
    """Writes the peer as ONNX, with its own codes and scales."""

    def __init__(self):
        self.nodes, self.weights = [], []

    def op(self, op_type, *operands, **attrs):
        names = [x if isinstance(x, str) else self.weight(x) for x in operands]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.array(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def linear(self, layer, x):
        outputs, groups = layer.scales.shape
        codes = layer.weight.view(mx.uint8).reshape(outputs, groups, -1)
        attrs = {"K": groups * GROUP, "N": outputs, "bits": BITS, "block_size": GROUP}
        return self.op("MatMulNBits", x, codes, layer.scales, domain="com.microsoft", **attrs)

    def block(self, block, x, heads):
        h = self.op("RMSNormalization", x, block.first_norm.weight, epsilon=EPSILON)
        parts = [self.linear(layer, h) for layer in (block.query, block.key, block.value)]
        mixed = self.op("Attention", *parts, q_num_heads=heads, kv_num_heads=heads)
        x = self.op("Add", x, self.linear(block.out, mixed))
        h = self.op("RMSNormalization", x, block.second_norm.weight, epsilon=EPSILON)
        gate = self.linear(block.gate, h)
        gate = self.op("Mul", gate, self.op("Sigmoid", gate))
        gated = self.op("Mul", gate, self.linear(block.up, h))
        return self.op("Add", x, self.linear(block.down, gated))

    def model(self, module, width, dtype):
        y = "x"
        for block in module.layers:
            y = self.block(block, y, width // HEAD)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        ends = ([helper.make_tensor_value_info(x, code, (1, "tokens", width))] for x in ("x", y))
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "transformer", *ends, self.weights)
        return helper.make_model(graph, ir_version=11, opset_imports=opsets)


def is_right(size, dtype, repeats):
    module = peer(size, dtype)
    source = Exporter().model(module, size.width, dtype)
    ours, theirs = kiln.compile(source), mx.compile(module)
    file_bytes = sum(len(tensor.raw_data) for tensor in source.graph.initializer)

    def noise(tokens):
        x = mx.random.normal((1, tokens, size.width)).astype(getattr(mx, dtype))
        mx.eval(x)
        return x

    x = noise(CHECKED_TOKENS)
    session = onnxruntime.InferenceSession(source.SerializeToString())
    qualities = [measure.psnr(ours(x), session.run(None, {"x": np.array(x)})[0].astype(np.float32))]
    print(f"{dtype}: {qualities[0]:.1f} dB against onnxruntime, on {CHECKED_TOKENS} tokens\n")
    rows = []
    for x in map(noise, size.tokens):
        own, other = (measure.time_mlx(partial(model, x), repeats) for model in (ours, theirs))
        qualities.append(measure.psnr(ours(x), theirs(x)))
        weights = ours.plan({"x": x.shape}).weight_bytes / file_bytes
        ratios = (f"{ratio:.2f}" for ratio in (own.median / other.median, weights))
        rows.append((x.shape[1], own, other, *ratios, f"{qualities[-1]:.1f}"))
    columns = ["Tokens", "kiln, ms", "mlx.nn, ms", f"Ratio, at most {TARGET}", "Weights / file"]
    measure.print_table([*columns, "PSNR, dB"], rows)
    return min(qualities) >= LEAST_PSNR[dtype]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a size that suits a CPU")
    parser.add_argument("--precision", choices=LEAST_PSNR, help="default: each")
    options = parser.parse_args()
    size, repeats = (QUICK, 1) if options.quick else (FULL, 12)
    chosen = [options.precision] if options.precision else list(LEAST_PSNR)
    print(measure.describe_machine())
    if mx.default_device() == mx.cpu:
        print("Kernels run on the simulator here, so the times say nothing of a GPU.")
    results = [is_right(size, precision, repeats) for precision in chosen]
    sys.exit(0 if all(results) else "the values differ")


if __name__ == "__main__":
    main()
