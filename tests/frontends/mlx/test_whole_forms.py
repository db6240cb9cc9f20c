"""On a GPU, `mx.fast` primitives are traced whole. Here their records are written out instead."""

from unittest.mock import Mock

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_kiln as kiln
from mlx_kiln.frontends.mlx import spellings, tape
from mlx_kiln.ir import DType, Graph, Node, TensorType
from mlx_kiln.ir.graph import input_node, result_node
from mlx_kiln.model.segment_ports import SegmentPort
from tests.frontends.mlx.modules import Block, checked, normal, ops_of, seeded
from tests.support import Sketch, assert_close


def run_whole(name, arguments, operands, *expected):
    """The ops of a graph of that one primitive, once plan and port give what is expected."""
    inputs = [input_node(f"x{i}", TensorType(DType.of(x), x.shape)) for i, x in enumerate(operands)]
    types = {
        "takes": tuple(x.dtype.name for x in inputs),
        "gives": tuple(DType.of(x).name for x in expected),
    }
    attrs = {"arguments": tuple(arguments), "shapes": tuple(x.shape for x in expected), **types}
    node = Node(f"mlx.{name}", tuple(inputs), attrs)
    results = {f"y{i}": result_node(node, i) for i in range(len(expected))}
    model = kiln.compile(graph := Graph(tuple(inputs), tuple(results.values()), tuple(results)))
    given = dict(zip(model.inputs, operands, strict=True))
    for found in (model.run(given).values(), SegmentPort(graph).run(given)):
        for result, value in zip(found, expected, strict=True):
            assert_close(result, value, 2e-5)
    return ops_of(model)


def test_norms():
    x, scale, shift = normal(2, 3, 8), normal(8, seed=1), normal(8, seed=2)
    one, zero = mx.array(1.0), mx.array(0.0)
    assert "rms_norm" in run_whole("RMSNorm", [0.1], [x, scale], mx.fast.rms_norm(x, scale, 0.1))
    run_whole("RMSNorm", [0.1], [x, one], mx.fast.rms_norm(x, None, 0.1))
    expected = mx.fast.layer_norm(x, scale, shift, 0.1)
    assert "layer_norm" in run_whole("LayerNorm", [0.1], [x, scale, shift], expected)
    run_whole("LayerNorm", [0.1], [x, one, zero], mx.fast.layer_norm(x, None, None, 0.1))


@pytest.mark.parametrize("has_affine", [True, False])
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
def test_gradients_of_norms(name, has_affine):
    norm, count = (mx.fast.rms_norm, 1) if name == "RMSNorm" else (mx.fast.layer_norm, 2)
    x, dy = normal(2, 3, 8), normal(2, 3, 8, seed=3)
    if has_affine:
        affine = [normal(8, seed=n) for n in range(count)]
        expected = mx.vjp(lambda *given: norm(*given, 0.1), [x, *affine], [dy])[1]
    else:
        affine = [mx.array(1.0), mx.array(0.0)][:count]
        (dx,) = mx.vjp(lambda x: norm(x, *[None] * count, 0.1), [x], [dy])[1]
        expected = [dx, *map(mx.zeros_like, affine)]
    run_whole(f"{name}VJP", [0.1], [x, *affine, dy], *expected)


def test_a_whole_layer_norms_gradient_in_a_group_norm_is_the_group_norms():
    g = Sketch(DType.f32)
    (x, _), (dy, _) = g.input(2, 5, 3, 8), g.input(2, 5, 3, 8)

    def moved(value, split, shape):
        value = g.emit("reshape", value, shape=split)
        return g.emit("reshape", g.emit("transpose", value, perm=(0, 2, 1, 3)), shape=shape)

    rows = [moved(each, (2, 15, 2, 4), (2, 2, 60)) for each in (dy, x)]
    attrs = {"norm": "layer_norm", "wrt": "x", "eps": 1e-5, "groups": 1}
    dx = g.emit("norm_gradient", *rows, g.full((60,), 1, DType.f32), **attrs)
    (result,), steps = g.run(moved(dx, (2, 2, 15, 4), x.shape))
    image, cotangent = map(mx.array, g.arrays.values())
    norm = nn.GroupNorm(2, 8, affine=False, pytorch_compatible=True)
    assert_close(result, mx.vjp(norm, [image], [cotangent])[1][0], 2e-5)
    assert not any("transpose" in step.ops for step in steps)


def test_a_group_norm_around_a_whole_layer_norm_is_raised(monkeypatch):
    """A Hadamard transform stands in the trace for the primitive, and is then renamed."""
    block, x = seeded(Block()), normal(1, 4, 4, 8)
    expected, export = block(x), tape.export

    def with_whole_norms(keep, *rest):
        extra = [("one", mx.array(1.0)), ("zero", mx.array(0.0))]

        def renamed(record):
            record.get("constants", []).extend(extra)
            if record.get("name") == "Hadamard":
                record["inputs"] += [(name, (), mx.float32) for name, _ in extra]
                record["name"] = "LayerNorm"
            keep(record)

        export(renamed, *rest)

    monkeypatch.setattr(mx.fast, "layer_norm", lambda x, eps, **_: mx.hadamard_transform(x, eps))
    monkeypatch.setattr(tape, "export", with_whole_norms)
    compiled = kiln.compile(block)
    assert_close(compiled(x), expected, 2e-5)
    assert "transpose" not in ops_of(compiled)


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize("offset", [mx.array(3), mx.array([5, 0])], ids=["one", "each"])
@pytest.mark.parametrize("periods", [None, mx.array([1.0, 7.0, 30.0])], ids=["base", "periods"])
def test_rotary_embeddings(in_pairs, offset, periods):
    x, base = normal(2, 3, 4, 8), 100.0 if periods is None else None

    def rope(x):
        settings = {"traditional": in_pairs, "base": base, "scale": 0.5, "freqs": periods}
        return mx.fast.rope(x, 6, offset=offset, **settings)

    operands = [x, offset] if periods is None else [x, offset, periods]
    ops = run_whole("RoPE", [6, in_pairs, base or 1.0, 0.5, True], operands, rope(x))
    assert "primitive" not in ops + ops_of(checked(rope, x))


MASKS = {
    "none": None,
    "causal": "causal",
    "added": normal(2, 1, 5, 7, seed=3),
    "boolean": normal(1, 4, 5, 7, seed=4) > -0.5,
}


@pytest.mark.parametrize("later", [[False], [-1, False, False]], ids=["saved by 0.32.1", "0.32.5"])
@pytest.mark.parametrize("name", MASKS)
def test_attention(name, later):
    operands = [normal(2, 4, 5, 8), normal(2, 2, 7, 8, seed=1), normal(2, 2, 7, 8, seed=2)]

    def attend(q, k, v):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=MASKS[name])

    masks = [MASKS[name]] if isinstance(MASKS[name], mx.array) else []
    arguments = [0.3, name == "causal", False, *later]
    ops = run_whole("ScaledDotProductAttention", arguments, operands + masks, attend(*operands))
    assert "attention" in ops and "attention" in ops_of(checked(attend, *operands))


@pytest.mark.parametrize("mask", [None, "causal"])
def test_attention_in_a_window(mask):
    operands = [normal(1, 2, 5, 8), normal(1, 2, 7, 8, seed=1), normal(1, 2, 7, 8, seed=2)]
    expected = mx.fast.scaled_dot_product_attention(*operands, scale=0.3, mask=mask, window_size=3)
    arguments = [0.3, bool(mask), False, 3, False, False]
    run_whole("ScaledDotProductAttention", arguments, operands, expected)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32])
def test_a_mask_of_flags_is_compiled_as_it_is_on_cuda(dtype, monkeypatch):
    operands = [normal(1, 2, 24, 64, seed=seed, dtype=dtype) for seed in range(3)]

    def attend(q, k, v, seen):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask=seen)

    compiled, seen = kiln.compile(attend), normal(24, 24) > 0
    if not mx.cuda.is_available():
        monkeypatch.setattr(spellings, "_IS_CUDA", True)
        monkeypatch.setattr(spellings, "_trial", lambda *_, **__: Mock(obstacle="Contiguous"))
    with mx.stream(mx.cpu):
        mx.eval(expected := attend(*(x.astype(mx.float32) for x in operands), seen))
    assert_close(compiled(*operands, seen), expected, 4 * mx.finfo(dtype).eps + 1e-6)
    assert "attention" in ops_of(compiled)


def test_a_frozen_attention_inside_a_gradient_has_a_second_result():
    operands = [normal(1, 2, 5, 8, seed=seed) for seed in range(3)]
    expected = mx.fast.scaled_dot_product_attention(*operands, scale=0.3)
    arguments, unread = [0.3, False, False, -1, True, False], mx.zeros((1, 2, 5, 1))
    run_whole("ScaledDotProductAttention", arguments, operands, expected, unread)


def test_dequantising():
    packed = mx.quantize(normal(3, 64), 32, 4)
    expected = mx.dequantize(*packed, group_size=32, bits=4)
    assert "dequantise" in run_whole("Quantize", [32, 4, 0, True], list(packed), expected)
