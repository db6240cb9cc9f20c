"""Each file in `golden/` is the body of one family's kernel, for its variant's own example."""

from itertools import product
from pathlib import Path

import mlx_kiln.codegen
from mlx_kiln.codegen.devices import DEVICES
from mlx_kiln.compiler.checks.examples import compile_example, examples
from mlx_kiln.ir import DType


def test_the_text_of_each_family(golden):
    bodies = {}
    cases = sorted(examples(), key=lambda case: case[2] is not DType.f16)
    for target, case in product(("metal", "cuda"), cases):
        for launch in compile_example(
            *case, target, DEVICES[target].chips[DEVICES[target].usual_chip]
        )[1].launches:
            bodies.setdefault(f"{launch.kernel.family}.metal", launch.kernel.body)
    for name, body in bodies.items():
        golden(name, body)
    templates = {
        path.name: path.read_text(encoding="utf-8")
        for path in Path(mlx_kiln.codegen.__file__).parent.rglob("*.metal")
    }
    parts = {
        x for x in templates if x.startswith("tile_") or f'"{x}"' in "".join(templates.values())
    }
    assert set(bodies) | parts == set(templates)
