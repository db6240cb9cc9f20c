"""Assembles one kernel: its buffers, its size arguments and its text."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from mlx_kiln.codegen.emit.expressions import METAL_TYPES, Expressions, literal
from mlx_kiln.codegen.emit.index_maps import lane_limit
from mlx_kiln.codegen.emit.snippet import SIZE_MARK, Snippet
from mlx_kiln.codegen.kernel import SIZES, Kernel, Launch
from mlx_kiln.codegen.variant import BoundStep, Held
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node, TensorType, traits
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.types import ceil_div

THREADS = 256
"""The largest threadgroup that every Apple GPU runs, whatever registers a kernel needs."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        sorted({x.parent for x in Path(__file__).parents[1].rglob("*.metal")})
    ),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="%%",
    keep_trailing_newline=True,
)
_TEMPLATES.filters["literal"] = literal


def starts_buffer(holder: Node) -> bool:
    """Whether vectors of it are aligned. A caller's array, or a view, may start anywhere."""
    while holder.op in ("reshape", "transpose", "result"):
        holder = holder.inputs[0]
    if holder.op == "input":  # an excerpt of a graph says what its inputs were
        return "aligned" in holder.attrs
    return holder.op in ("launch", "constant", "conv", "matmul", "quantised_matmul")


class KernelWriter:
    """Writes one kernel of a step. `held` has the values that its earlier kernels have stored."""

    def __init__(self, step: BoundStep, held: Mapping[Node, Node] | None = None) -> None:
        body, settings = step.body, step.settings
        self.stored = {**step.stored, **(held or {})}
        """For each value that is in memory, the node that holds it there."""
        self.names = itertools.count()
        self._body = body
        self._settings = settings
        self._inputs: dict[Node, str] = {}
        self._seldom_read: set[Node] = set()
        self._outputs: dict[Node | str, TensorType] = {}
        self.is_exact = settings.is_exact
        self._rounds_all = self.is_exact or any(not traits(node).smooth for node in body.nodes)

    def expressions(self, given: Mapping[Node, str] | None = None) -> Expressions:
        return Expressions(self, given or {})

    def epilogue(self, anchor: Node, outputs: Iterable[Node], lanes: int) -> Snippet:
        """Stores the outputs, given the anchor's result at `row` and `column` in the array `y`."""
        work = self.expressions({anchor: "y"})
        at = work.code.at_row(anchor.shape, "row", "column", lanes)
        for output in outputs:
            work.store(output, at)
        return work.code

    def lanes(self, values: Iterable[Node], widest: int = 8) -> int:
        """How many neighbouring elements a thread takes at once: 16 bytes' worth if it can."""
        tensors = (*self._body.inputs, *self._body.outputs)
        wish = 8 if any(tensor.dtype.is_half for tensor in tensors) else 4
        return math.gcd(wish, widest, *(lane_limit(value, self.stored) for value in values))

    def must_round(self, node: Node) -> bool:
        if node.op == "cast":
            return True
        return node.dtype.is_half and (self._rounds_all or node in self._body.outputs)

    def is_aligned(self, node: Node) -> bool:
        return starts_buffer(self.stored[node])

    def input(self, holder: Node) -> str:
        return self._inputs.setdefault(holder, f"in{len(self._inputs)}")

    def seldom_read(self, holder: Node) -> str:
        """An input that only a rare branch reads, and that so adds no traffic."""
        self._seldom_read.add(holder)
        return self.input(holder)

    def output_of(self, node: Node) -> str:
        return self.output(node, node.type)

    def output(self, key: Node | str, type_: TensorType) -> str:
        self._outputs[key] = type_
        return f"out{list(self._outputs).index(key)}"

    def launch_each(
        self, template: str, items: int, arguments: Mapping[str, int], **context: Any
    ) -> Held:
        """Launch a thread for each item, of a template that includes `item.metal`."""
        last_group, last_thread = divmod(items - 1, THREADS)
        ends = {"last_group": last_group, "last_thread": last_thread}
        return self.launch(template, last_group + 1, {**ends, **arguments}, **context)

    def launch_by_rows(
        self, template: str, result: Node, own_rows: int, lanes: int, **context: Any
    ) -> Held:
        """Launch a thread for each vector of a few rows, of a template with `own_rows.metal`."""
        rows, columns = result.size // result.shape[-1], result.shape[-1] // lanes
        context |= {"columns": columns, "lanes": lanes, "own_rows": own_rows}
        ends = {"last_rows": (rows - 1) % own_rows + 1}
        return self.launch_each(template, ceil_div(rows, own_rows) * columns, ends, **context)

    def launch(
        self,
        template: str,
        threadgroups: int,
        arguments: Mapping[str, int],
        *,
        threads: int = THREADS,
        headers: tuple[str, ...] = (),
        shared_bytes: int = 0,
        arithmetic: Work | None = None,
        text: str | None = None,
        **context: Any,
    ) -> Held:
        """Render a template into a launch, and return the node that holds each output.

        `arguments` become `const int`s that the launch passes; `context` is written into the text.
        `arithmetic` is its products, if it has any. `text` stands in for the template's file.
        """
        context |= {"threads": threads, "types": METAL_TYPES}
        source = (
            _TEMPLATES.from_string(text) if text else _TEMPLATES.get_template(f"{template}.metal")
        )
        body, sizes = _with_sizes(source.render(context), arguments)
        operands = tuple(map(_at_least_1d, self._inputs))
        results = tuple(self._outputs.values())
        # A gather's elements are found by their row of its table, and never by their own offset.
        indexed = (node for node in self._body.nodes if node.op != "gather_rows")
        largest = max(type_.size for type_ in (*results, *(x.type for x in (*operands, *indexed))))
        wide = largest > self._settings.threshold("index.narrow_elements")
        math_needed = (
            ("math.h",) if re.search(r"kiln_(sig|soft|gelu|erf|exp|m..imum)", body) else ()
        )
        context["index"] = "long" if wide else "int"
        header = "".join(_render(name, context) for name in ("access.h", *math_needed, *headers))
        header = "#pragma clang fp contract(off)\n" * self.is_exact + header
        outputs = tuple(f"out{index}" for index in range(len(results)))
        kernel = Kernel(template, tuple(self._inputs.values()), outputs, _indented(body), header)
        types = tuple(operand.type for operand in operands)
        launch = Launch(
            kernel, types, results, sizes, threadgroups * threads, threads, shared_bytes
        )
        read = self._inputs.keys() - self._seldom_read
        moved = sum(map(self._bytes_read, read)) + sum(x.nbytes for x in results)
        work = replace(arithmetic or Work(0), bytes_moved=moved, is_stock=False)
        node = Node("launch", operands, {"launch": launch, "work": work}, results)
        return {key: result_node(node, index) for index, key in enumerate(self._outputs)}

    def _bytes_read(self, holder: Node) -> int:
        """All of an operand, unless only slices of it are read, as a neighbouring strip's are."""
        users = [u for x in self._body.inputs if self.stored[x] is holder for u in self._readers(x)]
        is_sliced = users and all(user.op == "slice" for user in users)
        return min(
            holder.type.nbytes, sum(x.type.nbytes for x in (users if is_sliced else [holder]))
        )

    def _readers(self, x: Node) -> Iterator[Node]:
        for user in self._body.users[x]:
            is_passed_on = user.op == "reshape" and user not in self._body.outputs
            yield from self._readers(user) if is_passed_on else [user]


def _render(template: str, context: Mapping[str, Any]) -> str:
    return _TEMPLATES.get_template(template).render(context)


def _at_least_1d(node: Node) -> Node:
    """MLX passes a rank-0 array by reference, not as a pointer."""
    if node.rank:
        return node
    return Node("reshape", (node,), {"shape": (1,)}, (TensorType(node.dtype, (1,)),))


def _with_sizes(body: str, arguments: Mapping[str, int]) -> tuple[str, tuple[int, ...]]:
    marked = {text: f"size{i}" for i, text in enumerate(dict.fromkeys(SIZE_MARK.findall(body)))}
    sizes = {**arguments, **{name: int(text) for text, name in marked.items()}}
    preamble = "".join(f"const int {name} = {SIZES}[{i}];\n" for i, name in enumerate(sizes))
    return preamble + SIZE_MARK.sub(lambda mark: marked[mark[1]], body), tuple(sizes.values())


def _indented(text: str) -> str:
    lines, depth = [], 1
    for line in map(str.strip, re.sub(r"\n\s*\n(\s*\n)+", "\n\n", text).splitlines()):
        lines.append("  " * (depth - line.startswith("}")) + line if line else "")
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
