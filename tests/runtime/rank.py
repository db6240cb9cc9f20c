"""What each rank of the distributed tests runs: `python -m tests.runtime.rank SCENARIO`."""

import json
import os
import signal
import sys

import mlx.core as mx
import numpy as np

import mlx_kiln as kiln
from mlx_kiln import cli
from mlx_kiln.ir.ops import collective
from tests.runtime.networks import Network, decoder, measured, shallow, smallest_limit, unet
from tests.support import as_float64


def attending():
    """Attention needs every key, and a wide window reaches past the next rank."""
    net = Network()
    x, value = net.convolve(net.convolve(net.sloped_input(7, 5)), taps=9)
    tokens, rows = net.reshape(x, (1, 35, 1, 8)), value.reshape(35, 8)
    y = net.emit("attention", *[tokens] * 3, scale=0.1, scores=x.dtype, masked_rows="nan")
    weights = np.exp(0.1 * rows @ rows.T)
    mixed = (weights / weights.sum(1, keepdims=True) @ rows).reshape(x.shape)
    y, expected = net.activate((net.reshape(y, x.shape), mixed))
    return net.graph(y), net.arrays, expected


def joining():
    """Circular padding, and then a concat whose second part only the last rank reads."""
    net = Network()
    x, value = net.convolve(net.sloped_input(11, 5))
    other, others = net.convolve(net.sloped_input(4, 5))
    y = net.emit("concat", net.slice(x, 1, 10, 1), x, net.slice(x, 1, 0, 1), other, axis=1)
    y, expected = net.convolve((y, np.concatenate([value[:, -1:], value, value[:, :1], others], 1)))
    return net.graph(y), net.arrays, expected


def outcome(network, group, is_limited=False, kernels="stock"):
    graph, arrays, expected = network
    options = {"kernels": kernels, "thresholds": {"memory.window_bytes": 0}}
    alone = kiln.compile(graph, **options).plan()
    on_every_rank = alone.weight_bytes + sum(array.nbytes for array in arrays.values())
    limit = smallest_limit(graph, group=group, **options) if is_limited else None
    model = kiln.compile(graph, memory_limit=limit, group=group, **options)
    output, peak = measured(model, arrays)
    return {
        "error": np.abs(as_float64(output) - expected).max() / np.abs(expected).max(),
        "peak": peak,
        "allowed": limit or model.plan().peak_bytes,
        "share": (peak - on_every_rank) / (alone.peak_bytes - on_every_rank),
    }


def refusal(network, group, **changes):
    graph, arrays, _ = network
    try:
        kiln.compile(graph, kernels="stock", group=group).run(arrays | changes)
    except kiln.InputError as error:
        return str(error)


def compare():
    group = mx.distributed.init(strict=True, backend="ring")
    noise = Network()
    drawn = noise.emit("random", distribution="normal", shape=(6, 4), seed=None, draw=0)
    zero = noise.emit("sub", noise.emit("neg", drawn), noise.input(6, 4, deviation=0)[0])
    mx.random.seed(group.rank())
    sides = kiln.compile(noise.graph(drawn, zero), kernels="stock", group=group)(**noise.arrays)
    report = {
        "runs": {
            "generated": outcome(shallow(383, 129), group, kernels="generated"),
            "decoder": outcome(decoder(23, 9), group),
            "volume": outcome(unet(13, 6, 7), group),
            "attention": outcome(attending(), group),
            "concat": outcome(joining(), group),
            "limited": outcome(shallow(25, 31), group, is_limited=True),
        },
        "one draw": bool(mx.array_equal(sides[0], -sides[1])),
        "shapes": refusal(decoder(9 + group.rank(), 9), group),
        "inputs": refusal(decoder(9, 9), group, x0=np.full((1, 9, 9, 1), group.rank(), "f")),
    }
    print(json.dumps(report))


def command():
    """`kiln ARGUMENTS`, in which the rank that DOOMED names is killed at its third exchange."""
    gathered, exchanges = collective.gathered, []

    def fatal(*operands):
        exchanges.append(None)
        if len(exchanges) == 3 and os.environ["MLX_RANK"] == os.environ["DOOMED"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return gathered(*operands)

    collective.gathered = fatal
    cli.main()


if __name__ == "__main__":
    {"compare": compare, "command": command}[sys.argv.pop(1)]()
