"""Finds the layers whose weights PyTorch's exporters may have computed, and not only renamed.

`F.linear(x, self.weight * 0.25)` is exported as a product with one constant, just as a plain linear
layer is. PyTorch's name for the weight then stands for other values than the file holds.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from onnx import GraphProto, NodeProto, TensorProto

from mlx_kiln.ir.notes import COMPUTED, UNPROVED

_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_HARMLESS = re.compile(r"(val|t|numpy_t|transpose|permute|to|_to_copy|clone|detach|alias)(_\d+)?")
"""What the newer exporter calls its own values, and the results of ops that only move or cast."""
_NUMBERED = re.compile(r"onnx::\w+_(\d+)")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_KEEPING_NAMES = ("Gemm", "LayerNormalization")
"""These take a parameter as it is, so the older exporter renames it only if it computed it."""
_INTEGERS = (TensorProto.INT64, TensorProto.INT32)
_ANY = -1
"""Every bit is set."""


def doubtful_readers(graph: GraphProto) -> dict[str, str]:
    """`COMPUTED` or `UNPROVED`, by the name of each node that reads such a weight."""
    computed = {
        value.name
        for value in graph.value_info
        for item in value.metadata_props
        if item.key == _FOLDED_FROM and _has_arithmetic(value.name, item.value)
    }
    readers = (node.name for node in graph.node if computed.intersection(node.input))
    return dict.fromkeys(readers, COMPUTED) | _by_numbers(graph)


def _has_arithmetic(name: str, sources: str) -> bool:
    """The newer exporter lists all that a constant was made from. The parameter is one."""
    names = (name, *re.findall(r"'([^']*)'", sources))
    return sum(not _HARMLESS.fullmatch(x) for x in names) > 1


def _by_numbers(graph: GraphProto) -> dict[str, str]:
    """The older exporter numbers the ops that it folds, in order, and names each result so.

    A plain layer's weight takes one fold, its transpose. Numbers skipped before it are further
    arithmetic, unless the folds of the constants since the last layer account for them.
    """
    stored = {x.name for x in graph.initializer}
    copies = [x for x in graph.node if x.op_type == "Identity" and stored.intersection(x.input)]
    stored |= {name for copy in copies for name in copy.output}
    numbers = {name: int(x[1]) for name in stored if (x := _NUMBERED.fullmatch(name))}
    modules: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        if node.op_type != "Identity" and not numbers.keys().isdisjoint(node.input):
            modules[_scope(node)].append(node)
    doubts = dict(_doubts(graph, numbers))
    verdicts: dict[str, str] = {}
    linear: dict[str, str | None] = {}
    for readers in modules.values():
        ops = {node.op_type for node in readers}
        found = {doubts.get(x) for node in readers for x in node.input}
        verdict = next((x for x in (COMPUTED, UNPROVED) if x in found), None)
        if "Gemm" in ops or [x.op_type for x in readers] == ["MatMul"]:
            linear[readers[0].name] = COMPUTED if "Gemm" in ops else verdict
        if ops & {*_KEEPING_NAMES, *_CONVOLUTIONS} or {"MatMul", "Add"} <= ops:
            verdict = COMPUTED
        verdicts |= {node.name: verdict for node in readers if verdict}
    # A model scales all its linear layers' weights alike, or at least those of one class.
    if COMPUTED in linear.values():
        return dict.fromkeys(verdicts, COMPUTED)
    has_plain = None in linear.values() or any(x.op_type == "Gemm" for x in graph.node)
    return verdicts if has_plain else verdicts | dict.fromkeys(linear, COMPUTED)


def _scope(node: NodeProto) -> str:
    return str(node.name.rpartition("/")[0])


def _doubts(graph: GraphProto, numbers: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Each weight before which more numbers were skipped than can be shown to be harmless."""
    last_outputs = {int(x.name) for x in graph.output if x.name.isdecimal()}
    taken = sorted(numbers.values())
    before = last_outputs or [_count_of_values(graph, numbers) - 1]
    start = max((x for x in before if taken and x < taken[0]), default=-1)
    skipped = {after: after - last - 1 for last, after in pairwise([start, *taken])}
    norms = {_scope(x) for x in graph.node if x.op_type == "InstanceNormalization"}
    folds = list(_folds_by_node(graph, numbers))
    # Bit n is set if n folds can be accounted for. The count of values misses unused layers.
    counts = 1 if last_outputs else _ANY if set(folds) != {0} else int("01" * 64, 2)
    for node, more in zip(graph.node, folds, strict=True):
        counts = _ANY if more is None else counts | counts << more
        if node.op_type in ("Identity", *_CONVOLUTIONS):
            continue
        for name in (x for x in node.input if x in numbers):
            if (gap := skipped.pop(numbers[name], None)) is None:
                continue
            if not counts >> gap & 1:
                yield name, COMPUTED
            elif gap and counts >> (gap - 1) & 1:
                yield name, UNPROVED
            if node.op_type == "MatMul" or _scope(node) in norms:  # its folds were the latest
                counts = 1


def _folds_by_node(graph: GraphProto, numbers: dict[str, int]) -> Iterator[int | None]:
    """How many folds made each node, if any did. None if there is no telling."""
    tables = {x.name for x in graph.initializer if x.dims and x.data_type in _INTEGERS}
    readers = {name: node.op_type for node in graph.node for name in node.input}
    for node in graph.node:
        has_norm = node.op_type in _CONVOLUTIONS and any(x in numbers for x in node.input[1:2])
        reader = next((readers[x] for x in node.output if x in readers), "")
        if has_norm or node.domain or not tables.isdisjoint(node.input):
            yield None
        elif node.op_type != "Constant":
            yield 0
        elif dims := [size for x in node.attribute for size in x.t.dims]:
            # A list of traced sizes is an Unsqueeze of each, and a Concat.
            known = {"Reshape": dims[0] + 1, "Concat": 1, "Unsqueeze": 0}
            yield known.get(reader)
        else:  # attention's scale is a Cast and a Sqrt
            yield 2 * (reader == "Mul")


def _count_of_values(graph: GraphProto, numbers: dict[str, int]) -> int:
    """Those that were numbered before any fold, if nothing but transposes was folded."""
    names = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    names |= {name for node in graph.node for name in node.output}
    return len(names) + len(numbers)
