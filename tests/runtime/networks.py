"""Small decoders and UNets in 2-D and 3-D, each as an IR graph with its value in float64."""

import gc
import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from tests import support
from tests.support import Sketch

CHANNELS, GROUPS, EPS = 8, 2, 1e-6


class Network(Sketch):
    """Each layer takes and gives a pair: a node, and what NumPy makes of it."""

    def convolve(self, pair, outputs=CHANNELS, taps=3, stride=1):
        x, value = pair
        rank, channels = x.rank - 2, x.shape[-1]
        deviation = (channels * taps**rank) ** -0.5
        weight, weights = self.weight(outputs, *(taps,) * rank, channels, deviation=deviation)
        bias, biases = self.weight(outputs)
        pads = (taps // 2,) * rank
        attrs = {"strides": (stride,) * rank, "low": pads, "high": pads}
        y = self.emit("add", self.conv(x, weight, **attrs), bias)
        return y, support.conv(value, weights, **attrs) + biases

    def activate(self, pair):
        x, value = pair
        (scale, scales), (shift, shifts) = (self.weight(x.shape[-1], mean=m) for m in (1, 0))
        y = self.emit("silu", self.emit("group_norm", x, scale, shift, groups=GROUPS, eps=EPS))
        return y, support.silu(support.group_norm(value, scales, shifts, GROUPS, EPS))

    def residual(self, pair):
        y, value = self.convolve(self.activate(self.convolve(self.activate(pair))))
        shortcut = pair if pair[0].shape == y.shape else self.convolve(pair, taps=1)
        return self.emit("add", shortcut[0], y), shortcut[1] + value

    def doubled(self, pair):
        x, value = pair
        for axis in range(1, x.rank - 1):
            value = value.repeat(2, axis)
        factors = (1, *(2,) * (x.rank - 2), 1)
        return self.convolve((self.emit("upsample", x, factors=factors), value))

    def beside(self, pair, skip):
        """Cropped to the skip connection's size, and joined to it."""
        x, value = pair
        for axis, size in enumerate(skip[0].shape[1:-1], 1):
            x, value = self.slice(x, axis, 0, size), value.take(range(size), axis)
        joined = self.emit("concat", x, skip[0], axis=x.rank - 1)
        return joined, np.concatenate([value, skip[1]], -1)

    def sloped_input(self, *sizes):
        """Brighter row by row, so that no strip has the whole image's statistics."""
        slope = np.linspace(-2, 2, sizes[0]).reshape(-1, *(1,) * len(sizes))
        return self.given((self.draw((1, *sizes, 1)) + slope).astype(self.dtype.numpy))


def shallow(*sizes):
    """Quick to plan, for the tests that search for the smallest limit."""
    net = Network()
    y, expected = net.convolve(net.activate(net.convolve(net.sloped_input(*sizes))), outputs=1)
    return net.graph(y), net.arrays, expected


def decoder(*sizes, **keywords):
    net = Network(**keywords)
    x = net.residual(net.doubled(net.convolve(net.sloped_input(*sizes))))
    y, expected = net.convolve(net.activate(x), outputs=1)
    return net.graph(y), net.arrays, expected


def unet(*sizes, **keywords):
    net = Network(**keywords)
    skip = net.convolve(net.sloped_input(*sizes))
    low = net.convolve(net.activate(skip), stride=2)
    x = net.residual(net.beside(net.doubled(net.activate(low)), skip))
    y, expected = net.convolve(net.activate(x), outputs=1)
    return net.graph(y), net.arrays, expected


def measured(model, arrays):
    """The output of a first run, and its peak with the weights and the inputs."""
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    output = model(**arrays)
    mx.eval(output)
    return output, mx.get_peak_memory() - before


def smallest_limit(graph, **options):
    with pytest.raises(kiln.InputError, match="too small") as refusal:
        kiln.compile(graph, memory_limit=1, **options).plan()
    return int(re.search(r"smallest that works is (\d+) bytes", str(refusal.value))[1])
