"""The work of a model on stock MLX: as `mlx.nn` runs it under `mx.compile`, on an Apple GPU.

That is each op in turn, by MLX's own routes, with each chain of elementwise ops as one kernel.
"""

import math
from dataclasses import replace

import mlx_kiln as kiln
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.report.comparison import ported_work

_SPLITTING = (
    "memory.slab_bytes",
    "memory.working_set_bytes",
    "memory.buffer_bytes",
    "launch.flops",
)
AS_WRITTEN = {
    "kernels": "stock",
    "disable": (
        "select_conv",
        "select_attention",
        "merge_products",
        "raise_frames",
        "separate_caches",
    ),
    "thresholds": dict.fromkeys(_SPLITTING, math.inf),
}


def as_written(source, *arguments, **options):
    """The one stage of a model's plan, with no op rewritten."""
    runner = kiln.compile(source, "metal", **AS_WRITTEN, **options)._runner
    (stage,), _ = runner.planned(runner.by_name(arguments, {}) if arguments else {})
    return stage


def stock_work(stage, device):
    ported = ported_work(stage.program, device)

    def works(call):
        if call in ported:
            return ported[call]
        if call.op == "conv" and call.rank > 2:  # as it is, even where that is inexact
            return device.conv_general_work(call)
        if call.op == "attention":  # with no care for rows that are wholly masked
            call = replace(call, attrs={**call.attrs, "masked_rows": "none"})
        return work_of(call, device)

    copies = [work for step in stage.solution.memory.steps for work in step.copies]
    ops = [work for call in stage.program.calls for work in works(call)]
    return [*ops, *copies]
