"""The names that programs written against a release may use."""

import pytest

import mlx_kiln as kiln
from tests.compiler.test_tuning import block
from tests.support import assert_close

PASSES = """raise_torch_ops simplify raise_norms raise_activations raise_attention patches layout
fold_affine merge_products precision select_conv select_attention fuse select_variants"""
THRESHOLDS = """attention.score_bytes conv.direct_channels conv.few_outputs conv.generated_depth
conv.generated_flops conv.plane_bytes conv.wave_results conv.winograd_channels
conv.winograd_positions group_norm.apply_steps group_norm.blocks group_norm.fused_elements
group_norm.vector_positions index.narrow_elements launch.flops memory.buffer_bytes memory.page_bytes
memory.window_bytes memory.working_set_bytes memory.workspace_bytes resize.fused_elements
resize.fused_taps"""
STEP_KEYS = """op ops kind variant reason thresholds launches kernels nodes results flops
bytes_moved memory_bytes"""


@pytest.mark.parametrize("name", PASSES.split())
def test_a_pass_can_be_left_out(name):
    g, y, expected = block()
    assert_close(g.run(y, kernels="auto", disable=[name])[0][0], expected, 1e-5)


@pytest.mark.parametrize("target", ["metal", "cuda", "host"])
@pytest.mark.parametrize("value", [0, 2**40])
def test_every_threshold_can_be_set(target, value):
    g, y, _ = block()
    for name in THRESHOLDS.split():
        plan = kiln.compile(g.graph(y), target, thresholds={name: value}).plan().to_dict()
        assert {*STEP_KEYS.split()} <= plan["steps"][0].keys()
