"""The fused ops of ONNX Runtime's optimisers, against onnxruntime, or PyTorch if it needs a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import (
    Sketch,
    assert_family_matches_onnxruntime,
    assert_same,
    interpret,
    onnxruntime_outputs,
)


def gelus(d, s):
    x, bias = s.input(d.normal(2, 3, 8)), d.normal(8)
    op, operands = d.pick(
        ("Gelu", []), ("QuickGelu", []), ("BiasGelu", [bias]), ("FastGelu", [bias])
    )
    s.op(f"com.microsoft.{op}", x, *operands)


def skip_norms(d, s):
    x, skip, vectors = s.input(d.normal(2, 3, 8)), s.input(d.normal(2, 3, 8)), d.normal(3, 8)
    op, most = d.pick(("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2))
    y, *_, total = s.op(f"com.microsoft.{op}", x, skip, *vectors[: d.int(1, most)], outputs=4)
    s.op("Concat", y, total, axis=0)


def embedding(d, s):
    ids, segments = (s.input(d.integers(0, top, (2, 5), np.int32)) for top in (9, 1))
    mask = s.input((np.arange(5) < d.integers(1, 5, (2, 1))).astype(np.int32))
    tables = d.normal(10, 8), d.normal(7, 8), d.normal(2, 8)
    op = "com.microsoft.EmbedLayerNormalization"
    s.op(op, ids, segments, *tables, *d.normal(2, 8), mask, outputs=3)


def padding_mask(d, queries, keys):
    lengths = d.integers(2, keys, (2,), np.int32)
    raw = (np.arange(keys) < lengths[:, None]).astype(np.int32)
    return d.pick(None, lengths, raw, np.repeat(raw[:, None], queries, 1))


def projected_attention(d, s):
    sizes = d.pick([8, 8, 8], [8, 8, 12])
    x, weight, bias = (
        s.input(d.normal(2, 5, 6)),
        0.5 * d.normal(6, sum(sizes)),
        d.normal(sum(sizes)),
    )
    optional = padding_mask(d, 5, 5), None, d.pick(None, d.normal(2, 2, 5, 5))
    attrs = d.pick({}, {"scale": 0.3}) | {"qkv_hidden_sizes": sizes, "unidirectional": d.flag()}
    s.op("com.microsoft.Attention", x, weight, bias, *optional, num_heads=2, **attrs)


def multi_head_attention(d, s):
    past, keys = d.pick(0, 2), d.pick(3, 4)
    q, k, v = (s.input(d.normal(2, tokens, 8)) for tokens in (3, keys, keys))
    masks = padding_mask(d, 3, past + keys), d.pick(None, d.normal(1, 2, 3, past + keys))
    cache = d.normal(2, 2, 2, past, 4) if past else ()
    attrs = {"unidirectional": d.flag() * (keys == 3), "outputs": 3 if past else 1}
    bias = d.pick(None, d.normal(24))
    s.op("com.microsoft.MultiHeadAttention", q, k, v, bias, *masks, *cache, num_heads=2, **attrs)


def fused_products(d, s):
    match d.int(0, 2):
        case 0:
            flags = {name: d.flag() for name in ("transA", "transB", "transBatchA", "transBatchB")}
            x, y = map(s.input, d.normal(2, 3, 3, 3))
            s.op("com.microsoft.FusedMatMul", x, y, alpha=0.5, **flags)
        case 1:
            attrs = d.pick(
                {"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.1}
            )
            s.op(
                "com.microsoft.FusedGemm",
                s.input(d.normal(2, 3)),
                d.normal(3, 4),
                d.normal(4),
                **attrs,
            )
        case 2:
            name, values = d.pick(("Clip", [0.0, 1.5]), ("HardSigmoid", [0.3, 0.4]))
            x, weight = s.input(d.normal(1, 2, 5, 5)), d.normal(3, 2, 3, 3)
            operands = x, weight, d.normal(3), d.pick(None, d.normal(1, 3, 3, 3))
            s.op("com.microsoft.FusedConv", *operands, activation=name, activation_params=values)


def packed_weights(d, s):
    bits, depth, outputs = d.pick(4, 8), d.pick(32, 40), 5
    blocks = -(-depth // 16)
    zeros = d.pick(None, d.bytes(np.uint8, outputs, -(-blocks * bits // 8)))
    weight, scales = (
        d.bytes(np.uint8, outputs, blocks, 2 * bits),
        d.uniform(0.1, 1, outputs, blocks),
    )
    attrs = {"K": depth, "N": outputs, "bits": bits, "block_size": 16}
    x, bias = s.input(d.normal(2, 3, depth)), d.pick(None, d.normal(outputs))
    s.op("com.microsoft.MatMulNBits", x, weight, scales, zeros, None, bias, **attrs)


def quantised_ops(d, s):
    x, scale, zero = d.bytes(np.uint8, 1, 2, 3, 6), d.uniform(0.05, 0.1), d.bytes(np.uint8)
    weight, scales = d.bytes(np.uint8, 6, 4), d.uniform(0.1, 1, 4)
    output = d.uniform(0.1, 0.3), np.uint8(128)
    op, operands = d.pick(
        ("MatMulIntegerToFloat", [x, weight, scale, scales, zero, weight[0], d.normal(4)]),
        ("DynamicQuantizeMatMul", [d.normal(3, 6), weight, scales, weight[0], d.normal(4)]),
        ("QLinearAdd", [x, scale, zero, x[0, 0], scale / 2, zero, *output]),
        ("QLinearMul", [x, scale, zero, x[0, 0], scale / 4, zero, *output]),
        ("QLinearGlobalAveragePool", [x, scale, zero, *output]),
    )
    s.op(f"com.microsoft.{op}", s.input(operands[0]), *operands[1:])


FAMILIES = [
    embedding,
    fused_products,
    gelus,
    multi_head_attention,
    packed_weights,
    projected_attention,
    quantised_ops,
    skip_norms,
]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("family", FAMILIES)
def test_op_matches_onnxruntime(family, seed):
    assert_family_matches_onnxruntime(family, seed)


@pytest.mark.parametrize("skip_shape", [(2, 5, 6, 8), (2, 1, 1, 8), (2, 8)])
def test_channels_last_block_matches_pytorch_and_fuses(skip_shape):
    d, s = Draw(0), Sketch()
    x, skip, weight = d.normal(2, 5, 6, 8), d.normal(*skip_shape), d.normal(4, 3, 3, 8)
    scale, shift, bias = d.normal(3, 8)
    operands = s.input(x), scale, shift, s.input(skip), bias
    y, total = s.op("com.microsoft.SkipGroupNorm", *operands, groups=2, activation=1, outputs=2)
    y = s.op("com.microsoft.NhwcConv", y, weight, bias[:4], pads=[1] * 4)
    y = s.op("com.microsoft.GroupNorm", y, scale[:4], shift[:4], groups=2, activation=0)
    model = kiln.compile(s.model(y, total))

    summed = x + bias + (skip[:, None, None] if skip.ndim == 2 else skip)
    image, weight = (torch.tensor(z).permute(0, 3, 1, 2) for z in (summed, weight))
    scale, shift, bias = map(torch.tensor, (scale, shift, bias))
    image = F.conv2d(F.silu(F.group_norm(image, 2, scale, shift)), weight, bias[:4], padding=1)
    expected = F.group_norm(image, 2, scale[:4], shift[:4]).permute(0, 2, 3, 1).numpy()
    assert_same([np.array(z) for z in model(**s.feeds)], [expected, summed])
    steps = [step["ops"] for step in model.plan().to_dict()["steps"]]
    assert any({"group_norm", "silu"} <= set(ops) for ops in steps)


def test_the_domain_need_not_be_declared():
    s = Sketch()
    gelus(Draw(0), s)
    model = s.model()
    del model.opset_import[1]
    assert_same(interpret(model, s.feeds), onnxruntime_outputs(model, s.feeds))


def test_bias_split_gelu_and_bias_add_match_pytorch():
    d, s = Draw(0), Sketch()
    x, bias, skip = d.normal(2, 3, 8), d.normal(8), d.normal(2, 3, 4)
    gated = s.op("com.microsoft.BiasSplitGelu", s.input(x), bias)
    s.op("com.microsoft.BiasAdd", gated, bias[:4], skip)
    value, gate = torch.tensor(x + bias).chunk(2, -1)
    assert_same(interpret(s.model(), s.feeds), [(value * F.gelu(gate)).numpy() + bias[:4] + skip])


@pytest.mark.parametrize("packing", ["qkv", "kv"])
def test_packed_attention_matches_pytorch(packing):
    s, packed = Sketch(), Draw(0).normal(2, 5, 3, 3, 4)
    operands = (
        [packed] if packing == "qkv" else [packed[..., 0, :].reshape(2, 5, 12), packed[..., 1:, :]]
    )
    s.op("com.microsoft.MultiHeadAttention", *map(s.input, operands), num_heads=3)
    y = F.scaled_dot_product_attention(*torch.tensor(packed).permute(3, 0, 2, 1, 4))
    assert_same(interpret(s.model(), s.feeds), [y.transpose(1, 2).reshape(2, 5, 12).numpy()])
