from itertools import pairwise
from pathlib import Path

import pytest

import mlx_kiln as kiln
from mlx_kiln.cli.demo_model import small_decoder
from mlx_kiln.ir.ops.fusion import inner_nodes
from mlx_kiln.report.alignment import side_by_side
from mlx_kiln.report.comparison import stock_shares
from mlx_kiln.report.drawing import boxes, drawn_operands
from tests.report.models import decoder, inspected, tower

SPARSE = Path(__file__).parents[1] / "frontends" / "version_1" / "sparse.kiln"


@pytest.fixture(scope="module")
def in_strips():
    return inspected(tower(2, 128), memory_limit="6.25MiB")


def passes_of(inspection):
    versions = [inspection.sources, *(each.graphs for each in inspection.passes)]
    return dict(zip((each.name for each in inspection.passes), pairwise(versions), strict=True))


def assert_drawable(inspection):
    """Each side has every node, below whatever it reads."""
    for graphs in passes_of(inspection).values():
        rows = side_by_side(*graphs)
        for side, own in enumerate(graphs):
            nodes = list(dict.fromkeys(row[side] for row in rows if row[side]))
            assert set(nodes) == {node for graph in own for node in boxes(graph)}
            order = {node: index for index, node in enumerate(nodes)}
            assert all(order[x] < order[node] for node in nodes for x in drawn_operands(node))


def test_every_pass_can_be_drawn(in_strips):
    assert_drawable(in_strips)
    assert_drawable(inspected(small_decoder()))
    assert_drawable(inspected(decoder(name="all alike")))
    assert_drawable(inspected(SPARSE, {"coords": (9, 4), "features": (9, 2)}))


def test_a_fusion_stands_beside_its_last_op_in_its_own_strip(in_strips):
    (before,), (after,) = passes_of(in_strips)["fuse"]
    partners = {new: old for old, new in side_by_side([before], [after]) if new}
    assert len(after.outputs) > 4
    for new, old in partners.items():
        last = inner_nodes(new)[-1]
        assert (old.op, old.types, old.sources) == (last.op, last.types, last.sources)
    strips = zip(before.outputs, after.outputs, strict=True)
    assert all(partners[new] is old for old, new in strips if new.op != "result")


def test_each_strip_stands_beside_the_node_that_it_is_a_part_of(in_strips):
    rows = [row for row in side_by_side(*passes_of(in_strips)["split"]) if row[1]]
    convs = [(old, new) for old, new in rows if new.op == "conv"]
    assert len(convs) > len({old for old, _ in convs}) == 2
    assert all((old.op, old.sources) == ("conv", new.sources) for old, new in convs)


@pytest.mark.parametrize(("precision", "limit"), [("source", "6.25MiB"), ("mixed", None)])
def test_the_steps_share_out_all_of_stock_mlxs_work(precision, limit):
    ours = kiln.compile(tower(2, 128), "metal", precision, memory_limit=limit).plan()
    stock = kiln.compile(tower(2, 128), "metal", precision, "stock").plan()
    shares = list(filter(None, stock_shares(ours.steps, stock.steps)))
    for name in ("seconds", "bytes_moved"):
        whole = sum(getattr(step, name) for step in stock.steps)
        assert sum(getattr(share, name) for share in shares) == pytest.approx(whole)
    assert max(share.memory_bytes for share in shares) == stock.peak_bytes
