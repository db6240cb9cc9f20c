"""Writes the kernels of a scheduled program. No other module renders a template."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_kiln.codegen.draft import Dispatch
from mlx_kiln.codegen.emit.expressions import METAL_TYPES, Expressions, literal
from mlx_kiln.codegen.emit.snippet import SIZE_MARK
from mlx_kiln.codegen.kernel import SIZES, Kernel, Launch
from mlx_kiln.codegen.program import Program
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors

if TYPE_CHECKING:
    import jinja2

_FRAGMENT_MARK = re.compile(r"@(\d+)@")
_NEEDS_MATH = re.compile(r"kiln_(sig|soft|gelu|erf|exp|m..imum)")


def emit(program: Program) -> Program:
    """Return the program with a `Launch`, and so with text, in place of each `Dispatch`."""
    writer = _Writer()
    new: dict[Node, Node] = {}
    values = [x for step in program.steps for x in (*step.operands, *step.calls, *step.results)]
    for node in ancestors((*values, *program.outputs)):
        operands = tuple(map(new.get, node.inputs, node.inputs))
        if node.op == "launch":
            new[node] = Node("launch", operands, {"launch": writer.launch(node)}, node.types)
        elif operands != node.inputs:
            new[node] = node.reading(operands)
    return program.renamed(lambda nodes: tuple([new.get(x, x) for x in nodes]))


class _Writer:
    """Writes each distinct launch once, however many layers or strips repeat it."""

    def __init__(self) -> None:
        self._launches: dict[Hashable, Launch] = {}
        self._kernels: dict[Hashable, Kernel] = {}

    def launch(self, call: Node) -> Launch:
        dispatch: Dispatch = call.attrs["dispatch"]
        if launch := self._launches.get(dispatch):
            return launch
        draft = dispatch.draft
        places = {x: index for index, x in enumerate(draft.body.inputs)}
        key = (
            draft.body.structure,
            (dispatch.template, dispatch.threadgroups, *dispatch.arguments.items()),
            repr(dispatch.constants),
            tuple((places.get(x), x.type, draft.is_aligned(x)) for x in draft.inputs),
            call.types,
        )
        launch = self._launches.get(key) or self._written(call, dispatch)
        self._launches[key] = self._launches[dispatch] = launch
        return launch

    def _written(self, call: Node, dispatch: Dispatch) -> Launch:
        draft, templates = dispatch.draft, _templates()
        fragments, names = [], itertools.count()
        for number, (write, given) in enumerate(dispatch.fragments):
            write(work := Expressions(draft, given, names))
            fragments.append(
                SIZE_MARK.sub(rf"$\1 {number}\2$", str(work.code))
            )  # a scope for roles
        context = {**dispatch.constants, "threads": dispatch.threads, "types": METAL_TYPES}
        if dispatch.source:
            frame = templates.from_string(dispatch.source).render(context)
        else:
            frame = templates.get_template(f"{dispatch.template}.metal").render(context)
        body = _FRAGMENT_MARK.sub(lambda mark: fragments[int(mark[1])], frame)
        body, sizes = _with_sizes(body, dispatch.arguments)

        operands = tuple(x.type for x in call.inputs)
        # A gather's elements are found by their row of its table, and never by their own offset.
        indexed = (x.type for x in draft.body.nodes if x.op != "gather_rows")
        largest = max(type_.size for type_ in (*call.types, *operands, *indexed))
        is_wide = largest > draft.settings.threshold("index.narrow_elements")
        context["index"] = "long" if is_wide else "int"
        headers = ("access.h", *["math.h"] * bool(_NEEDS_MATH.search(body)), *dispatch.headers)
        header = "#pragma clang fp contract(off)\n" * draft.settings.is_exact
        header += "".join(templates.get_template(name).render(context) for name in headers)

        outputs = tuple(f"out{index}" for index in range(len(call.types)))
        inputs = tuple(draft.inputs.values())
        dtypes = tuple(x.dtype for x in (*operands, *call.types))
        if (key := (inputs, dtypes, body, header)) not in self._kernels:
            text = _indented(body)
            self._kernels[key] = Kernel(dispatch.template, inputs, outputs, text, header, dtypes)
        grid = dispatch.threadgroups * dispatch.threads, dispatch.threads
        return Launch(self._kernels[key], operands, call.types, sizes, *grid, dispatch.shared_bytes)


@cache
def _templates() -> jinja2.Environment:
    import jinja2  # a plan that comes from the disk needs none

    folders = sorted({x.parent for x in Path(__file__).parents[1].rglob("*.metal")})
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="%%",
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # a template is rendered a few times, so folding its constants never pays
    )
    templates.filters["literal"] = literal
    return templates


def _with_sizes(body: str, arguments: Mapping[str, int]) -> tuple[str, tuple[int, ...]]:
    """Declare the arguments and the marked sizes at the top of a body, and return their values."""
    sizes, names = dict(arguments), dict[str, str]()

    def named(mark: re.Match[str]) -> str:
        name = names.setdefault(mark[0], f"size{len(names)}")
        sizes[name] = int(mark[1])
        return name

    body = SIZE_MARK.sub(named, body)
    preamble = "".join(f"const int {name} = {SIZES}[{i}];\n" for i, name in enumerate(sizes))
    return preamble + body, tuple(sizes.values())


def _indented(text: str) -> str:
    lines, depth = [], 1
    for line in map(str.strip, re.sub(r"\n\s*\n(\s*\n)+", "\n\n", text).splitlines()):
        lines.append("  " * (depth - line.startswith("}")) + line if line else "")
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
