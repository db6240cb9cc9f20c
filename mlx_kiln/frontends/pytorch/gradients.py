"""PyTorch's own gradients through a compiled graph, compiled too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import fx
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.joint import Flags, Joint
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.frontends.pytorch.snapshots import are_unchanged, as_they_are
from mlx_kiln.frontends.pytorch.tensors import has_type, storage_of


def needs_gradient(graph: fx.Graph) -> bool:
    """Whether autograd recorded any op of a graph that Dynamo traced."""
    values = (x.meta.get("example_value") for x in graph.nodes if x.op != "placeholder")
    return any(getattr(x, "grad_fn", None) is not None for x in tree_leaves(list(values)))


def ends_without_gradient(graph: fx.Graph) -> bool:
    """Whether it turns gradients off for the code after it, as an autograd function cannot."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches) and not switches[-1].args[0]


def uncompiled(module: fx.GraphModule) -> Function:
    """Return what runs one of Dynamo's graphs in PyTorch, with the original code's gradient."""
    return _with_real_checkpoints(module).forward


def _with_real_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's mark for a checkpoint does not restore the generator when it computes again."""
    twin = fx.GraphModule(module, deepcopy(module.graph))
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, _with_real_checkpoints(child))
    for node in twin.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
    twin.recompile()
    return twin


def differentiable(
    forward: Function,
    module: fx.GraphModule,
    joint_for: Callable[[Sequence[Any], Flags, Flags], Joint | None],
    written: Sequence[int],
) -> Function:
    """`forward`, with the gradient of `module`, which has no effects.

    Its last results are not returned, but stored in the arguments at the positions `written`.

    `joint_for` takes the arguments, which of them need a gradient, and which results are read.
    A call keeps only its arguments, so one outside `torch.no_grad()` costs no more than one
    inside. But after a backward pass, the next call keeps what another such pass would read.
    """
    examples = (getattr(x, "meta", {}).get("example_value") for x in results_of(module.graph))
    is_tracked = list(map(_is_tracked, examples))
    returned = len(is_tracked) - len(written)
    joints: dict[tuple[Flags, Flags], Joint | None] = {}
    expected: list[Joint] = []

    class CompiledGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *given: Any) -> tuple[Any, ...]:
            context.set_materialize_grads(False)
            arguments = [x.clone() if i in written else x for i, x in enumerate(given)]
            joint = expected[0] if expected and expected[0].has_forward else None
            results, kept = joint.forward(arguments) if joint else (forward(*arguments), None)
            if written:
                torch._foreach_copy_([given[i] for i in written], results[returned:])
            exposed = [i for i, x in enumerate(arguments) if has_type(x) and i not in written]
            before = as_they_are([arguments[i] for i in exposed])
            context.storages = {i: storage_of(arguments[i]) for i in exposed}
            for position, copy in zip(exposed, before, strict=True):
                if arguments[position].is_inference():  # which autograd refuses to save
                    arguments[position] = copy
            tensors = (x if torch.is_tensor(x) else None for x in arguments)
            context.save_for_backward(*tensors, *before)
            context.autocasts = _autocasts()
            # MLX may share a weight's memory, which is the clone's alone after a write.
            context.kept = {joint: (kept, before)} if joint else {}
            # Detached, since autograd would forbid a later write to a view.
            outputs = [x.detach() if torch.is_tensor(x) else x for x in results[:returned]]
            untracked = (x for x, tracked in zip(outputs, is_tracked, strict=False) if not tracked)
            context.mark_non_differentiable(*filter(torch.is_tensor, untracked))
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
            saved, kept, context.kept = context.saved_tensors, context.kept, {}
            count = len(context.needs_input_grad)
            arguments, before = saved[:count], saved[count:]
            pairs = zip_longest(cotangents, is_tracked)
            read = tuple(is_float and x is not None for x, is_float in pairs)
            wanted = _wanted(context, arguments)
            if not (any(read) and any(wanted)):
                return (None,) * len(arguments)
            in_pytorch = partial(_in_pytorch, module, context.autocasts, read)
            operands = (*arguments, *compress(cotangents, read))
            if not are_unchanged([arguments[i] for i in context.storages], before):
                earlier = list(zip(context.storages.items(), before, strict=True))
                return in_pytorch(operands, torch.is_grad_enabled(), earlier)
            if any(map(_is_batched, compress(cotangents, read))):
                return in_pytorch(operands, torch.is_grad_enabled())
            if (wanted, read) not in joints:
                with _under(context.autocasts):
                    joints[wanted, read] = joint_for(arguments, wanted, read)
            if not (joint := joints[wanted, read]):
                return in_pytorch(operands, torch.is_grad_enabled())
            expected[:] = [joint]
            values = kept[joint][0] if joint in kept else None
            compiled = partial(joint.backward, arguments, operands[count:], values)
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
            operands = _aliases(context.saved_tensors)
            gradients = context.in_pytorch(operands, True)
        return None, None, *pulled_back(gradients, operands, cotangents, torch.is_grad_enabled())


def _in_pytorch(
    module: fx.GraphModule,
    autocasts: Any,
    read: Flags,
    operands: Sequence[Any],
    keeps_graph: bool,
    earlier: Sequence[tuple[tuple[int, int], torch.Tensor]] = (),
) -> tuple[Any, ...]:
    """Return the arguments' gradients. The cotangents that are `read` follow the arguments.

    If one has been changed through `.data`, `earlier` has each tensor's position, and its storage
    and values at the call. The change is made again between the passes, where PyTorch met it.
    """
    count = len(operands) - sum(read)
    with torch.enable_grad(), _under(autocasts):
        inputs = _aliases(operands[:count])
        for (place, _), old in earlier:
            inputs[place] = inputs[place].clone()
            inputs[place].data.copy_(old)
        outputs = list(compress(module.forward(*inputs), read))
    for (place, storage), _ in earlier:
        if storage_of(operands[place]) == storage:
            inputs[place].data.copy_(operands[place].data)
        else:
            inputs[place].data = operands[place].data
    return pulled_back(outputs, inputs, operands[count:], keeps_graph)


def _aliases(values: Sequence[Any]) -> list[Any]:
    """So that an input which was computed from another is not counted twice."""
    return [x.view_as(x) if _is_tracked(x) else x for x in values]


def _wanted(context: Any, arguments: Sequence[Any]) -> Flags:
    """Which gradients this backward pass will use. `autograd.grad` may ask for only a few."""

    def is_used(node: Any) -> bool:
        try:
            return node is not None and bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # as it is for a leaf that `autograd.grad` was given
            return True

    nodes = (node for node, _ in context.next_functions)
    return tuple(x is not None and is_used(next(nodes)) for x in arguments)


@contextmanager
def _under(autocasts: Sequence[tuple[str, torch.dtype, bool]]) -> Iterator[None]:
    with ExitStack() as modes:
        for setting in autocasts:
            modes.enter_context(torch.autocast(*setting))
        yield


def _is_tracked(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _is_batched(cotangent: Any) -> bool:
    """Whether it stands for several, as in a vectorised Jacobian. A plan cannot read those."""
    return is_batchedtensor(cotangent) or is_legacy_batchedtensor(cotangent)


def _autocasts() -> list[tuple[str, torch.dtype, bool]]:
    devices = ("cpu", "cuda", "mps")
    enabled = filter(torch.is_autocast_enabled, devices)
    return [(x, torch.get_autocast_dtype(x), True) for x in enabled]


def pulled_back(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], keeps_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """Each input's gradient, or None. An output whose cotangent is None contributes nothing."""
    every_pair = zip(outputs, cotangents, strict=True)
    pairs = [(y, g) for y, g in every_pair if g is not None and _is_tracked(y)]
    wanted = list(filter(_is_tracked, inputs))
    if not (pairs and wanted):
        return (None,) * len(inputs)
    ends, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(ends, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
    by_input = dict(zip(map(id, wanted), found, strict=True))
    return tuple(by_input.get(id(x)) for x in inputs)
