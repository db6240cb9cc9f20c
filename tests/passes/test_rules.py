"""Each case is a graph before some passes, and the ops that are left after them."""

import pytest

from mlx_kiln.compiler.excerpts import seeded_inputs
from mlx_kiln.compiler.options import PASS_NAMES, Options
from mlx_kiln.ir.parser import parse_graph
from tests.support import assert_close, interpreted, optimise

CONV = "strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=f32"
W = "f32[2,1,1,2](1, 2, 3, 4)"
FIRST, LAST = "{perm=[0, 3, 1, 2]}", "{perm=[0, 2, 3, 1]}"
SOFTMAX = "%k = transpose(%x) {perm=[0, 1, 3, 2]} %s = matmul(%x, %k)"
CASES = {
    "no-ops": (
        "simplify",
        "%a = div(%x, f32[](1)) %b = add(f32[1,1](0), %a) %c = cast(%b) {dtype=f32} %y = neg(%c)",
        "neg",
    ),
    "a choice that is always the same": (
        "simplify",
        "%n = neg(%x) %y = where(bool[2](false, false), %x, %n)",
        "neg",
    ),
    "a layer of one term": (
        "layout",
        "%a = slice(%x) {axis=3, start=1, count=1, step=1}"
        f"%y = conv(%a, f32[3,1,1,1](2, -3, 4)) {{{CONV}}}",
        "slice mul",
    ),
    "one over x is no no-op": ("simplify", "%y = div(f32[](1), %x)", "div"),
    "a round trip through half rounds": (
        "simplify",
        "%h = cast(%x) {dtype=f16} %y = cast(%h) {dtype=f32}",
        "cast cast",
    ),
    **{
        f"slices joined as {parts}": (
            "simplify",
            "%a = slice(%x) {axis=3, start=0, count=1, step=1} "
            "%b = slice(%x) {axis=3, start=1, count=1, step=1} "
            f"%c = concat({parts}) {{axis={axis}}} %y = neg(%c)",
            after,
        )
        for parts, axis, after in (
            ("%a, %b", 3, "neg"),
            ("%b, %a", 3, "slice slice concat neg"),
            ("%a,%b", 2, "slice slice concat neg"),
        )
    },
    "silu": ("raise_activations", "%s = sigmoid(%x) %y = mul(%s, %x)", "silu"),
    "quick gelu is not silu": (
        "raise_activations",
        "%m = mul(%x, f32[](1.702)) %s = sigmoid(%m) %y = mul(%x, %s)",
        "mul sigmoid mul",
    ),
    **{
        f"gelu with {root}": (
            "raise_activations",
            f"%d = div(%x, f32[]({root})) %e = erf(%d) %p = add(%e, f32[](1)) "
            "%h = mul(f32[](0.5), %p) %y = mul(%x, %h)",
            after,
        )
        for root, after in ((1.4142135, "gelu"), (1.41, "div erf add mul mul"))
    },
    **{
        f"root of a {how}": (
            "raise_norms",
            f'%s = mul(%x, %x) %m = reduce(%s) {{how="{how}", axes=[3]}} '
            "%e = add(%m, f32[](0.1)) %r = sqrt(%e) %y = div(%x, %r)",
            after,
        )
        for how, after in (("mean", "rms_norm"), ("sum", "mul reduce add sqrt div"))
    },
    "attention": (
        "raise_attention",
        f"{SOFTMAX} %t = div(%s, f32[](2)) %p = softmax(%t) %y = matmul(%p, %x)",
        "transpose attention transpose",
    ),
    "attention whose weights are also wanted": (
        "raise_attention",
        f"{SOFTMAX} %p = softmax(%s) %o = matmul(%p, %x) %y = concat(%o, %p) {{axis=3}}",
        "transpose matmul softmax matmul concat",
    ),
    "transposes cancel across elementwise ops": (
        "layout",
        f"%a = transpose(%x) {FIRST} %b = mul(%a, f32[2,1,1](2, 3)) %y = transpose(%b) {LAST}",
        "mul",
    ),
    "an input is transposed before it is upsampled": (
        "layout",
        f"%u = upsample(%x) {{factors=[1, 1, 2, 2]}} %y = transpose(%u) {LAST}",
        "transpose upsample",
    ),
    "zero padding joins the convolution": (
        "layout",
        '%p = pad(%x) {low=[0, 1, 0, 0], high=[0, 0, 2, 0], mode="constant", fill=0.0} '
        f"%y = conv(%p, {W}) {{{CONV}}}",
        "conv",
    ),
    "batch norm joins the convolution": (
        "fold_affine",
        f"%c = conv(%x, {W}) {{{CONV}}} %b = add(%c, f32[2](1, 2)) "
        "%m = mul(%b, f32[2](3, 4)) %y = add(%m, f32[2](5, 6))",
        "conv add",
    ),
    "a convolution that is also wanted unscaled stays one": (
        "fold_affine",
        f"%c = conv(%x, {W}) {{{CONV}}} %m = mul(%c, f32[2](3, 4)) %y = sub(%m, %c)",
        "conv mul sub",
    ),
    "linear layers on one value merge": (
        "merge_products",
        "%q = matmul(%x, f32[2,1](1, 2)) %k = matmul(%x, f32[2,1](3, 4), f32[1](5)) "
        "%y = sub(%q, %k)",
        "matmul slice slice sub",
    ),
    "fusing both ends would make a cycle": (
        "fuse",
        '%a = silu(%x) %m = reduce(%a) {how="max", axes=[0, 3]} %b = sub(%a, %m) %y = tanh(%b)',
        "fusion reduce fusion",
    ),
    "both ends of a reduction of rows": (
        "fuse",
        '%a = silu(%x) %m = reduce(%a) {how="max", axes=[3]} %b = sub(%a, %m) %y = tanh(%b)',
        "fusion",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    only, body, after = CASES[name]
    graph = parse_graph(f"graph(%x : f32[1,3,4,2]) {{ {body} return %y }}")
    optimised = optimise(graph, Options().device, set(PASS_NAMES) - {only})
    assert " ".join(node.op for node in optimised.nodes if node.inputs) == after
    inputs = seeded_inputs(graph)
    assert_close(interpreted(optimised, inputs)[0], interpreted(graph, inputs)[0], 1e-5)


def test_a_near_miss_gives_its_reason():
    _, body, _ = CASES["attention whose weights are also wanted"]
    graph, records = parse_graph(f"graph(%x : f32[1,3,4,2]) {{ {body} return %y }}"), []
    optimise(graph, Options().device, observe=records.append)
    reasons = [reason for record in records for *_, reason in record.context.declined]
    assert "the scores are also needed elsewhere" in reasons
