"""What the bit-exact mode costs against the fast one, and whether it gives PyTorch's CPU bits.

python -m benchmarks.exact [--small]
"""

import argparse
from functools import partial

import mlx.core as mx
import numpy as np
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from benchmarks import measure
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.graph import input_node
from tests import torch_rules
from tests.support import Sketch

X86, ARM = "torch-x86_64", "torch-arm64"
EPS = 1e-5
PADDED = {"low": (1, 1, 1), "high": (1, 1, 1)}


class Layers(Sketch):
    """Float16 layers on channels-last volumes. `weights` holds the last layer's."""

    def __init__(self):
        super().__init__(DType.f16)

    def declared(self, shape):
        self.inputs.append(input_node("x", TensorType(DType.f16, shape)))
        return self.inputs[-1]

    def _weights(self, *shapes, deviation):
        self.weights = [self.draw(shape, deviation=deviation) for shape in shapes]
        return [self.constant(values, DType.f16) for values in self.weights]

    def conv3d(self, x):
        channels = x.shape[-1]
        shapes = (channels, channels, 3, 3, 3), (channels,)
        weight, bias = self._weights(*shapes, deviation=(27 * channels) ** -0.5)
        return self.emit("add", self.conv(x, self.channels_last(weight), **PADDED), bias)

    def group_norm(self, x, groups=32):
        affine = self._weights(x.shape[-1:], x.shape[-1:], deviation=1)
        return self.emit("group_norm", x, *affine, groups=groups, eps=EPS)

    def block(self, x):
        return self.emit("add", x, self.conv3d(self.emit("silu", self.group_norm(x))))


def conv_references(x, weights, numerics):
    tensors = map(torch.tensor, (x, *weights))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return torch_rules.conv(x, *weights, padding=1), F.conv3d(*tensors, padding=1)


def norm_references(x, weights, numerics):
    by_torch = F.group_norm(torch.tensor(x), 2, *map(torch.tensor, weights), EPS)
    return torch_rules.group_norm(x, 2, *weights, EPS, numerics), by_torch


def bits():
    """Rows of how many results differ. Any that differ from the rules end the run."""
    norm = partial(Layers.group_norm, groups=2)
    cases = [
        ("conv3d", Layers.conv3d, conv_references, (2, 7, 9, 10, 11), X86),
        ("conv3d", Layers.conv3d, conv_references, (1, 32, 8, 8, 8), X86),
        ("GroupNorm", norm, norm_references, (1, 6, 35, 37, 41), X86),
        ("GroupNorm", norm, norm_references, (2, 16, 24, 24, 24), X86),
        ("GroupNorm", norm, norm_references, (1, 6, 35, 37, 41), ARM),
    ]
    for name, write, references, shape, numerics in cases:
        layers = Layers()
        x = layers.draw(shape, mean=1)
        y = layers.channels_first(write(layers, layers.channels_last(layers.declared(shape))))
        result = np.array(kiln.compile(layers.graph(y), numerics=numerics)(x))
        from_rules, from_torch = (
            np.count_nonzero(result.view(np.uint16) != np.asarray(expected).view(np.uint16))
            for expected in references(x, layers.weights, numerics)
        )
        if from_rules:
            raise SystemExit(f"{name} on {shape}: {from_rules} results break {numerics}'s rules")
        yield name, shape, numerics, result.size, from_rules, from_torch if numerics == X86 else ""


def costs(shapes):
    writers = {"conv3d": Layers.conv3d, "GroupNorm": Layers.group_norm, "block": Layers.block}
    for shape in shapes:
        x = mx.random.normal(shape, mx.float16)
        mx.eval(x)
        for name, write in writers.items():
            layers = Layers()
            graph = layers.graph(write(layers, layers.declared(shape)))
            calls = [partial(kiln.compile(graph, numerics=mode), x) for mode in ("fast", X86)]
            fast, exact = (measure.time_mlx(call, repeats=5) for call in calls)
            a, b = (call().astype(mx.float32) for call in calls)
            if not mx.abs(a - b).max() <= 1e-2 * mx.abs(a).max():
                raise SystemExit(f"the two modes disagree on {name}")
            yield name, shape, fast, exact, f"{exact.median / fast.median:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that suit a CPU")
    small = parser.parse_args().small
    print(f"{measure.describe_machine()}; float16; a block is norm + SiLU + conv + residual\n")
    measure.print_table(
        ["Op", "Shape", "Numerics", "Results", "Unlike the rules", "Unlike this PyTorch's CPU"],
        list(bits()),
    )
    shapes = [(1, 4, 4, 4, 32)] if small else [(1, 128, 128, 128, 64), (1, 32, 32, 32, 256)]
    measure.print_table(["Op", "Shape", "Fast, ms", "Bit-exact, ms", "Cost"], list(costs(shapes)))


if __name__ == "__main__":
    main()
