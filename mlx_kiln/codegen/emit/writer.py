"""Writes the kernels of a scheduled program. No other module renders a template."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


@dataclass(frozen=True)
class _Context:
    """A template's constants, as a key. They are plain data, which `repr` spells in full."""

    spelling: str
    values: Mapping[str, Any] = field(compare=False)

    @staticmethod
    def of(values: Mapping[str, Any]) -> _Context:
        return _Context(repr(values), values)


class _Writer:
    """Writes each distinct launch once, however many layers or strips repeat it."""

    def __init__(self) -> None:
        self._launches: dict[Hashable, Launch] = {}
        self._kernels: dict[Kernel, Kernel] = {}

    def launch(self, call: Node) -> Launch:
        dispatch: Dispatch = call.attrs["dispatch"]
        if launch := self._launches.get(dispatch):
            return launch
        draft = dispatch.draft
        context = _Context.of({**dispatch.constants, "threads": dispatch.threads})
        places = {x: index for index, x in enumerate(draft.body.inputs)}
        key = (
            draft.body.structure,
            (dispatch.template, dispatch.threadgroups, *dispatch.arguments.items()),
            context,
            tuple((places.get(x), x.type, draft.is_aligned(x)) for x in draft.inputs),
            call.types,
        )
        launch = self._launches.get(key) or self._written(call, dispatch, context)
        self._launches[key] = self._launches[dispatch] = launch
        return launch

    def _written(self, call: Node, dispatch: Dispatch, context: _Context) -> Launch:
        draft, fragments, names = dispatch.draft, [], itertools.count()
        for number, (write, given) in enumerate(dispatch.fragments):
            write(work := Expressions(draft, given, names))
            # The number keeps the roles of different fragments' sizes apart.
            fragments.append(SIZE_MARK.sub(rf"$\1 {number}\2$", str(work.code)))
        frame = _rendered(f"{dispatch.template}.metal", context, source=dispatch.source)
        body = _FRAGMENT_MARK.sub(lambda mark: fragments[int(mark[1])], frame)
        body, sizes = _with_sizes(body, dispatch.arguments)

        operands = tuple(x.type for x in call.inputs)
        # A gather's elements are found by their row of its table, and never by their own offset.
        indexed = (x.type for x in draft.body.nodes if x.op != "gather_rows")
        largest = max(type_.size for type_ in (*call.types, *operands, *indexed))
        is_wide = largest > draft.settings.threshold("index.narrow_elements")
        headers = ("access.h", *["math.h"] * bool(_NEEDS_MATH.search(body)), *dispatch.headers)
        header = "#pragma clang fp contract(off)\n" * draft.settings.is_exact
        header += "".join(_rendered(x, context, "long" if is_wide else "int") for x in headers)

        outputs = tuple(f"out{index}" for index in range(len(call.types)))
        inputs = tuple(draft.inputs.values())
        dtypes = tuple(x.dtype for x in (*operands, *call.types))
        kernel = Kernel(dispatch.template, inputs, outputs, _indented(body), header, dtypes)
        kernel = self._kernels.setdefault(kernel, kernel)
        grid = dispatch.threadgroups * dispatch.threads, dispatch.threads
        return Launch(kernel, operands, call.types, sizes, *grid, dispatch.shared_bytes)


@lru_cache(1024)
def _rendered(name: str, context: _Context, index: str = "", source: str | None = None) -> str:
    """Render a template, or a header for a type of index. Other strips and sizes reuse the text."""
    template = _templates().from_string(source) if source else _templates().get_template(name)
    return template.render(context.values, types=METAL_TYPES, **({"index": index} if index else {}))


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


@lru_cache(256)
def _indented(text: str) -> str:
    lines, depth = [], 1
    for line in map(str.strip, re.sub(r"\n\s*\n(\s*\n)+", "\n\n", text).splitlines()):
        lines.append("  " * (depth - line.startswith("}")) + line if line else "")
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
