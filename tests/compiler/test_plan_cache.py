"""Plans outlive the process, and are used only where they still hold."""

import hashlib
import itertools
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler import driver, plan_cache
from mlx_kiln.compiler.checks.examples import examples
from mlx_kiln.ir import Constant, DType
from mlx_kiln.ir.graph import constant_node
from mlx_kiln.ir.parser import parse_graph
from tests.codegen.test_attention import reference
from tests.runtime.networks import Network, decoder
from tests.support import Sketch, assert_close


@pytest.fixture
def searches(monkeypatch, stored_plans):
    """One item for each plan that is searched for."""
    made, search = [], driver._searched
    monkeypatch.setattr(driver, "_searched", lambda *given: made.append(1) or search(*given))
    return made


def with_named_weights(graph):
    """As a file has them. A constant with no name is a table, whose values are part of the key."""
    names = map(str, itertools.count())

    def rebuild(node, operands):
        if node.is_constant:
            return constant_node(Constant.of(node.constant.numpy(), next(names)))
        return node.reading(operands)

    return graph.mapped(rebuild)


def test_a_stored_plan_is_the_same_plan_on_other_weights(searches):
    thresholds, plans = {"memory.buffer_bytes": 2**14, "conv.winograd_channels": 0}, []
    for seed in (0, 1):
        net = Network(seed=seed)
        y, expected = net.residual(net.doubled(net.convolve(net.sloped_input(15, 9))))
        model = kiln.compile(with_named_weights(net.graph(y)), thresholds=thresholds)
        plans.append(model.plan().to_dict())
    assert (len(searches), plans[0]) == (1, plans[1])
    assert {"fused_winograd", "merged_moments"} <= {step["variant"] for step in plans[1]["steps"]}
    assert_close(model(**net.arrays), expected, 1e-4)


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_every_variant_survives_the_disk(searches, target):
    for variant, example, dtype in examples():
        if dtype is DType.f16:
            graph = parse_graph(example.text.replace("FLOAT", dtype.name))
            plans = []
            for _ in range(2):
                searches.clear()
                model = kiln.compile(graph, target, thresholds=example.thresholds)
                model._runner.setup.experience.pinned |= dict.fromkeys(variant.ops, variant.name)
                (stage,), _ = model._runner.planned({})
                plans.append((model.plan(), stage.program.launches, str(stage.solution.graph)))
            assert (searches, plans[0]) == ([], plans[1]), example.name


@pytest.mark.parametrize(
    "change",
    [
        {"target": "cuda"},
        {"precision": "float16"},
        {"kernels": "stock"},
        {"memory_limit": "1GiB"},
        {"thresholds": {"conv.few_rows": 1}},
        {"thresholds": {"conv.winograd_channels": 0}},
        {"disable": ["fuse"]},
    ],
    ids=str,
)
def test_other_options_have_other_plans(searches, change):
    graph, _, _ = decoder(9, 7)
    for options in ({}, change):
        kiln.compile(graph, **{"target": "metal"} | options).plan()
    assert len(searches) == 2


def test_another_version_plans_anew(searches, monkeypatch):
    for version in ("1", "1", "2"):
        monkeypatch.setattr(plan_cache, "_code_version", lambda version=version: version)
        kiln.compile(decoder(9, 7)[0], "metal").plan()
    assert len(searches) == 2


def test_what_a_plan_assumed_of_its_weights_is_checked_again(searches):
    def attend(hides_a_row, seed):
        g = Sketch(seed=seed)
        operands, values = zip(*(g.input(1, 72, 1, 64) for _ in "qkv"), strict=True)
        mask = g.draw((1, 1, 72, 72))
        mask[0, 0, 3] -= np.inf if hides_a_row else 0
        weight = constant_node(Constant.of(mask, "mask"))
        y = g.emit("attention", *operands, weight, scale=0.1, scores=g.dtype, masked_rows="zero")
        (result,), _ = g.run(y, kernels="auto", prefer={"attention": "fused"})
        with np.errstate(invalid="ignore"):
            assert_close(result, np.nan_to_num(reference(*values, mask, 0.1)), 1e-5)
        return len(searches)

    assert [attend(False, 0), attend(False, 1), attend(True, 2), attend(True, 3)] == [1, 1, 2, 2]


def resealed(change):
    def damage(entry):
        content = change(entry[32:])
        return hashlib.sha256(content).digest() + content

    return damage


def naming_a_foreign_function(content):
    entries, root = json.loads(content)
    return json.dumps([[*entries, ["function", "os", "getcwd"]], root]).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry.replace(b"kiln_index", b"kiln_INDEX"),
        resealed(lambda content: b"[[], 7]"),
        resealed(lambda content: content.replace(b'"Launch"', b'"Lunch"')),
        resealed(naming_a_foreign_function),
    ],
)
def test_a_damaged_entry_is_made_anew(searches, stored_plans, damage):
    graph, _, _ = decoder(9, 7)
    plan = kiln.compile(graph, "metal").plan()
    (entry,) = stored_plans.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [kiln.compile(graph, "metal").plan() for _ in range(2)] == [plan, plan]
    assert len(searches) == 2


@pytest.mark.parametrize("bound", ["MOST_ENTRIES", "MOST_BYTES"])
def test_the_plan_used_longest_ago_gives_way(searches, stored_plans, monkeypatch, bound):
    def plan(height):
        before = len(searches)
        kiln.compile(decoder(height, 7)[0], "metal").plan()
        return len(searches) > before

    plan(9)
    (entry,) = stored_plans.iterdir()
    monkeypatch.setattr(plan_cache, bound, 2 if "ENTRIES" in bound else 2.5 * entry.stat().st_size)
    assert [plan(x) for x in (10, 9, 11, 9, 10)] == [True, False, True, False, True]
    assert len(list(stored_plans.iterdir())) == 2


def test_an_inspection_runs_every_pass(searches, tmp_path):
    graph, _, _ = decoder(9, 7)
    kiln.compile(graph, "metal").plan()
    kiln.compile(graph, "metal", dump_dir=tmp_path / "dump")
    assert list((tmp_path / "dump").glob("*_fuse.kir"))


class Gated(nn.Module):
    def __init__(self, is_transposed=False):
        super().__init__()
        self.weight, self.is_transposed = mx.random.normal((160, 160)) / 12, is_transposed

    def __call__(self, x):
        return nn.gelu(x @ (self.weight.T if self.is_transposed else self.weight))


def test_a_plan_that_reads_a_modules_own_memory_is_kept(searches):
    mx.random.seed(0)
    x = mx.random.normal((1, 24, 160))
    for is_transposed, searched in ((True, 1), (True, 1), (False, 2), (False, 2)):
        module = Gated(is_transposed)
        assert_close(kiln.compile(module, kernels="generated")(x), np.array(module(x)), 1e-5)
        assert len(searches) == searched
