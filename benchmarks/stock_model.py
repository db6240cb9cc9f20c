"""The work of a model on stock MLX: as `mlx.nn` runs it under `mx.compile`, on an Apple GPU.

That is each op in turn, by MLX's own routes, with each chain of elementwise ops as one kernel.
"""

import math
from dataclasses import replace

import mlx_kiln as kiln
from mlx_kiln.codegen.chains import compiled_chains
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.ir import Graph, Kind, kind_of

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
NN_PASSES = {"group_norm": 3, "l2_norm": 2}
NN_PASSES |= dict.fromkeys(("layer_norm", "rms_norm", "upsample", "reduce", "pool"), 1)
"""Over memory. A GroupNorm is a copy, a layer norm and a copy back; its affine joins the SiLU."""


def as_written(source, *arguments, **options):
    """The one stage of a model's plan, with no op rewritten."""
    runner = kiln.compile(source, "metal", **AS_WRITTEN, **options)._runner
    (stage,), _ = runner.planned(runner.by_name(arguments, {}) if arguments else {})
    return stage


def stock_work(stage, device):
    def works(call):
        if kind_of(call) is Kind.ELEMENTWISE:
            return []
        if call.op in NN_PASSES:
            share = device.shares.slow_pass if call.op == "group_norm" else 1
            return [Work(traffic(call), utilisation=share)] * NN_PASSES[call.op]
        if call.op == "conv" and call.rank > 2:  # as it is, even where that is inexact
            return device.conv_general_work(call)
        if call.op == "attention":  # with no care for rows that are wholly masked
            call = replace(call, attrs={**call.attrs, "masked_rows": "none"})
        return work_of(call, device)

    copies = [work for step in stage.solution.memory.steps for work in step.copies]
    ops = [work for call in stage.program.calls for work in works(call)]
    calls = Graph(stage.program.inputs, stage.program.outputs)
    chains = [work for works in compiled_chains(calls).values() for work in works]
    return [*ops, *copies, *chains]
