"""The choices for `cuda`, which can be planned on any machine."""

import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.ir import DType, Graph, TensorType
from mlx_kiln.ir.graph import input_node
from tests.support import EVERYTHING, SAME, Sketch

pytestmark = pytest.mark.skipif(
    not Nvidia.under({}).chip.has_tensor_tile, reason="this GPU has no tile"
)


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
        ({"side": 256, "channels": 32}, "tensor_halo", "conv.generated_depth"),
        ({"side": 64, "channels": 256}, "implicit_gemm", "conv.generated_flops"),
        ({"side": 512, "channels": 256}, "stock", "conv.generated_flops"),
        ({"side": 4, "channels": 2048}, "implicit_gemm", "faster than"),
        ({"side": 256, "channels": 256, "first_channel": 3}, "stock", "tensor_halo"),
        ({"side": 8, "channels": 256, "dtype": DType.f32}, "stock", "modelled faster"),
    ],
    ids=["shallow", "small", "large", "few long sums", "unaligned", "float32"],
)
def test_cudnn_gets_the_layers_that_it_is_faster_for(layer, variant, because):
    step = planned(**layer)
    assert step.variant == variant
    assert because in step.reason


@pytest.mark.parametrize(
    ("widest", "thresholds", "variant"),
    [
        (8, {}, "tensor_halo"),
        (1024, {}, "fused_winograd"),
        (8, {"conv.cheap_scratch_bytes": EVERYTHING}, "fused_winograd"),
    ],
    ids=["it would set the peak", "a larger tensor does", "the user allows it"],
)
def test_a_small_gain_is_not_worth_much_scratch(widest, thresholds, variant):
    g = Sketch(DType.f16)
    x = input_node("x", TensorType(g.dtype, (1, 320, 320, 384)))
    y = g.conv(x, g.weight(384, 3, 3, 384)[0], **SAME)
    graph = Graph((x,), (g.conv(y, g.weight(widest, 1, 1, 384)[0]),), ("y",))
    step = kiln.compile(graph, "cuda", thresholds=thresholds).plan().steps[0]
    assert step.variant == variant
    assert ("conv.cheap_scratch_bytes" in step.reason) == (variant != "fused_winograd")
