import numpy as np
import pytest

from mlx_kiln.ir import DType
from tests.support import EVERYTHING, ROUNDING, Sketch, assert_close


def reference(q, k, v, mask, scale):
    k, v = (x.repeat(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * scale + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize("masked_rows", ["nan", "zero"])
@pytest.mark.parametrize(
    ("head", "limit", "variant", "dtype"),
    [
        (160, EVERYTHING, "whole", DType.f32),
        (160, 2000, "chunked", DType.f32),
        (160, 0, "chunked", DType.f16),
        (64, EVERYTHING, "fused", DType.f16),
        (36, EVERYTHING, "fused", DType.f32),
    ],
)
def test_grouped_heads_and_a_fully_masked_row(head, limit, variant, dtype, masked_rows):
    g = Sketch(dtype)
    (q, q64), (k, k64), (v, v64) = g.input(2, 11, 4, head), *(g.input(2, 16, 2, head) for _ in "kv")
    added = g.draw((2, 1, 11, 16))
    added[0, 0, 3] = added[1, 0, :, 10:] = -np.inf
    mask, mask64 = g.given(added)
    attrs = {"scale": head**-0.5, "scores": dtype, "masked_rows": masked_rows}
    y = g.emit("attention", q, k, v, mask, **attrs)
    prefer = {"attention": "fused"} if variant == "fused" else {}  # it may not pay at this size
    (y,), steps = g.run(y, thresholds={"attention.score_bytes": limit}, prefer=prefer)
    expected = reference(q64, k64, v64, mask64, attrs["scale"])
    assert_close(
        y, np.nan_to_num(expected) if masked_rows == "zero" else expected, 4 * ROUNDING[dtype]
    )
    assert [step.variant for step in steps if step.op == "attention"] == [variant]


@pytest.mark.parametrize("head", [64, 160])
def test_mixed_precision_scores_may_exceed_half(head):
    g = Sketch()
    operands = [
        g.given(g.draw((1, 16, 1, head), deviation=200).astype("f2").astype("f4")) for _ in "qkv"
    ]
    attrs = {"scale": 1.0, "scores": DType.f32, "masked_rows": "nan"}
    (y,), _ = g.run(g.emit("attention", *(x for x, _ in operands), **attrs), precision="mixed")
    assert_close(y, reference(*(x for _, x in operands), 0, 1), 1e-3)
