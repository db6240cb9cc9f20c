"""`kiln bench`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_kiln.cli.arrays import InputFiles, gather_inputs
from mlx_kiln.cli.media.conversion import Converter
from mlx_kiln.cli.media.options import MediaOptions, with_media_options
from mlx_kiln.cli.models import compiled_file
from mlx_kiln.cli.options import (
    ModelPath,
    PagePath,
    Shapes,
    parse_shapes,
    require_folder_of,
    with_compile_options,
)
from mlx_kiln.compiler.plan import plan_rows
from mlx_kiln.compiler.ports import layer_of
from mlx_kiln.ir.tracing import submit
from mlx_kiln.model.benchmark import benchmark
from mlx_kiln.model.rivals import COMPILED, OURS, PLAIN
from mlx_kiln.report.comparison import under_mx_compile
from mlx_kiln.report.inspection import Inspection
from mlx_kiln.report.page import Timing, write_page
from mlx_kiln.report.plan import Plan
from mlx_kiln.report.text import label, plain_table
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.inputs import as_arrays
from mlx_kiln.runtime.stepping import Stepped, race, step_through


@with_compile_options
@with_media_options
def bench(
    path: ModelPath,
    options: dict[str, Any],
    media: MediaOptions,
    files: InputFiles = None,
    shapes: Shapes = None,
    page: PagePath = None,
) -> None:
    """Time a model against MLX's own ops under mx.compile, whole and step by step."""
    require_folder_of(page)
    runner = compiled_file(path, **options)
    types = runner.input_types()
    history = runner.setup.keep_history()
    converter = Converter(media, types, runner.output_names)
    given = gather_inputs(files, parse_shapes(shapes, types), types, converter)
    inputs = dict(zip(types, as_arrays(given, types), strict=True))
    measured = benchmark(runner, (), inputs)  # first, for its first call and its races
    rows, stages, timings, number = [], [], {}, 0
    for _, compiled, arrays in runner.stages(inputs):
        stages.append(compiled)
        planned, target = plan_rows(compiled.solution), compiled.solution.device.name
        for done in step_through(compiled.program, target, arrays):
            if done.turn:
                continue
            step, number = planned[done.step], number + 1
            if step.launches:
                times = race(done.again, *[_ported(done, target)] * bool(step.kernels))
                ours, timings[done.step] = times[0], Timing(times[0], times[-1])
                rates = (
                    f"{x / step.turns / ours / 1e9:.0f}" for x in (step.flops, step.bytes_moved)
                )
                names = [str(number), step.layer, label(step.ops), step.results[-1], step.variant]
                rows.append([*names, *_comparison(timings[done.step]), *rates])
    stock = measured.rows.get(COMPILED) or measured.rows[PLAIN]
    whole = Timing(measured.rows[OURS].seconds, stock.seconds)
    rows.append(["", "whole model", "", "", "", *_comparison(whole), "", ""])
    columns = ["#", "layer", "step", "result", "variant"]
    columns += ["ms", "stock ms", "speed-up", "GFLOP/s", "GB/s"]
    print(plain_table(columns, rows))
    print(f"\n{measured}")
    if page:
        stock_plan = under_mx_compile([x for _, x, _ in runner.on_stock().stages(inputs)])
        inspection = Inspection([runner.bound(inputs)[0].graph], stages, history, Plan.of(stages))
        write_page(page, path.name, inspection, timings, whole, stock_plan)


def _ported(done: Stepped, target: str) -> Callable[[], object]:
    """Return a call that does the same step in `mlx.nn`'s layers, under `mx.compile`."""
    layer = layer_of(done.step.node)
    function = mx.compile(lambda *operands: layer(*operands))

    def call() -> object:
        with targets.running_on(target):
            submit([results := function(*done.operands)])
        return results

    return call


def _comparison(timing: Timing) -> list[str]:
    ours, stock = timing.seconds, timing.stock_seconds
    return [f"{1000 * ours:.3f}", f"{1000 * stock:.3f}", f"{stock / ours:.2f}x"]
