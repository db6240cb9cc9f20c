"""Finds the layers whose weights PyTorch's exporters may have computed, and not only renamed.

`F.linear(x, self.weight * 0.25)` is exported as a product with one constant, just as a plain linear
layer is. PyTorch's name for the weight then stands for other values than the file holds.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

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

    A plain layer's weight takes one fold, its transpose, so a skipped number is further arithmetic.
    But a shape's folds leave no number either. After one, a gap proves nothing.
    """
    stored = {x.name for x in graph.initializer}
    copies = (x for x in graph.node if x.op_type == "Identity" and x.input[0] in stored)
    stored |= {copy.output[0] for copy in list(copies)}
    numbers = {name: int(x[1]) for name in stored if (x := _NUMBERED.fullmatch(name))}
    modules: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        if node.op_type != "Identity" and not numbers.keys().isdisjoint(node.input):
            modules[node.name.rpartition("/")[0]].append(node)
    gaps, has_arithmetic = dict(_gaps(graph, numbers)), False
    verdicts: dict[str, str] = {}
    for readers in modules.values():
        ops = {node.op_type for node in readers}
        are_explained = [gaps[x] for node in readers for x in node.input if x in gaps]
        is_linear = "MatMul" in ops
        if ops & {*_KEEPING_NAMES, *_CONVOLUTIONS} or (is_linear and "Add" in ops):
            verdict = COMPUTED
        elif not all(are_explained):
            verdict, has_arithmetic = COMPUTED, has_arithmetic or is_linear
        elif are_explained:
            verdict = UNPROVED
        else:
            continue
        has_arithmetic = has_arithmetic or "Gemm" in ops
        verdicts |= dict.fromkeys((node.name for node in readers), verdict)
    # A model that scales one linear layer's weight is likely to scale them all.
    return dict.fromkeys(verdicts, COMPUTED) if has_arithmetic else verdicts


def _gaps(graph: GraphProto, numbers: dict[str, int]) -> Iterator[tuple[str, bool]]:
    """Each weight before which a number was skipped, and whether other folds could have had it."""
    tables = {x.name for x in graph.initializer if x.dims and x.data_type in _INTEGERS}

    def may_hide_folds(node: NodeProto) -> bool:
        is_table = node.op_type == "Constant" and any(x.t.dims for x in node.attribute)
        has_norm = node.op_type in _CONVOLUTIONS and any(x in numbers for x in node.input[1:2])
        return is_table or has_norm or bool(node.domain) or not tables.isdisjoint(node.input)

    last_outputs = {int(x.name) for x in graph.output if x.name.isdecimal()}
    taken = {*numbers.values(), *(last_outputs or [_count_of_values(graph, numbers) - 1])}
    is_explained = not last_outputs and any(map(may_hide_folds, graph.node))
    seen: set[str] = set()
    for node in graph.node:
        is_explained = is_explained or may_hide_folds(node)
        if node.op_type in ("Identity", *_CONVOLUTIONS):
            continue
        for name in (x for x in node.input if x in numbers and x not in seen):
            if numbers[name] - 1 not in taken:
                yield name, is_explained
            seen.add(name)
            is_explained = False


def _count_of_values(graph: GraphProto, numbers: dict[str, int]) -> int:
    """Those that were numbered before any fold, if nothing but transposes was folded."""
    names = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    names |= {name for node in graph.node for name in node.output}
    return len(names) + len(numbers)
