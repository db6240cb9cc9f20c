"""`kiln bench`."""

from __future__ import annotations

from functools import partial
from typing import Any

from mlx_kiln import api
from mlx_kiln.cli.arrays import InputFiles, gather_inputs
from mlx_kiln.cli.options import ModelPath, Shapes, parse_shapes, with_compile_options
from mlx_kiln.report.plan import label, plain_table
from mlx_kiln.runtime.inputs import as_arrays
from mlx_kiln.runtime.plan import describe
from mlx_kiln.runtime.stepping import seconds, step_through


@with_compile_options
def bench(
    path: ModelPath, options: dict[str, Any], files: InputFiles = None, shapes: Shapes = None
) -> None:
    """Time a model against stock MLX ops, whole and step by step."""
    model = api.compile(path, **options)
    given = gather_inputs(files, parse_shapes(shapes), model._types)
    inputs = dict(zip(model._types, as_arrays(given, model._types), strict=True))
    rows = []
    for _, compiled, arrays in model._stages(inputs):
        stepping = step_through(compiled.program, compiled.settings.machine.name, arrays)
        for number, done in enumerate(stepping, 1):
            step = describe(done.step, compiled.memory)
            if step.launches:
                ours = seconds(done.again)
                stock = seconds(done.stock) if done.step.launches else ours
                rates = (f"{amount / ours / 1e9:.0f}" for amount in (step.flops, step.bytes_moved))
                names = [str(number), label(step), step.results[-1], step.variant]
                rows.append([*names, *_comparison(ours, stock), *rates])
    stock_model = api.compile(
        path, **options | {"kernels": "stock", "numerics": "fast", "dump_dir": None}
    )
    whole = (seconds(partial(each.run, inputs)) for each in (model, stock_model))
    rows.append(["", "whole model", "", "", *_comparison(*whole), "", ""])
    columns = ["#", "step", "result", "variant", "ms", "stock ms", "speed-up", "GFLOP/s", "GB/s"]
    print(plain_table(columns, rows))


def _comparison(ours: float, stock: float) -> list[str]:
    return [f"{1000 * ours:.3f}", f"{1000 * stock:.3f}", f"{stock / ours:.2f}x"]
