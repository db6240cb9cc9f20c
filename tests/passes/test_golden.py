"""Each file in `golden/` is a graph, and then that graph after each pass that changes it."""

import re
from pathlib import Path

import numpy as np
import pytest

from mlx_kiln.compiler.driver import compile_graph
from mlx_kiln.compiler.options import PASS_NAMES, Options
from mlx_kiln.ir import Constant
from mlx_kiln.ir.parser import parse_graph

FOLDER = Path(__file__).parent / "golden"
HEADING = "\n--- after "
OPTIONS = {
    "decoder.kir": {"precision": "float16", "thresholds": {"group_norm.fused_elements": 0}},
    "tower.kir": {},
    "packed.kir": {},
    "gradient.kir": {},
    "clip.kir": {},
    "exact.kir": {"numerics": "torch-x86_64"},
    "strips.kir": {"thresholds": {"memory.buffer_bytes": 2048}},
}


def weights_of(text):
    """`@gain_16x1x1` is a weight of that shape, in the type of the graph's input."""
    dtype = np.float16 if text.startswith("graph(%x : f16") else np.float32
    return {
        f"{name}_{shape}": Constant.of(np.full([*map(int, shape.split("x"))], 0.5, dtype), name)
        for name, shape in re.findall(r"@(\w+)_([\dx]+)", text)
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_what_each_pass_makes_of_a_graph(name, golden):
    source = (FOLDER / name).read_text(encoding="utf-8").split(HEADING)[0]
    graph, records = parse_graph(source, weights_of(source)), []
    compile_graph(graph, Options("host", **OPTIONS[name]), observe=records.append)
    text, before = source, str(graph)
    for record in records:
        if str(record.graph) != before:
            before = str(record.graph)
            text += f"{HEADING}{record.name}\n{before}"
    golden(name, text)


def test_every_pass_is_shown():
    text = "".join(path.read_text(encoding="utf-8") for path in FOLDER.iterdir())
    assert set(re.findall(rf"{HEADING}(\w+)", text)) == {*PASS_NAMES, "split"}
