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


def own_kernel(start, in_row_order=True):
    kernel = mx.fast.metal_kernel(
        f"sums_{start}_{in_row_order}".replace(".", ""),
        ["x", "by"],
        ["sums", "sizes"],
        SOURCE,
        HEADER,
        in_row_order,
        True,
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


def test_it_is_one_stock_step_with_the_same_launch(tmp_path):
    kernel, x = own_kernel(None), normal(12)
    compiled = kiln.compile(lambda x: kernel(mx.exp(x) + 1, mx.array(2.0))[0] * 3 + 1)
    (step,) = (step for step in compiled.plan(x).steps if step.op == "user_kernel")
    assert (step.kind, step.nodes) == ("stock", ("CustomKernel",))
    (node,) = (node for node in compiled._runner.source_graphs()[0].nodes if "launch" in node.attrs)
    replay = node.attrs["launch"]
    assert (replay.source, replay.header) == (SOURCE, HEADER)
    with pytest.raises(kiln.UnsupportedError, match="holds no code"):
        compiled.save(tmp_path / "own.kiln")


@pytest.mark.parametrize("kernel", [own_kernel(0.0), own_kernel(None, in_row_order=False)])
def test_one_that_relies_on_what_the_graph_does_not_show_is_not_replayed(kernel):
    with pytest.raises(kiln.UnsupportedError, match=r"CustomKernel .* cannot be compiled"):
        kiln.compile(lambda x: kernel(-x, mx.array(2.0))[0]).plan(normal(12))
