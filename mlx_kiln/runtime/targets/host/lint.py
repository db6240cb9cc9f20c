"""The rules of Metal 3.1 and of MLX that clang, reading the text as C++, does not enforce."""

from __future__ import annotations

import re
from collections.abc import Iterator

from mlx_kiln.errors import KernelError

Finding = tuple[int, str]
"""A position in the text, and the rule that is broken there."""

_SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
_NUMERIC = r"(?:packed_)?(?:bool|u?char|u?short|u?int|u?long|half|b?float)"
_BUILT_IN_TYPE = (
    rf"void|unsigned|{_NUMERIC}[234]?|\w+\d_t|size_t|(?:packed_)?vec|simdgroup_(?:matrix|float8x8)"
)
_TEMPLATE_ARGUMENTS = r"(?:\s*<(?:[^<>;]|<[^<>;]*>)*>)?"

_FORBIDDEN = {
    r"\bdouble\b": "Metal has no double",
    r"\blong\s+long\b|\b\d+[uU]?(?:ll|LL)": "Metal has no long long",
    r"\b(?:goto|new|delete|try|throw|typeid|dynamic_cast|virtual|register|thread_local|asm)\b": (
        "Metal has no `{}`"
    ),
    r"\bstd\s*::": "Metal has no C++ library",
    r"#\s*include\b(?! <(?:metal_tensor>|MetalPerformancePrimitives/))": (
        "a generated kernel includes no files, but those of the tensor ops"
    ),
    r"get_destination_cooperative_tensor\b[\s\S]*get_destination_cooperative_tensor": (
        "a second accumulator has made a tensor op ten times slower"
    ),
    r"(?:[=(,{;?:]|\breturn)\s*\[[^\[\]]*\]\s*[({]": "Metal 3.1 has no lambdas",
    r"\b(?<!enum )(?:struct|class)\s+\w+\s*:": "Metal has no derived classes",
}
_TAKEN_BY_METAL = re.compile(
    rf"""kernel|vertex|fragment|main|vec|matrix|array|sampler|texture|bias|level|step|mix|select
    |device|constant|thread|threadgroup|{_NUMERIC}(?:[2348]|16)?""",
    re.VERBOSE,
)
_TAKEN_BY_MLX = re.compile(
    r"""b?float16_t|complex(?:32|64)?_t|is_complex_v|is_lane_convertible_v|Limits|WorkPerThread
    |LoopedElemToLoc|ConditionalType|elem_to_loc\w*|ceildiv|log1p|hypot|cast_to|schedule_row_tile
    |simd_shuffle\w*|bfloat16_to_uint16|uint16_to_bfloat16|mlx|\w+_N_READS|REDUCE_N_WRITES
    |RMS_LOOPED_LIMIT|MAX_REDUCE_SPECIALIZED_DIMS|MTL_CONST|MLX_MTL_PRAGMA_UNROLL|instantiate_\w*
    |\w*grid_(?:origin|size)\w*""",
    re.VERBOSE,
)


def lint(source: str) -> None:
    """Raises KernelError for the first broken rule in a complete function and its header."""
    code = _blanked(r'//.*|/\*[\s\S]*?\*/|"[^"\n]*"|\[\[.*?\]\]', source)
    findings = [
        *(
            (found.start(), "kernel text must be ASCII")
            for found in re.finditer(r"[^\0-~]", source)
        ),
        *_forbidden_constructs(code),
        *_bad_declarations(code),
        *_misplaced_declarations(_blanked(r"#(?:.*\\\n)*.*", code)),
    ]
    if findings:
        position, rule = min(findings)
        line = source.count("\n", 0, position)
        raise KernelError(f"{rule}, at line {line + 1}: {source.splitlines()[line].strip()}")


def _blanked(pattern: str, text: str) -> str:
    """Spaces in place of every match, so that positions stay as they were."""
    return re.sub(pattern, lambda found: re.sub(".", " ", found[0]), text)


def _forbidden_constructs(code: str) -> Iterator[Finding]:
    for pattern, rule in _FORBIDDEN.items():
        for found in re.finditer(pattern, code):
            yield found.end() - 1, rule.format(found[0])


def _bad_declarations(code: str) -> Iterator[Finding]:
    """What follows a type's name is a declarator, so no parser is needed to find them."""
    introduced = (
        r"\b(?:struct|class|enum|typename|using(?! namespace))\s+(\w+)|\btypedef\b[^;]*\b(\w+);"
    )
    own_types = [first or second for first, second in re.findall(introduced, code)]
    own_types += re.findall(rf"#define\s+(\w+)\s+(?:{_BUILT_IN_TYPE})\s*$", code, re.MULTILINE)
    a_type = rf"\b(?:{'|'.join([_BUILT_IN_TYPE, *own_types])})\b{_TEMPLATE_ARGUMENTS}"
    for found in re.finditer(
        rf"((?:[\w:]+\s+|\w+::)*){a_type}([\w\s]*?)(?:[*&]|\([*&]\w*\)\s*\[)", code
    ):
        qualifiers = found[1] + found[2]
        if re.fullmatch(rf"(?:\s|const|{_SPACE})*", found[2]) and not re.search(_SPACE, qualifiers):
            yield found.end() - 1, "a pointer or reference needs an address space"
    declared = (
        rf"(?:{a_type}|\bauto\b)(?:[ \t*&]|\bconst\b)+(?=(\w+)\s*[=;,()\[{{])"
        r"|(?:\b(?:struct|class|enum|namespace)|#define)\s+(\w+)|\b(?:using|typename)\s+(\w+)\s*[=,>]"
    )
    for found in re.finditer(declared, code):
        name = found[found.lastindex or 0]
        if found[0].startswith("unsigned"):  # as in `unsigned int(x)`
            continue
        for owner, taken in (("Metal", _TAKEN_BY_METAL), ("MLX", _TAKEN_BY_MLX)):
            if taken.fullmatch(name):
                yield found.end() - 1, f"{owner} reserves the name `{name}`"


def _misplaced_declarations(code: str) -> Iterator[Finding]:
    scopes = ["file"]
    for found in re.finditer(r"\s*([^;{}]*)([;{}])", code):
        statement, ending = re.sub(r"^template\s*<.*?>", "", found[1], flags=re.DOTALL), found[2]
        if rule := _broken_scope_rule(scopes[-1], statement, ending):
            yield found.start(1), rule
        if ending == "{":
            scopes.append(_scope_opened(scopes[-1], statement))
        elif ending == "}" and len(scopes) > 1:
            scopes.pop()


def _scope_opened(outer: str, statement: str) -> str:
    if re.match(r"\s*(?:struct|class)\b", statement):
        return "struct"
    if outer != "file":
        return "kernel" if outer == "kernel" else "function"
    if re.match(r"\s*namespace\b", statement):
        return "file"
    return "kernel" if re.search(r"\bvoid custom_kernel_", statement) else "function"


def _broken_scope_rule(scope: str, statement: str, ending: str) -> str | None:
    words = set(re.findall(r"\w+", statement))
    is_function = bool(re.match(r"[^=]*\(", statement))
    if scope in ("kernel", "function") and "static" in words:
        return "Metal has no static local variables"
    if "threadgroup" in words and re.match(r"[^=*&(]*(?:=|\[|$)", statement):
        if words & {"using", "typedef"}:
            return None
        if scope != "kernel" or "=" in statement or ending != ";":
            return "declare threadgroup memory in the kernel body, with no initialiser"
    if scope == "struct" and is_function and ending == "{":
        if "static" not in words and not re.search(r"\)[\w\s]*\bthread\b", statement):
            return "a member function must be marked `thread`"
    elif words and not is_function and (scope == "file" or "static" in words):
        declares_no_variable = words & {"struct", "class", "enum", "namespace", "using", "typedef"}
        if not declares_no_variable and "constant" not in words:
            return "a variable outside a function must be `constant`"
    return None
