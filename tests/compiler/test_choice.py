"""The choices for `cuda`, which can be planned on any machine."""

import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler.machines import machine
from mlx_kiln.ir import DType
from tests.support import EVERYTHING, SAME, Sketch

pytestmark = pytest.mark.skipif(not machine("cuda", {}).hopper, reason="this GPU has no tile")


def planned(side, channels, dtype=DType.f16, first_channel=0):
    g = Sketch(dtype)
    x, _ = g.input(1, side, side, first_channel + channels)
    x = g.slice(x, 3, first_channel, channels)
    graph = g.graph(g.conv(x, g.weight(256, 3, 3, channels)[0], **SAME))
    model = kiln.compile(graph, target="cuda", thresholds={"conv.winograd_channels": EVERYTHING})
    (step,) = (x for x in model.plan().steps if x.op == "conv")
    return step


@pytest.mark.parametrize(
    ("layer", "variant", "because"),
    [
        ({"side": 256, "channels": 32}, "implicit_gemm", "conv.generated_depth"),
        ({"side": 64, "channels": 256}, "implicit_gemm", "conv.generated_flops"),
        ({"side": 256, "channels": 256}, "stock", "conv.generated_flops"),
        ({"side": 4, "channels": 2048}, "implicit_gemm", "the speed of"),
        ({"side": 8, "channels": 256, "first_channel": 3}, "stock", "the speed of implicit_gemm"),
        ({"side": 8, "channels": 256, "dtype": DType.f32}, "stock", "modelled at"),
    ],
    ids=["shallow", "small", "large", "few long sums", "unaligned", "float32"],
)
def test_cudnn_gets_the_layers_that_it_is_faster_for(layer, variant, because):
    step = planned(**layer)
    assert step.variant == variant
    assert because in step.reason
