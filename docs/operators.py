"""Writes operators.md from the converters' signatures: `python -m docs.operators`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from onnx import __version__ as onnx_version
from onnx import defs

import mlx_kiln.frontends.onnx  # noqa: F401  (registers the converters)
from mlx_kiln.frontends.onnx.registry import SIGNATURES

PAGE = Path(__file__).with_suffix(".md")


def signatures():
    newest = defs.onnx_opset_version()
    return {
        name.removeprefix("onnx."): SIGNATURES[name](newest)
        for name in sorted(SIGNATURES, key=lambda name: (not name.startswith("onnx."), name))
    }


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def converter_table():
    rows = ["| Operator | Read at compile time | Attribute values |", "|---|---|---|"]
    for name, signature in signatures().items():
        if signature.known is not None:
            choices = "; ".join(
                f"`{attribute}`: {', '.join(map(str, get_args(annotation)))}"
                for attribute, annotation in signature.attributes.items()
                if get_origin(annotation) is Literal
            )
            rows.append(f"| {name} | {listed(signature.known)} | {choices} |")
    return "\n".join(rows)


def page():
    supported = signatures()
    bodies = [name for name, signature in supported.items() if signature.known is None]
    standard = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    return f"""# ONNX operators

`python -m docs.operators` generates this page from the code, here with onnx {onnx_version}.
[ONNX models](onnx.md) explains opsets, element types and stages.

## Converted directly

An input that is read at compile time costs nothing when it is a constant or follows from shapes.
When it depends on the data, it ends a stage. Attributes with a fixed set of values are listed with
the values that are accepted.

{converter_table()}

## Expanded from the standard's function body

{listed(bodies)}.

## Not supported

{listed(sorted(standard - supported.keys()))}, and all other operators of other domains.
"""


if __name__ == "__main__":
    PAGE.write_text(page())
