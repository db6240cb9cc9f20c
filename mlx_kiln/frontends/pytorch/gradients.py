"""PyTorch's own gradients through a compiled graph, compiled too."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import fx
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from mlx_kiln.frontends.pytorch.examples import example_of, examples_of, version_of
from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.joint import Flags, Joint, Recorded, has_saving_hooks
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.frontends.pytorch.replays import (
    Change,
    Conditions,
    aliases,
    is_tracked,
    pulled_back,
    replayed,
    uncompiled,
)
from mlx_kiln.frontends.pytorch.snapshots import are_unchanged, as_they_are
from mlx_kiln.frontends.pytorch.tensors import has_type, storage_of
from mlx_kiln.frontends.pytorch.writes import saved_results
from mlx_kiln.frontends.pytorch.written_arguments import store

# A GPU's backward passes run on a thread that PyTorch would end after Python has, and MLX crashes
# as it then frees that thread's objects. With this setting, PyTorch leaves the thread alone.
atexit.register(os.environ.setdefault, "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0")


def needs_gradient(graph: fx.Graph) -> bool:
    """Whether autograd recorded a result of a graph that Dynamo traced, or a write to an input."""
    written = filter(version_of, examples_of(graph.find_nodes(op="placeholder")))
    ends = (*map(example_of, results_of(graph)), *written)
    return any(getattr(x, "grad_fn", None) is not None for x in ends)


def with_gradients_on(module: fx.GraphModule, make: Callable[[], Function]) -> Function:
    """Return what `make` makes of a module, which may start or end with gradients off.

    An autograd function can do neither, so the module is changed to turn them off for itself.
    """
    graph, switch = module.graph, torch._C._set_grad_enabled
    if not torch.is_grad_enabled():
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            graph.call_function(switch, (False,))
        module.recompile()
    modes = [True, *(x.args[0] for x in graph.find_nodes(op="call_function", target=switch))]
    with torch.enable_grad():
        function = make()

    def call(*arguments: Any) -> Any:
        with torch.enable_grad():
            results = function(*arguments)
        switch(bool(modes[-1]))
        return results

    return call


def differentiable(
    forward: Function,
    module: fx.GraphModule,
    joint_for: Callable[[Sequence[Any], Flags, Flags], Joint | None],
    written: Mapping[int, bool],
    drawing: Collection[torch.device],
) -> Function:
    """`forward`, with the gradient of `module`, whose only effect is `drawing` on some devices.

    Its last results are not returned, but stored in the `written` arguments.

    `joint_for` takes the arguments, which of them need a gradient, and which results are read.
    A call keeps only its arguments, so one outside `torch.no_grad()` costs no more than one
    inside. But after a backward pass, the next call keeps what another such pass would read.
    One that draws always does, and its `forward` has AOTAutograd's gradient.
    """
    tracked = tuple(is_tracked(example_of(x)) for x in results_of(module.graph))
    returned = len(tracked) - len(written)
    recorded = Recorded(forward, tracked) if drawing else None
    saved_again, in_eager = saved_results(module.graph), cache(partial(uncompiled, module))
    joints: dict[tuple[Flags, Flags], Joint | None] = {}
    expected: list[Joint] = []

    def joint_at(context: Any, given: Sequence[Any], wanted: Flags, read: Flags) -> Joint | None:
        if (wanted, read) not in joints:
            needs = zip(given, context.needs_input_grad, strict=True)  # as they were at the call
            arguments = [x if x is None else x.detach().requires_grad_(y) for x, y in needs]
            with context.conditions.casting():
                joints[wanted, read] = joint_for(arguments, wanted, read)
        return joints[wanted, read]

    class CompiledGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *given: Any) -> tuple[Any, ...]:
            context.set_materialize_grads(False)
            arguments = [x.clone() if i in written else x for i, x in enumerate(given)]
            context.conditions, is_hooked = Conditions(drawing), has_saving_hooks()
            is_expected = bool(expected) and expected[0].has_forward and not is_hooked
            joint = expected[0] if is_expected else recorded
            results, kept = joint.forward(arguments) if joint else (forward(*arguments), None)
            store(given, written, results[returned:])
            # Detached, since autograd would forbid a later write to a view.
            outputs = [x.detach() if torch.is_tensor(x) else x for x in results[:returned]]
            values: list[Any] = [x if torch.is_tensor(x) else None for x in arguments]
            values += [x.detach() if i in saved_again else None for i, x in enumerate(outputs)]
            exposed = [i for i, x in enumerate(values) if has_type(x) and i not in written]
            before = as_they_are([values[i] for i in exposed])
            for position, copy in zip(exposed, before, strict=True):
                if values[position].is_inference():  # which autograd refuses to save
                    values[position] = copy
            context.storages = {i: storage_of(values[i]) for i in exposed}
            context.versions = {} if is_hooked else {i: values[i]._version for i in exposed}
            # Autograd would refuse a write to any tensor that it saves, needed or not.
            context.held = () if is_hooked else values
            context.save_for_backward(*values[len(context.held) :], *before)
            # MLX may share a weight's memory, which is the clone's alone after a write.
            context.kept = {joint: (kept, before)} if kept else {}
            untracked = (x for x, flag in zip(outputs, tracked, strict=False) if not flag)
            context.mark_non_differentiable(*filter(torch.is_tensor, untracked))
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
            saved, kept, context.kept = (*context.held, *context.saved_tensors), context.kept, {}
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                context.held = ()
            count = len(context.needs_input_grad)
            arguments = saved[:count]
            pairs = zip_longest(cotangents, tracked)
            read = tuple(is_float and x is not None for x, is_float in pairs)
            wanted = _wanted(context, arguments)
            if not (any(read) and any(wanted)):
                return (None,) * len(arguments)
            in_pytorch = partial(replayed, in_eager, context.conditions, read)
            operands = (*arguments, *compress(cotangents, read))
            if changes := _changes(context, saved, saved[count + returned :]):
                return in_pytorch(operands, torch.is_grad_enabled(), changes)
            if any(map(_is_batched, compress(cotangents, read))):
                return in_pytorch(operands, torch.is_grad_enabled())
            is_recorded = recorded in kept and read == tracked
            joint = recorded if is_recorded else joint_at(context, arguments, wanted, read)
            if not joint:
                return in_pytorch(operands, torch.is_grad_enabled())
            expected[:] = [joint]
            between = kept[joint][0] if joint in kept else None

            def compiled() -> tuple[Any, ...]:
                with nullcontext() if is_recorded else context.conditions.drawing():
                    return joint.backward(arguments, operands[count:], between)

            if not torch.is_grad_enabled():
                return compiled()
            apply: Function = _Gradients.apply
            return tuple(apply(compiled, in_pytorch, *operands))

    function: Function = CompiledGraph.apply
    return function


class _Gradients(torch.autograd.Function):
    """A compiled backward pass. If that is differentiated in its turn, PyTorch does it."""

    @staticmethod
    def forward(context: Any, compiled: Function, in_pytorch: Function, *operands: Any) -> Any:
        context.set_materialize_grads(False)
        context.save_for_backward(*operands)
        context.in_pytorch = in_pytorch
        return tuple(x if x is None else x.detach() for x in compiled())

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        with torch.enable_grad():
            operands = aliases(context.saved_tensors)
            gradients = context.in_pytorch(operands, True)
        return None, None, *pulled_back(gradients, operands, cotangents, torch.is_grad_enabled())


def _changes(context: Any, now: Sequence[Any], before: Sequence[Any]) -> dict[int, Change]:
    """By position among the arguments and then the results."""
    counted = {i for i, version in context.versions.items() if now[i]._version != version}
    if not counted and are_unchanged([now[i] for i in context.storages], before):
        return {}
    return {
        i: Change(old, now[i], storage_of(now[i]) == storage, i in counted)
        for (i, storage), old in zip(context.storages.items(), before, strict=True)
        if i in counted or not are_unchanged([now[i]], [old])
    }


def _wanted(context: Any, arguments: Sequence[Any]) -> Flags:
    """Which gradients this backward pass will use. `autograd.grad` may ask for only a few."""

    def is_used(node: Any) -> bool:
        try:
            return node is not None and bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # as it is for a leaf that `autograd.grad` was given
            return True

    nodes = (node for node, _ in context.next_functions)
    return tuple(x is not None and is_used(next(nodes)) for x in arguments)


def _is_batched(cotangent: Any) -> bool:
    """Whether it stands for several, as in a vectorised Jacobian. A plan cannot read those."""
    return is_batchedtensor(cotangent) or is_legacy_batchedtensor(cotangent)
