"""The `torch.compile` back end. It specialises Dynamo's graph for each set of sizes, when called.

Dynamo guards the Python state, replays side effects, and breaks the graph where it must.
"""

from __future__ import annotations

import re
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch._dynamo import config
from torch._dynamo.exc import TorchRuntimeError
from torch._guards import CompileContext
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from mlx_kiln.errors import FallbackWarning, InputError, UnsupportedError
from mlx_kiln.frontends.pytorch.amendments import leaving_long_fills
from mlx_kiln.frontends.pytorch.gradients import (
    differentiable,
    needs_gradient,
    with_gradients_on,
)
from mlx_kiln.frontends.pytorch.guards import guard_methods_and_hooks
from mlx_kiln.frontends.pytorch.joint import Flags, Joint, joint_of
from mlx_kiln.frontends.pytorch.loans import discounting_references
from mlx_kiln.frontends.pytorch.lowering import Function, first_line, lowered
from mlx_kiln.frontends.pytorch.partition import Partition, drawing_devices, is_pure
from mlx_kiln.frontends.pytorch.pieces import in_pieces
from mlx_kiln.frontends.pytorch.replays import uncompiled
from mlx_kiln.frontends.pytorch.scalars import Scalars
from mlx_kiln.frontends.pytorch.segments import Planner
from mlx_kiln.frontends.pytorch.tensors import storage_of
from mlx_kiln.frontends.pytorch.writes import counting_like_pytorch, writes_what_its_gradient_reads
from mlx_kiln.frontends.pytorch.written_arguments import returning_writes, written_arguments

_KEPT_SIZES = 64
_STEP = re.compile(r"_(?:modules|parameters|buffers)_")
"""Parts a weight's path in the name that Dynamo gives its placeholder."""
_CAUSE = re.compile(r": got (\w+\(.*\))")
_serials = count()


def _settings() -> dict[str, Any]:
    """By default Dynamo gives up after 8 traces, misses a hook added later, and skips RNNs."""
    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    return {"recompile_limit": limit, "skip_nnmodule_hook_guards": False, "allow_rnn": True}


def configure_dynamo() -> None:
    """For this thread, from now on."""
    for name, value in _settings().items():
        setattr(config, name, value)


def compiled_graph(module: fx.GraphModule, planner: Planner) -> Function:
    """What Dynamo calls in place of the graph that it has just traced."""
    configure_dynamo()
    guard_methods_and_hooks()
    trace = CompileContext.current_compile_id()
    if trace and trace.frame_compile_id == config.accumulated_recompile_limit - 1:
        warnings.warn(
            f"one function has been traced {config.accumulated_recompile_limit} times, so PyTorch "
            "runs it uncompiled for any further kind of call. TORCH_LOGS=recompiles shows why",
            FallbackWarning,
            stacklevel=1,
        )
    return in_pieces(module, lambda piece: _Specialiser(piece, planner).call)


def compiled_function(function: Function, planner: Planner) -> Function:
    """`torch.compile`, with a cache that no other model fills, and that dies with it."""

    def call(*positional: Any, **named: Any) -> Any:
        return function(*positional, **named)

    code = call.__code__.replace(co_name=f"call_{next(_serials)}")
    names = {"__name__": __name__, "__builtins__": __builtins__}
    own = FunctionType(code, names, closure=call.__closure__)
    traced = torch.compile(own, backend=lambda module, _: compiled_graph(module, planner))

    def checked(*positional: Any, **named: Any) -> Any:
        try:
            with config.patch(_settings()), leaving_long_fills():
                return traced(*positional, **named)
        except TorchRuntimeError as error:  # an op refused its operands while Dynamo traced it
            found = _CAUSE.search(str(error))
            cause = found[1] if found else error
            raise InputError(f"the module refuses these arguments: {cause}") from error

    return checked


class _Specialiser:
    """Lowers one of Dynamo's graphs for each set of sizes that it is called with."""

    def __init__(self, module: fx.GraphModule, planner: Planner) -> None:
        self._module, self._planner = module, planner
        placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {i: name for i, x in enumerate(placeholders) if (name := _weight_name(x))}
        self._varying = [i for i, x in enumerate(placeholders) if not _is_parameter(x)]
        self._trains, self._scalars = needs_gradient(module.graph), Scalars(module)
        self._functions: OrderedDict[Hashable, Function] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def _uncompiled(self) -> Function:
        return uncompiled(self._module)

    def call(self, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:  # a plan would drop the tangents
            message = "PyTorch runs a graph uncompiled, under forward-mode differentiation"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return self._uncompiled(*arguments)
        with torch._C.DisableTorchFunctionSubclass():  # Dynamo has traced what a subclass adds
            arguments, numbers = self._scalars.separated(arguments)
            weights = {name: arguments[i] for i, name in self._weights.items()}
            scope = self._planner.scope_of(weights)
            key = scope, repr(numbers), _signature([arguments[i] for i in self._varying])
            with self._lock:
                function = self._functions.pop(key, None)
                if function is None:
                    module = self._scalars.fixed(numbers)
                    function = self._specialised(module, arguments, weights, scope)
                    function = counting_like_pytorch(function, module)
                self._functions[key] = function
                if len(self._functions) > _KEPT_SIZES:
                    self._functions.popitem(last=False)
            if not self._trains:
                return function(*arguments)
            with discounting_references(weights.values()):
                return function(*arguments)

    def _specialised(
        self,
        module: fx.GraphModule,
        arguments: Sequence[Any],
        weights: Mapping[str, torch.Tensor],
        scope: str,
    ) -> Function:
        names = {id(tensor): name for name, tensor in weights.items()}
        positions = {name: position for position, name in self._weights.items()}
        graphs: list[fx.Graph] = []
        written: dict[int, bool] = {}

        def compiler(forward: fx.GraphModule) -> Function:
            if not graphs and len(forward.graph.find_nodes(op="placeholder")) < len(arguments):
                raise UnsupportedError("it writes to an argument that overlaps another")
            graphs.append(forward.graph)
            return _partitioned_when_called(forward, names, scope, self._planner)

        def joint_for(
            pure: fx.GraphModule, saved: Sequence[Any], wanted: Flags, read: Flags
        ) -> Joint | None:
            frozen = {i: name for name, i in positions.items() if not (wanted[i] or i in written)}
            try:
                return joint_of(pure, saved, wanted, read, frozen, scope, self._planner)
            except Exception as error:
                message = f"PyTorch runs a backward pass uncompiled: {first_line(error)}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
                return None

        def trained() -> Function:
            if writes_what_its_gradient_reads(module, self._weights):
                raise UnsupportedError("it writes to a tensor that its backward pass may read")
            function, pure = lowered(module, arguments, compiler), module
            written.update(written_arguments(module.graph, graphs[0]))
            if written:
                pure = returning_writes(module, written)
                function = lowered(pure, arguments, compiler)
            if not is_pure(graphs[-1]):
                raise UnsupportedError("it has an effect that its backward pass would repeat")
            if drawing := drawing_devices(graphs[-1]):
                function = lowered(pure, arguments, compiler, trains=True)
            return differentiable(function, pure, partial(joint_for, pure), written, drawing)

        try:
            if self._trains:
                return with_gradients_on(module, trained)
            return lowered(module, arguments, compiler)
        except Exception as error:  # tracing may raise anything, and the graph is still right
            message = f"PyTorch runs a graph uncompiled: {first_line(error)}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return uncompiled(module)


def _partitioned_when_called(
    module: fx.GraphModule, names: Mapping[int, str], scope: str, planner: Planner
) -> Function:
    """AOTAutograd may add arguments, so only a call shows which are the weights."""
    forward: Callable[..., Any] | None = None

    def call(*arguments: Any) -> Any:
        nonlocal forward
        if forward is not None:
            return forward(*arguments)
        pairs = zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
        weights = {node: names[id(x)] for node, x in pairs if id(x) in names}
        with _disable_current_modes():  # AOTAutograd's check of a first call refuses any subclass
            forward = Partition(module, weights, scope, planner).module.forward
            return forward(*arguments)

    return call


def _is_parameter(placeholder: fx.Node) -> bool:
    return isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)


def _weight_name(placeholder: fx.Node) -> str | None:
    """Of a parameter or a buffer: its path from the module that Dynamo traced."""
    if not (_is_parameter(placeholder) or "_buffers_" in placeholder.name):
        return None
    _, *path = _STEP.split(placeholder.name.rstrip("_"))
    return ".".join(path) or placeholder.name


def _signature(arguments: Sequence[Any]) -> Hashable:
    """What AOTAutograd takes as fixed: sizes, strides, and how arguments overlap in memory."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    storages = list(map(storage_of, tensors))
    shared = len(set(storages)) < len(storages)
    overlaps = (
        (storages.index(storage), x.storage_offset())
        for x, storage in zip(tensors, storages, strict=True)
        if storages.count(storage) > 1
    )
    return tuple((x.shape, x.stride()) for x in tensors), tuple(overlaps) if shared else ()
