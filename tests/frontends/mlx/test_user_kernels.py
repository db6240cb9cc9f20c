"""A model's own Metal kernel. It cannot run here, so the replay is compared by what MLX exports."""

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from tests.frontends.mlx.modules import normal

SOURCE = """uint i = thread_position_in_grid.x;
if (FLAG) { atomic_fetch_add_explicit(&sums[i % N], T(twice(x[i]) * by), memory_order_relaxed); }
atomic_store_explicit(&sizes[0], x_shape[0], memory_order_relaxed);
"""
HEADER = "template <typename U>\nU twice(U x) {\n  return 2 * x;\n}\n"


def own_kernel(start):
    kernel = mx.fast.metal_kernel(
        "sums", ["x", "by"], ["sums", "sizes"], SOURCE, HEADER, True, True
    )
    return lambda x, by: kernel(
        inputs=[x, by],
        template=[("T", mx.float32), ("N", 3), ("FLAG", True)],
        grid=(x.size, 1, 1),
        threadgroup=(4, 1, 1),
        output_shapes=[(3,), (1,)],
        output_dtypes=[mx.float32, mx.int32],
        init_value=start,
    )


@pytest.mark.parametrize("start", [None, 0.0, -2.5])
def test_it_is_one_stock_step_with_the_same_launch(start, tmp_path):
    kernel, x = own_kernel(start), normal(12)
    compiled = kiln.compile(lambda x: kernel(mx.exp(x) + 1, mx.array(2.0))[0] * 3 + 1)
    (step,) = (step for step in compiled.plan(x).steps if step.op == "user_kernel")
    assert (step.kind, step.nodes) == ("stock", ("CustomKernel",))
    (node,) = (node for node in compiled._runner.graph.nodes if "launch" in node.attrs)
    replay = node.attrs["launch"]
    assert (replay.source, replay.header) == (SOURCE, HEADER)
    assert dict(replay.launch)["init_value"] == start
    with pytest.raises(kiln.UnsupportedError, match="holds no code"):
        compiled.save(tmp_path / "own.kiln")


def test_calls_that_differ_only_in_what_the_trace_leaves_out_are_not_replayed():
    first, second, two = own_kernel(1.0), own_kernel(2.0), mx.array(2.0)
    with pytest.raises(kiln.UnsupportedError, match=r"CustomKernel .* cannot be replayed"):
        kiln.compile(lambda x: first(x, two)[0] + second(-x, two)[0]).plan(normal(12))
