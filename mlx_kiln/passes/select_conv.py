"""Chooses between MLX's convolution and the generated one, and folds upsampling into either."""

from __future__ import annotations

import math
from dataclasses import replace

from mlx_kiln.ir import Builder, Choice, DType, Kind, Node, Settings, kind_of
from mlx_kiln.ir.ops.linear import multiplies, reaches_winograd, winograd_sizes
from mlx_kiln.ir.ops.movement import copies_behind
from mlx_kiln.ir.table import LEAVES
from mlx_kiln.passes.patterns import ANY, Op
from mlx_kiln.passes.phases import Phases, by_phases
from mlx_kiln.passes.rewriter import Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.simplify import TIDYING
from mlx_kiln.passes.torch_ops import ORDERED_CONV, exact_choice
from mlx_kiln.passes.verdicts import TIMED, signature

IMPLICIT_GEMM = "implicit_gemm"
DIRECT = "direct"
_WIDE_INPUT = 32


def is_implicit_gemm(conv: Node) -> bool:
    return conv.choice is not None and conv.choice.variant == IMPLICIT_GEMM


def is_generated(conv: Node) -> bool:
    return conv.choice is not None and conv.choice.variant in (IMPLICIT_GEMM, DIRECT, ORDERED_CONV)


def generated_variant(conv: Node) -> str:
    return DIRECT if conv.attrs["groups"] > 1 else IMPLICIT_GEMM


def _without_kernel(conv: Node, settings: Settings) -> str | None:
    if settings.kernels == "stock":
        return 'kernels="stock"'
    if conv.attrs["groups"] > 1 and conv.inputs[1].op not in LEAVES:
        return "no kernel is generated for a grouped convolution whose weights are computed"
    if conv.dtype is DType.f64 or not all(x.size for x in conv.inputs):
        return "no kernel is generated for float64 or for empty tensors"
    return None


def _too_slow_on_cuda(conv: Node, settings: Settings) -> bool:
    x, machine = conv.inputs[0], settings.machine
    has_tile = machine.hopper and x.dtype.is_half and x.shape[-1] % 8 == 0
    return machine.stock_conv == "cudnn" and not has_tile


def _choose(conv: Node, settings: Settings, original: Node) -> Choice:
    """`original` is the convolution as the model has it, of which `conv` may be another form."""
    x = conv.inputs[0]
    if reason := _without_kernel(conv, settings):
        return Choice("stock", reason)
    if settings.kernels == "generated":
        return Choice(generated_variant(conv), 'kernels="generated"')
    if x.op == "gather_rows":
        return Choice(IMPLICIT_GEMM, "its gather is the neighbour map, so the taps are not stored")
    if verdict := settings.verdicts.get(signature(original)):
        is_winograd = verdict == "stock" and reaches_winograd(conv, settings)
        return Choice("winograd" if is_winograd else verdict, TIMED)
    if conv.attrs["groups"] > 1:
        return _choose_for_groups(conv, settings)
    if settings.machine.stock_conv == "cudnn":
        return _choose_against_cudnn(conv, settings)
    if {"upsample", "take"} & {*copies_behind(x)}:
        return Choice(
            IMPLICIT_GEMM, "its gather reads the small image, so the large one is not stored"
        )
    if x.rank == 2 and x.dtype is conv.dtype:
        return Choice("stock", "MLX's matrix product is at least as fast")
    sizes = winograd_sizes(conv, settings)
    if reaches_winograd(conv, settings):
        reached = ", ".join(f"{size} >= {settings.cite(name)}" for name, size in sizes.items())
        return Choice("winograd", f"MLX needs a fifth of the multiplies: {reached}")
    missed = (f"{n} < {settings.cite(x)}" for x, n in sizes.items() if n < settings.threshold(x))
    why = ", ".join(missed) or "this is no plain 3x3 layer with channels in 32s"
    return Choice(IMPLICIT_GEMM, f"it takes an epilogue, and MLX's Winograd does not apply: {why}")


def _choose_for_groups(conv: Node, settings: Settings) -> Choice:
    if conv.rank < 5:
        return Choice("stock", "MLX has grouped kernels of its own, below three dimensions")
    inputs, limit = conv.inputs[1].shape[-1], settings.cite("conv.direct_channels")
    if inputs <= settings.threshold("conv.direct_channels"):
        return Choice(DIRECT, f"{inputs} channels a group <= {limit}: MLX would run each apart")
    return Choice("stock", f"{inputs} channels a group > {limit}: each fills a matrix tile")


def _choose_against_cudnn(conv: Node, settings: Settings) -> Choice:
    x, weight = conv.inputs
    if _too_slow_on_cuda(conv, settings):
        return Choice("stock", "the tensor-core tile needs Hopper, and half channels in eights")
    if x.dtype is not conv.dtype:
        return Choice(IMPLICIT_GEMM, "MLX has no half convolution with float32 results")
    if copies := copies_behind(x):
        return Choice(IMPLICIT_GEMM, f"its gather does the {copies[-1]}, which is then not stored")
    depth, limit = math.prod(weight.shape[1:]), settings.cite("conv.generated_depth")
    if depth <= settings.threshold("conv.generated_depth"):
        return Choice(IMPLICIT_GEMM, f"{depth} products a result <= {limit}: the epilogue pays")
    deep = f"{depth} products a result > {limit}"
    # A view may be unfit for tensor cores, and a new number of rows must need no new kernel.
    if kind_of(x) is Kind.INDEX_MAP or not weight.is_constant or x.rank < 4:
        return Choice("stock", f"{deep}: cuDNN's rate pays")
    # Too few results to occupy the device take as long as enough would.
    flops = 2 * depth * max(conv.size, settings.threshold("conv.wave_results"))
    few = settings.cite("conv.generated_flops")
    if flops <= settings.threshold("conv.generated_flops"):
        return Choice(IMPLICIT_GEMM, f"{flops} operations <= {few}: calling cuDNN costs more")
    return Choice("stock", f"{deep} and {flops} operations > {few}: cuDNN's rate pays")


def _chosen(build: Builder, conv: Node, choice: Choice) -> Node:
    if choice.variant not in (IMPLICIT_GEMM, DIRECT):
        # Widening the operands here lets the cast join the kernel before, and fold into weights.
        with build.standing_for(()):
            x, weight = (build.cast(operand, conv.dtype) for operand in conv.inputs)
        conv = replace(conv, inputs=(x, weight))
    return build.add(replace(conv, choice=choice))


def _in_phases(build: Rewriter, node: Node, phases: Phases, choice: Choice, how: str) -> Node:
    choice = replace(choice, reason=f"{how}; {choice.reason}")
    small = _chosen(build, replace(phases.conv, sources=build.sources), choice)
    with build.standing_for(()):
        return build.interleave(small, phases.shifts, node.shape[1:-1], node.attrs["groups"])


@rule(Op("conv", Op("upsample", name="upsample"), Op("constant")))
def convolve_by_phases(build: Rewriter, node: Node, upsample: Node) -> Node | Declined | None:
    factors, settings = upsample.attrs["factors"], build.settings
    if node.choice or not node.size or not upsample.size or node.dtype is DType.f64:
        return None
    if factors[0] > 1 or factors[-1] > 1:
        return Declined("only a spatial upsample has phases")
    build.absorb(upsample)
    phases = by_phases(Builder(), node, aligned=True)
    if _choose(phases.conv, settings, node).variant != "winograd":
        phases = by_phases(Builder(), node)
    choice = _choose(phases.conv, settings, node)
    if choice.variant == DIRECT:
        return Declined("phases would take a pass to weave, so the gather does the upsampling")
    if choice.variant == IMPLICIT_GEMM and multiplies(phases.conv) >= multiplies(node):
        return Declined("phases would save no multiplies, so the gather does the upsampling")
    return _in_phases(build, node, phases, choice, "by phases on the small image")


@rule(Op("conv", ANY, Op("constant")))
def convolve_by_blocks(build: Rewriter, node: Node) -> Node | None:
    """With few output channels the gather is the whole cost, and a block's windows overlap."""
    (x, weight), settings = node.inputs, build.settings
    is_thin = (
        node.shape[-1] <= settings.threshold("conv.few_outputs") and x.shape[-1] >= _WIDE_INPUT
    )
    is_dense = {*node.attrs["strides"], *node.attrs["dilations"], node.attrs["groups"]} == {1}
    overlaps = max(weight.shape[1:-1], default=1) > 1 and x.op != "upsample"
    if node.choice or not (is_thin and is_dense and overlaps) or _without_kernel(node, settings):
        return None
    if settings.verdicts.get(signature(node)) == "stock" or _too_slow_on_cuda(node, settings):
        return None
    few = f"{node.shape[-1]} output channels <= {settings.cite('conv.few_outputs')}"
    choice = Choice(IMPLICIT_GEMM, f"{few} would not fill a tile")
    return _in_phases(build, node, by_phases(Builder(), node, block=2), choice, "by blocks")


@rule(Op(("conv", "group_norm")))
def keep_torchs_order(build: Rewriter, node: Node) -> Node | Declined | None:
    """Chosen before the rules that reorder sums can fire, and before a norm can be split."""
    if node.choice or not build.settings.is_exact:
        return None
    if choice := exact_choice(node, build.settings):
        return build.add(replace(node, choice=choice))
    return choose_convolution.replacement(build, node) if node.op == "conv" else None


@rule(Op("conv"))
def choose_convolution(build: Rewriter, node: Node) -> Node | None:
    return None if node.choice else _chosen(build, node, _choose(node, build.settings, node))


select_conv = rewriting(
    *TIDYING, keep_torchs_order, convolve_by_phases, convolve_by_blocks, choose_convolution
)
