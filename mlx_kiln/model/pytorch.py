"""A model that is compiled from PyTorch code. Importing this imports PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import mlx.core as mx
import torch

from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.compiler.float32_names import check_names
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.pytorch import arrays
from mlx_kiln.frontends.pytorch.autoencoders import HALVES
from mlx_kiln.frontends.pytorch.proxy import Proxy
from mlx_kiln.frontends.pytorch.source import TorchSource, outputs_of
from mlx_kiln.frontends.pytorch.stand_ins import Change, scope_of
from mlx_kiln.frontends.pytorch.tensors import Orders
from mlx_kiln.frontends.tracing.calls import Traces
from mlx_kiln.frontends.tracing.forms import put_together
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.ops.gradients import is_cotangent
from mlx_kiln.ir.types import Value, merged_types
from mlx_kiln.model.base import Model
from mlx_kiln.model.gradient_plans import JointPlans
from mlx_kiln.model.pickling import packed_setup, unpacked_setup
from mlx_kiln.model.plans import Plans, Shapes, fit_together
from mlx_kiln.model.rivals import OURS, PYTORCH, Rivals
from mlx_kiln.model.runner import Adapters, Arguments, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.weights.adapters import SUFFIX, changes_by_layer


class Planner:
    """Plans and runs the graphs of PyTorch's calls. Dynamo keeps it, so it holds no module."""

    def __init__(self, setup: Setup, owner: torch.nn.Module | None = None) -> None:
        setup.is_in_parts = True
        self._setup, self._owner = setup, owner if owner is None else weakref.ref(owner)
        self.left: dict[str, str] = {}
        self.joints: dict[Plans, None] = {}
        """Those that have run since the last call began."""
        self.observer: Callable[[Plans, Arguments], None] | None = None

    def plans_for(self, graph: Graph, earlier: Plans | None) -> Plans:
        if any(map(is_cotangent, graph.inputs)):
            return JointPlans(graph, self._setup)
        return earlier.for_graph(graph) if earlier else Plans(graph, self._setup)

    def orders(self, plans: Plans) -> tuple[Orders, Orders]:
        return plans.storage_orders

    def halves(self, plans: JointPlans) -> Halves:
        self.joints[plans] = None
        return plans.halves

    def run(self, plans: Plans, inputs: Arguments) -> list[mx.array]:
        if self.observer:
            self.observer(plans, inputs)
        return plans.run(inputs)

    def scope_of(self, weights: Mapping[str, torch.Tensor]) -> str:
        """Only `keep_float32` needs whole paths. Without it, like modules share their graphs."""
        owner = self._owner() if self._owner and self._setup.options.keep_float32 else None
        return "" if owner is None else scope_of(weights, owner)


class TorchRunner(Runner):
    def __init__(self, source: TorchSource, setup: Setup, adapters: Adapters) -> None:
        super().__init__(setup, adapters)
        self.source, self.planner = source, Planner(setup, source.owner)
        self._function = source.compiled(self.planner)
        self._last_plans: list[Plans] = []

    def call(self, positional: Sequence[Any], named: Arguments, observe: Any = None) -> Any:
        source, used = self.source, list[Plans]()
        with self.lock:
            if arrays.are_placeholders((positional, named)):  # as under `mx.compile`
                call = source.call_of(self.by_name(positional, named))
                trace = source.export(call).trace()
                outputs = Plans(trace.graph, self.setup).run(call.arrays)
                return put_together(trace.results, iter(outputs))
            self.planner.joints = {}
            self.planner.observer = observe or (lambda plans, _: _add(used, plans))
            try:
                result = source.call(self._function, positional, named)
            finally:
                self.planner.observer = None
            self._note(used)
        return result

    def _note(self, used: list[Plans]) -> None:
        if used and not self._last_plans and (wanted := self.setup.options.keep_float32):
            check_names((x.graph for x in used), wanted, dict(self.source.owner.named_modules()))
        self._last_plans = used or self._last_plans

    def run(self, inputs: Arguments) -> dict[str, mx.array]:
        return _as_arrays(self.call((), inputs))

    def rivals(self, positional: Sequence[Any], named: Arguments) -> Rivals:
        @torch.no_grad()
        def results(function: Callable[[], Any]) -> list[mx.array]:
            return list(_as_arrays(function()).values())

        own = partial(self.source.original, *positional, **named)
        rivals: Rivals = {OURS: partial(results, partial(self.call, positional, named))}
        if self.adapters or self.source.stand_ins.assigned:
            return rivals | {PYTORCH: "the module lacks this model's adapters and updates"}
        return rivals | {PYTORCH: partial(results, own)}

    def by_name(self, positional: Sequence[Any], named: Arguments) -> dict[str, Any]:
        return self.source.parameters.by_name(positional, named)

    def are_arguments(self, given: Mapping[Any, Any]) -> bool:
        return self.source.parameters.are_in(given, self.input_types())

    def segments(self, given: Arguments) -> list[tuple[Plans, Shapes]]:
        with self.lock:
            if given or not self._last_plans:
                used = self.source.export(self.source.with_shapes(given)).plans(self.planner)
                if not used:
                    raise UnsupportedError(f"no op of this call is compiled: {self.planner.left}")
                fit_together(used)
                self._note(used)
            last = self._last_plans if given else self.planner.joints or self._last_plans
            return [(plans, {}) for plans in last]

    def left(self) -> tuple[str, ...]:
        return tuple(f"PyTorch runs {op}: {why}." for op, why in self.planner.left.items())

    def needing_float32(self, sample: Arguments) -> dict[str, str]:
        reasons: dict[str, str] = {}
        self.call((), sample, lambda plans, inputs: reasons.update(plans.needing_float32(inputs)))
        return reasons

    def input_types(self) -> Mapping[str, TensorType]:
        return merged_types([each.inputs for each in self.source.records.values()])

    def output_types(self) -> Mapping[str, TensorType | None]:
        return merged_types([each.outputs for each in self.source.records.values()])

    def weight_types(self) -> dict[str, TensorType]:
        return self.source.weight_types()

    def assign(self, values: Mapping[str, Value]) -> None:
        self.source.stand_ins.assign({name: arrays.exact_tensor(x) for name, x in values.items()})

    def adapt(self, adapters: Adapters) -> None:
        changes = {
            path + SUFFIX: [Change(factors.down, factors.up, scale) for factors, scale in own]
            for path, own in changes_by_layer(adapters.values()).items()
        }
        self.source.stand_ins.adapt(changes)
        self.adapters = adapters

    def saved(self) -> Traces:
        with self.lock:
            if not (calls := [each.call for each in self.source.records.values()]):
                raise self.source.untraced("call the model, or `plan` it, first")
            traces = (self.source.export(call).trace() for call in calls)
            distinct = {(str(x.arguments), *x.input_types.values()): x for x in traces}
            return Traces(self.source.parameters, tuple(distinct.values()))

    def with_setup(self, setup: Setup) -> Runner:
        runner = _restored(
            self.source.original, self.source.parameters.static, setup, *self._changes()
        )
        runner.source.records.update(self.source.records)
        return runner

    def _changes(self) -> tuple[Mapping[str, torch.Tensor], Adapters]:
        return self.source.stand_ins.assigned, self.adapters

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        return _unpickled, (
            source.original,
            source.parameters.static,
            packed_setup(self.setup),
            *self._changes(),
        )

    @property
    def name(self) -> str:
        original = self.source.original
        return str(getattr(original, "__qualname__", type(original).__name__))

    def description(self) -> str:
        traced = super().description() if self.source.records else "not traced yet"
        return f"of {self.name} {traced}"


class TorchModel(Model):
    """A compiled method."""

    _runner: TorchRunner

    @property
    def original(self) -> Any:
        return self._runner.source.original

    @property
    def left_to_pytorch(self) -> dict[str, str]:
        """The ATen ops of the calls and plans so far that PyTorch runs, each with the reason."""
        return dict(self._runner.planner.left)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *positional: Any, **named: Any) -> Any:
        if torch.compiler.is_exporting():  # as part of a larger graph
            with self._runner.source.stand_ins.in_place():
                return self.original(*positional, **named)
        return Model.__call__(self, *positional, **named)

    __call__ = forward


class TorchModule(TorchModel, Proxy):
    """A compiled module, which is a `torch.nn.Module` too."""

    __call__ = Proxy.__call__

    def __init__(self, runner: TorchRunner) -> None:
        Proxy.__init__(self, runner.source.original)
        vars(self)["_runner"] = runner

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name not in HALVES or not isinstance(value, MethodType):
            return value
        runner = self._runner
        method = TorchRunner(TorchSource(value, (), runner.source.stand_ins), runner.setup, {})
        method.lock, method.planner.left = runner.lock, runner.planner.left
        return vars(self).setdefault(name, TorchModel(method))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self._runner,)


def _add(used: list[Plans], plans: Plans) -> None:
    """Note a segment of a call, which is about to run."""
    if plans not in used:
        fit_together((*used, plans))
    used.append(plans)


def _as_arrays(result: Any) -> dict[str, mx.array]:
    outputs = outputs_of(result).items()
    return {k: arrays.as_array(x) if torch.is_tensor(x) else mx.asarray(x) for k, x in outputs}


def torch_model(source: Any, static: Collection[str | int], setup: Setup) -> Model:
    """Of a module, a method, an `ExportedProgram`, or a model that was made from one."""
    if isinstance(source, TorchModel):
        runner = _restored(source.original, static, setup, *source._runner._changes())
    else:
        runner = TorchRunner(TorchSource(source, static), setup, {})
    is_module = isinstance(runner.source.original, torch.nn.Module)
    return TorchModule(runner) if is_module else TorchModel(runner)


def _restored(
    original: Any,
    static: Collection[str | int],
    setup: Setup,
    assigned: Mapping[str, torch.Tensor],
    adapters: Adapters,
) -> TorchRunner:
    runner = TorchRunner(TorchSource(original, static), setup, {})
    runner.source.stand_ins.assign(assigned)
    runner.adapt(adapters)
    return runner


def _unpickled(original: Any, static: Collection[str], setup: Any, *changes: Any) -> TorchRunner:
    return _restored(original, static, unpacked_setup(*setup), *changes)
